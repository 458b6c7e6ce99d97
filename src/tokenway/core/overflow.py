"""The rules for rows that are too long."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tokenway.core.batch import IGNORE
from tokenway.core.errors import DataError, RowError, check_choice
from tokenway.core.ragged import Array, Ragged
from tokenway.core.schema import Schema

RULES = ("error", "drop", "truncate", "cut", "split")
_ANSWERED = ("chat", "kto", "preference")


class Fitted(NamedTuple):
    """Attributes:
    fields: the rows that are left.
    origins: for each of them, the row that it came from.
    too_long: the rows that were over the limit. Those not in `origins` were dropped.
    """

    fields: Mapping[str, Ragged]
    origins: Array
    too_long: Array


def check_rule(rule: str, kind: str) -> None:
    check_choice("overflow", rule, RULES)
    if rule == "split" and kind != "text":
        raise DataError(f"overflow 'split' would tear {kind} rows apart", "Use 'truncate' or 'drop'.")


def fit(fields: Mapping[str, Ragged], schema: Schema, limit: int, rule: str) -> Fitted:
    """Rows in which no sequence is over `limit` tokens. A row that a cut leaves with nothing trained is dropped.

    `error` raises a `RowError`, and `drop` leaves the row out. `cut` keeps the first tokens. `truncate` keeps special
    tokens and shortens the longer text between them; of a chat it keeps the whole turns that fit or, if none does, the
    start of the first answer and its stop token. `split` makes several rows of a text.
    """
    check_rule(rule, schema.kind)
    lengths = np.max([fields[names[0]].lengths for names in schema.sequences], axis=0)
    everything, too_long = np.arange(len(lengths)), np.flatnonzero(lengths > limit)
    if not too_long.size:
        return Fitted(fields, everything, too_long)
    if rule == "error":
        remedy = "Raise the limit, or choose an overflow rule: drop, truncate, cut or (for text) split."
        raise RowError(int(too_long[0]), DataError(f"it has {lengths[too_long[0]]:,} tokens, over {limit:,}", remedy))
    if rule == "split":
        return _split(fields, limit, too_long)
    is_kept = lengths <= limit
    if rule != "drop":
        before = schema.count_trained(fields)
        fields = _shorten(fields, schema, limit, rule)
        is_kept |= _is_usable(fields, schema, limit) & ((schema.count_trained(fields) > 0) | (before == 0))
    origins = everything[is_kept]
    return Fitted(fields if is_kept.all() else {k: rows.take(origins) for k, rows in fields.items()}, origins, too_long)


def _split(fields: Mapping[str, Ragged], limit: int, too_long: Array) -> Fitted:
    ids = fields["input_ids"]
    pieces = np.maximum(-(-ids.lengths // limit), 1)
    origins = np.repeat(np.arange(len(ids)), pieces)
    starts = ids.offsets[origins] + limit * (np.arange(len(origins)) - (np.cumsum(pieces) - pieces)[origins])
    cut = Ragged(ids.values, np.append(starts, len(ids.values)))
    return Fitted({k: cut if k == "input_ids" else rows.take(origins) for k, rows in fields.items()}, origins, too_long)


def _is_usable(fields: Mapping[str, Ragged], schema: Schema, limit: int) -> Array:
    checks = [fields[names[0]].lengths <= limit for names in schema.sequences]
    if schema.kind == "preference":  # Each side needs an answer.
        sides = (fields[names[1]] for names in schema.sequences)
        checks += [side.select(side.values != IGNORE).lengths > 0 for side in sides]
    return np.all(checks, axis=0)


def _shorten(fields: Mapping[str, Ragged], schema: Schema, limit: int, rule: str) -> dict[str, Ragged]:
    shortened = dict(fields)
    for names in schema.sequences:
        ids = fields[names[0]]
        keep = ids.columns < limit
        for row in np.flatnonzero(ids.lengths > limit).tolist() if rule == "truncate" else ():
            part = slice(ids.offsets[row], ids.offsets[row + 1])
            if schema.kind in _ANSWERED:
                keep[part] = _whole_turns(fields[names[1]].values[part] != IGNORE, limit)
            else:
                keep[part] = _around_specials(np.isin(ids.values[part], schema.special_ids), limit)
        shortened |= {name: fields[name].select(keep) for name in names}
        if schema.kind == "spans":
            spans = fields["spans"]
            last_tokens = ids.offsets[spans.rows_of(np.arange(0, len(spans.values), 3))] + spans.values[2::3]
            shortened["spans"] = spans.select(np.repeat(keep[last_tokens], 3))
    return shortened


def _whole_turns(is_trained: Array, limit: int) -> Array:
    columns = np.arange(len(is_trained))
    stops = np.flatnonzero(is_trained & ~np.append(is_trained[1:], False))
    if (fitting := stops[stops < limit]).size:
        return columns <= fitting[-1]
    if not is_trained[: limit - 1].any():  # The prompt leaves no room, so the row will be dropped.
        return columns < 0
    return (columns < limit - 1) | (columns == stops[0])


def _around_specials(is_special: Array, limit: int) -> Array:
    """Takes tokens from the ends of the longest texts. If the special tokens alone don't fit, nothing is taken."""
    room, text_of = limit - int(is_special.sum()), np.cumsum(is_special)
    sizes = np.bincount(text_of[~is_special], minlength=text_of[-1] + 1)
    kept = sizes.copy()
    order = np.argsort(sizes, kind="stable")
    for place, text in enumerate(order.tolist() if room > 0 else ()):
        kept[text] = min(sizes[text], room // (len(order) - place))
        room -= kept[text]
    return is_special | (np.cumsum(~is_special) - (np.cumsum(sizes) - sizes)[text_of] <= kept[text_of])
