"""A row as text, for people to read."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from tokenway.core.batch import IGNORE
from tokenway.core.ragged import Array
from tokenway.core.schema import Schema
from tokenway.sources.inputs import place
from tokenway.store.store import Store
from tokenway.text.detokenizer import Detokenizer
from tokenway.text.tokenizer import Tokenizer


class Token(NamedTuple):
    """A character that takes several tokens goes with the last. `label` is None where the token is not trained."""

    id: int
    text: str
    label: str | None


class RowView(NamedTuple):
    """Attributes:
    sequences: what the model reads, by name; a row with one has no name for it.
    facts: classes, spans and carried fields, each as a name and a text.
    """

    title: str
    sequences: dict[str, list[Token]]
    facts: list[tuple[str, str]]


def tokenizer_of(store: Store) -> Tokenizer:
    """From the files that the manifest lists, and no others that may lie beside them."""
    files = {name: (store.tokenizer_path / name).read_bytes() for name in store.manifest.tokenizer_files}
    return Tokenizer(files, str(store.tokenizer_path))


def view_of(store: Store, index: int, tokenizer: Tokenizer) -> RowView:
    row, schema = store[index], store.schema
    names = {"preference": ("chosen", "rejected"), "seq2seq": ("source", "target")}.get(schema.kind, ("",))
    sequences = {}
    for name, fields in zip(names, schema.sequences, strict=True):
        ids, stream = row[fields[0]].tolist(), Detokenizer(tokenizer)
        texts = [stream.add(token) for token in ids]
        texts[-1:] = [text + stream.finish() for text in texts[-1:]]
        sequences[name] = list(map(Token, ids, texts, _labels(row, fields, schema)))
    facts = [
        (name, _fact(name, row[name], schema))
        for name, field in schema.fields.items()
        if field.form in ("scalar", "string")
    ]
    for kind, first, last in row["spans"].tolist() if schema.kind == "spans" else ():
        text = "".join(token.text for token in sequences[""][first : last + 1])
        facts.append((class_name(kind, schema), f"{text.strip()} (tokens {first} to {last})"))
    size = sum(map(len, sequences.values()))
    trained = "" if schema.kind in _WHOLE_ROW else f", {store.trained_tokens(index):,} trained"
    return RowView(f"row {index} · {place(*store.source(index))} · {size:,} tokens{trained}", sequences, facts)


_WHOLE_ROW = ("classification", "regression", "sentences", "spans")


def runs_of(tokens: list[Token], kind: str) -> list[tuple[str, bool]]:
    """The text in stretches, each with whether it is trained. A tagged token is followed by its tag."""
    if kind == "tagging":
        return [run for t in tokens for run in [(t.text, False), (t.label or "", True)] if run[0]]
    runs = itertools.groupby(tokens, lambda token: token.label is not None)
    return [("".join(token.text for token in run), is_trained) for is_trained, run in runs]


def class_name(number: int, schema: Schema) -> str:
    return schema.classes[number] if schema.classes and 0 <= number < len(schema.classes) else str(number)


def _labels(row: dict[str, Array], fields: tuple[str, ...], schema: Schema) -> list[str | None]:
    ids = row[fields[0]]
    if schema.kind == "prefix_lm":
        labels = np.where(row["token_type_ids"] == 1, ids, IGNORE)
    elif schema.kind in _WHOLE_ROW or (schema.kind, fields[0]) == ("seq2seq", "input_ids"):
        labels = np.full_like(ids, IGNORE)
    else:
        labels = row[fields[-1]]
    return [None if label == IGNORE else class_name(label, schema) for label in labels.tolist()]


def _fact(name: str, value: Array, schema: Schema) -> str:
    return f"{value} ({class_name(int(value), schema)})" if name == "labels" and schema.classes else str(value)
