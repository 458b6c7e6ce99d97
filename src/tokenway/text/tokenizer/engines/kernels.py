"""The kernels for WordPiece and Unigram. Text is code points, and the vocabulary is a trie in a hash table."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tokenway.core.jit import kernel, subroutine
from tokenway.core.ragged import Array
from tokenway.text.tokenizer.engines.expansions import BREAK, DOUBT, END, JOINS, UNSEEN

NO_TOKEN, SPECIAL = -1, -2  # What a node of the trie may hold, besides an id.
_NO_NODE, _ROOT = -1, 0
TRIE_SLOT, _TOKEN = 2, 1
_SCATTER = 0x1E3779B97F4A7C15
_LONGEST_REMEMBERED = 128
_LONGEST_SHORT = 9  # So many ASCII characters fit in an int64, after a first 1 that shows their number.
SHORT_SLOT = 8  # In int32s: a word's two, the number of its ids, and room for those.
_SHORT_IDS = SHORT_SLOT - 3


class Model(NamedTuple):
    """A vocabulary as the kernels read it.

    Attributes:
        trie: slots of a key and a token, side by side so that one read of memory brings both. A node is the place of
            its key, which is made of its parent and its character; 0 is free.
        scores: Unigram's: -inf for `NO_TOKEN`, and then by id. WordPiece has none.
        prefix: the characters that start each Unigram word, or each later piece of a WordPiece word.
        tail: the ids of a space that ends a text.
        unknown: the id for what the vocabulary can't spell, or `SPECIAL`.
        longest: WordPiece gives a longer word up as unknown.
        recent, memory: words that were encoded before; all zeros at first. By a word's hash, `recent` has the place
            in `memory` of its size, its number of ids, its characters and its ids. `memory[1]` is how much is in use.
        short_words, short_ids: the same for short ASCII words, which are most, with one read of memory for each. They
            are int64 and int32 views of one table; see `SHORT_SLOT`.
    """

    trie: Array
    scores: Array
    prefix: Array
    tail: Array
    unknown: int
    unknown_score: float
    longest: int
    recent: Array
    memory: Array
    short_words: Array
    short_ids: Array


@kernel
def build_trie(points: Array, offsets: Array, ids: Array, trie: Array) -> None:
    trie[_ROOT] = -1
    for piece in range(len(ids)):
        node = _ROOT
        for point in points[offsets[piece] : offsets[piece + 1]]:
            key = _key(node, point)
            node = _slot(trie, key)
            if not trie[node]:
                trie[node], trie[node + _TOKEN] = key, NO_TOKEN
        trie[node + _TOKEN] = ids[piece]


@kernel
def encode_texts(
    points: Array, offsets: Array, places: Array, codes: Array, fields: tuple[Any, ...], buffers: tuple[Array, ...]
) -> int:
    """Returns the number of ids, or -1 at a character that has no expansion yet.

    Args:
        places, codes: see `Expansions`.
        fields: those of a `Model`.
        buffers: scratch of one size (int32 `word`, `starts` and `pieces`, and float64 `best`); then for the ids, and
            for each text's length, which is -1 if it is doubtful.
    """
    model, scratch, (out, lengths) = Model(*fields), buffers[:4], buffers[4:]
    word, done = scratch[0], 0
    lead = len(model.prefix) if len(model.scores) else 0
    for i in range(lead):
        word[i] = model.prefix[i]
    for text in range(len(lengths)):
        count, size, previous = done, lead, 0
        ends_in_break = False
        packed, bits = 1, 0  # The word at 7 bits a character, and all the bits that its characters have.
        for point in points[offsets[text] : offsets[text + 1]]:
            place = places[np.uint32(point)]
            if place == UNSEEN:
                return -1
            while count >= 0 and codes[np.uint32(place)] != END:  # An unsigned index needs no test of its sign.
                code = codes[np.uint32(place)]
                if code >= 0 and size + 1 < len(word):
                    word[np.uint64(size)] = code
                    size += 1
                    packed, bits = packed << 7 | code, bits | code
                    ends_in_break = False
                elif code == BREAK:
                    if lead < size <= lead + _LONGEST_SHORT and bits < 128:
                        count = _encode_short_word(model, scratch, size, packed, out, count)
                    elif size > lead:
                        count = _encode_word(model, scratch, size, out, count)
                    size, packed, bits, ends_in_break = lead, 1, 0, True
                elif code != JOINS or previous < 0x800:
                    count = DOUBT
                place += 1
            previous = point
        if count >= 0 and size > lead:
            count = _encode_word(model, scratch, size, out, count)
        elif count >= 0 and ends_in_break:
            for token in model.tail:
                out[count] = token
                count += 1
        lengths[text] = count - done if count >= 0 else -1
        done = max(count, done)
    return done


@subroutine(forceinline=True)
def _encode_short_word(model: Model, scratch: tuple[Array, ...], size: int, packed: int, out: Array, count: int) -> int:
    """As `_encode_word`, for a word that `packed` holds whole."""
    at = (packed * _SCATTER) >> 40 & (len(model.short_ids) - SHORT_SLOT)
    if _is_full(out, count + size):
        return DOUBT
    if model.short_words[at >> 1] == packed:
        for i in range(_SHORT_IDS):  # A fixed number is copied sooner than the right one.
            out[np.uint64(count + i)] = model.short_ids[np.uint64(at + 3 + i)]
        return count + model.short_ids[at + 2]
    end = _pieces(model, scratch, size, out, count)
    if count <= end <= count + _SHORT_IDS:
        model.short_words[at >> 1], model.short_ids[at + 2] = packed, end - count
        for i in range(end - count):
            model.short_ids[at + 3 + i] = out[count + i]
    return end


@subroutine
def _encode_word(model: Model, scratch: tuple[Array, ...], size: int, out: Array, count: int) -> int:
    """The new count, or `DOUBT`."""
    if _is_full(out, count + size):
        return DOUBT
    word, memory, slot = scratch[0], model.memory, size
    for i in range(size):
        slot = (slot + word[i]) * _SCATTER
    slot = (slot >> 36) & (len(model.recent) - 1)
    at = model.recent[slot]
    is_known = memory[at] == size
    if is_known:
        for i in range(size):
            is_known &= memory[at + 2 + i] == word[i]
    if is_known:
        for i in range(memory[at + 1]):
            out[count + i] = memory[at + 2 + size + i]
        return count + memory[at + 1]
    end = _pieces(model, scratch, size, out, count)
    if end >= 0 and size <= _LONGEST_REMEMBERED:
        _remember(model, slot, word[:size], out[count:end])
    return end


@subroutine(forceinline=True)
def _is_full(out: Array, count: int) -> bool:
    return 2 * count > len(out)  # The rest is kept for tails.


@subroutine(forceinline=True)
def _pieces(model: Model, scratch: tuple[Array, ...], size: int, out: Array, count: int) -> int:
    if len(model.scores):
        return _likeliest_pieces(model, scratch, size, out, count)
    return _longest_pieces(model, scratch[0], size, out, count)


@subroutine
def _remember(model: Model, slot: int, word: Array, ids: Array) -> None:
    memory = model.memory
    if memory[1] + 4 + len(word) + len(ids) > len(memory):
        memory[1] = 0
        for i in range(len(model.recent)):
            model.recent[i] = 0
    at = model.recent[slot] = memory[1] + 2
    memory[at], memory[at + 1] = len(word), len(ids)
    for i in range(len(word)):
        memory[at + 2 + i] = word[i]
    for i in range(len(ids)):
        memory[at + 2 + len(word) + i] = ids[i]
    memory[1] = at + len(word) + len(ids)


@subroutine
def _longest_pieces(model: Model, word: Array, size: int, out: Array, count: int) -> int:
    """WordPiece. A word that is too long, or has a part that no piece spells, is one unknown token."""
    start, end = 0, count
    origin = _ROOT if size <= model.longest else _NO_NODE  # Where a piece's search starts.
    while start < size:
        found, start = _longest_piece(model, origin, word, start, size)
        if found == NO_TOKEN:
            found, start, end = model.unknown, size, count
        if found == SPECIAL:
            return DOUBT
        if start < size and end == count:  # The pieces after the first have the prefix.
            for point in model.prefix:
                if origin != _NO_NODE:
                    origin = _child(model.trie, origin, point)
        out[end] = found
        end += 1
    return end


@subroutine(forceinline=True)
def _longest_piece(model: Model, node: int, word: Array, start: int, size: int) -> tuple[int, int]:
    """The longest piece under `node` that the word has at `start`, or `NO_TOKEN`; and where it ends."""
    found, end = NO_TOKEN, start
    if node == _NO_NODE:
        return found, end
    for i in range(start, size):
        node = _child(model.trie, node, word[i])
        if node == _NO_NODE:
            break
        if model.trie[node + _TOKEN] != NO_TOKEN:
            found, end = model.trie[node + _TOKEN], i + 1
    return found, end


@subroutine
def _likeliest_pieces(model: Model, scratch: tuple[Array, ...], size: int, out: Array, count: int) -> int:
    """Viterbi. Ties and rounding decide ids, so sums and comparisons are made in the order of `tokenizers`."""
    word, starts, pieces, best = scratch
    best[0] = 0
    for end in range(1, size + 1):
        best[end] = -np.inf
    for start in range(size):
        node, has_single, before = _ROOT, False, best[start]
        for end in range(start + 1, size + 1):
            node = _child(model.trie, node, word[np.uint64(end - 1)])
            if node == _NO_NODE:
                break
            token = model.trie[np.uint64(node + _TOKEN)]
            if token == SPECIAL:
                return DOUBT
            has_single |= (token != NO_TOKEN) & (end == start + 1)
            # A branch here could not be predicted, so the place is written whether or not this piece is better.
            score, at = model.scores[np.uint32(token - NO_TOKEN)] + before, np.uint64(end)
            is_better = score > best[at]
            best[at] = score if is_better else best[at]
            starts[at] += (start - starts[at]) * is_better
            pieces[at] += (token - pieces[at]) * is_better
        score = model.unknown_score + before
        if not has_single and score > best[start + 1]:
            best[start + 1], starts[start + 1], pieces[start + 1] = score, start, model.unknown
    return _trace_back(model.unknown, starts, pieces, size, out, count)


@subroutine
def _trace_back(unknown: int, starts: Array, pieces: Array, end: int, out: Array, count: int) -> int:
    done = count
    while end:
        if pieces[end] == SPECIAL:
            return DOUBT
        if done == count or pieces[end] != unknown or out[done - 1] != unknown:  # Unknowns fuse.
            out[done] = pieces[end]
            done += 1
        end = starts[end]
    for i in range((done - count) // 2):
        out[count + i], out[done - 1 - i] = out[done - 1 - i], out[count + i]
    return done


@subroutine(forceinline=True)
def _child(trie: Array, node: int, point: int) -> int:
    slot = _slot(trie, _key(node, point))
    return slot if trie[np.uint64(slot)] else _NO_NODE


@subroutine(forceinline=True)
def _key(node: int, point: int) -> int:
    return (node + 1) << 21 | point


@subroutine(forceinline=True)
def _slot(trie: Array, key: int) -> int:
    """The one that holds `key`, or else the free one where it would go."""
    mask = len(trie) - TRIE_SLOT
    slot = (key * _SCATTER) >> 36 & mask
    while trie[np.uint64(slot)] != key and trie[np.uint64(slot)]:
        slot = (slot + TRIE_SLOT) & mask
    return slot
