"""Rows of rendered text, cut into prompts and answers, to ids and labels."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from tokenway.core.errors import DataError, RowError
from tokenway.core.ragged import Array, Ragged
from tokenway.rows.fields import IGNORE
from tokenway.text.tokenizer.engines.exact import any_of
from tokenway.text.tokenizer.tokenizer import Tokenizer


class PieceEncoder:
    """Pieces are encoded apart, so that no answer merges into its prompt's last token."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.definition.pipeline["added_tokens"]
        self._added_spellings = tuple(token["content"] for token in added)
        self._added = any_of(self._added_spellings)
        newline, word, both = tokenizer.exact.encode(["\n", "a", "\na"], rendered=True).tolist()
        self._needs_context = newline + word != both or any(token["rstrip"] for token in added)

    def encode(self, rows: Sequence[list[str]]) -> tuple[Ragged, Ragged]:
        """Every second piece is trained. Raises `RowError` with the row's index."""
        counts = [len(row) for row in rows]
        pieces = Ragged.from_lengths(np.empty(sum(counts), bool), counts)
        try:
            ids = self._encode_pieces(rows)
        except RowError as error:
            raise RowError(int(pieces.rows_of(error.index)), error.error) from None
        is_trained = np.repeat(pieces.columns % 2 == 1, ids.lengths)
        labels = np.where(is_trained, ids.values, np.int32(IGNORE))
        offsets = ids.offsets[pieces.offsets]
        return Ragged(ids.values, offsets), Ragged(labels, offsets)

    def encode_after(self, before: str, piece: str) -> Array:
        """The ids of one piece that follows the text `before`."""
        try:
            if self._needs_context:
                return self._encode_pieces([[before, piece]])[1]
            return self._encode_pieces([[piece]]).values
        except RowError as error:
            raise error.error from None

    def _encode_pieces(self, rows: Sequence[list[str]]) -> Ragged:
        pieces = list(itertools.chain.from_iterable(rows))
        if not self._needs_context:
            return self._tokenizer.encode_batch(pieces, False, rendered=True)
        # SentencePiece would start each piece with a space, so each follows some context whose ids are then dropped.
        contexts = [self._context(*pair) for row in rows for pair in itertools.pairwise(["", *row])]
        in_context = [context + piece for context, piece in zip(contexts, pieces, strict=True)]
        ids = self._tokenizer.encode_batch(in_context, False, rendered=True)
        dropped = self._tokenizer.encode_batch(contexts, False, rendered=True)
        positions = np.repeat(ids.offsets[:-1] - dropped.offsets[:-1], dropped.lengths) + np.arange(len(dropped.values))
        merged = np.flatnonzero(ids.values.take(positions, mode="clip") != dropped.values)
        if merged.size:
            cause = "this tokenizer can't encode the answer apart from its prompt"
            error = DataError(cause, "Remove the answer's leading white space.")
            raise RowError(int(dropped.rows_of(merged[0])), error)
        return Ragged.from_lengths(np.delete(ids.values, positions), ids.lengths - dropped.lengths)

    def _context(self, before: str, piece: str) -> str:
        if not before or not piece or self._added.match(piece):
            return ""
        kept = before.rstrip()
        if kept.endswith(self._added_spellings):
            token = max(filter(kept.endswith, self._added_spellings), key=len)
            return token if kept == before else token + "\n"
        return "\n"
