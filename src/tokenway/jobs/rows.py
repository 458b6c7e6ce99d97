"""Canonical records to rows, checked against the `tokenizers` library."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tokenway.core.errors import DataError, RowError
from tokenway.core.ragged import Array, Ragged
from tokenway.core.schema import Field, Schema
from tokenway.sources.shapes import Kind
from tokenway.text.chat import ChatEncoder
from tokenway.text.tokenizer import Tokenizer

_UINT16_VOCABULARY = 65_500  # Megatron's own limit, which some of its tools assume.

# `tokenizers` is about 50 times slower, so checking one token in 1,000 adds about 5%.
_CHECKED_SHARE = 0.001
_FIRST_CHECKED_TOKENS = 2000
_MAX_CHECKED_ROW = 1 << 18


class Rows(NamedTuple):
    fields: dict[str, Ragged]
    record_of_row: Array


class RowEncoder:
    def __init__(self, kind: Kind, tokenizer: Tokenizer, template_options: Mapping[str, Any]) -> None:
        self.kind, self._tokenizer = kind, tokenizer
        fields = {"input_ids": Field("uint16" if tokenizer.vocab_size < _UINT16_VOCABULARY else "int32")}
        self.schema = Schema(kind, fields, **tokenizer.token_facts)
        self._chats = None
        self._prefix, self._suffix = tokenizer.wrapping
        if kind == "chat":
            self._chats = ChatEncoder(tokenizer, template_options)
            fields["labels"] = Field("int32")
        elif template_options:
            raise DataError("template_options are given, but the input is plain text", "Leave them out.")
        elif not self._suffix:
            if tokenizer.eos_id is None:
                remedy = "Name it with Tokenizer.load(..., eos_token=...) (--eos-token)."
                raise DataError(f"the tokenizer {tokenizer.name} has no end token to close each text with", remedy)
            self._suffix = [tokenizer.eos_id]

    def encode(self, records: Sequence[Any]) -> Rows:
        """Raises `RowError` with the record's index."""
        if self._chats:
            ids, labels, chat_of_row = self._chats.encode(records)
            return Rows({"input_ids": ids, "labels": labels}, chat_of_row)
        ids = self._tokenizer.encode_batch(records, add_special_tokens=False).wrap(self._prefix, self._suffix)
        return Rows({"input_ids": ids}, np.arange(len(ids)))


class CheckedEncoder(RowEncoder):
    """Encodes a sample of the records again without the fast engine, and stops on any difference."""

    def __init__(self, kind: Kind, tokenizer: Tokenizer, template_options: Mapping[str, Any]) -> None:
        super().__init__(kind, tokenizer, template_options)
        is_fast = tokenizer.engine is not tokenizer.exact
        self._reference = RowEncoder(kind, tokenizer.without_fast_engine(), template_options) if is_fast else None
        self._credit = float(_FIRST_CHECKED_TOKENS)

    def encode(self, records: Sequence[Any]) -> Rows:
        rows = super().encode(records)
        if self._reference:
            self._credit += _CHECKED_SHARE * len(rows.fields["input_ids"].values)
            self._check(records, rows, self._reference)
        return rows

    def _check(self, records: Sequence[Any], rows: Rows, reference: RowEncoder) -> None:
        ids = rows.fields["input_ids"]
        bounds = ids.offsets[np.searchsorted(rows.record_of_row, np.arange(len(records) + 1))]
        costs = np.diff(bounds) + 100  # A call costs about as much as 100 tokens.
        # A long record is checked only where there is no shorter one.
        affordable = np.flatnonzero(costs <= min(max(self._credit, costs.min()), _MAX_CHECKED_ROW))
        stride = int(0.618 * len(affordable)) | 1  # Spreads any number of picks over the batch.
        for pick in range(len(affordable)):
            if self._credit <= 0:
                return
            index = int(affordable[pick * stride % len(affordable)])
            self._credit -= costs[index]
            expected = reference.encode([records[index]]).fields["input_ids"].values
            if not np.array_equal(ids.values[bounds[index] : bounds[index + 1]], expected):
                remedy = "Use fast=False (--no-fast), and please report this record and tokenizer to Tokenway."
                raise RowError(index, DataError("gigatoken and tokenizers give different ids for this record", remedy))
