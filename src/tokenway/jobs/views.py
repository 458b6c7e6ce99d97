"""A row as text, for people to read."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

from tokenway.core.batch import IGNORE
from tokenway.core.ragged import Array
from tokenway.text.detokenizer import Detokenizer
from tokenway.text.tokenizer import Tokenizer


def tokens_of(row: Mapping[str, Array], tokenizer: Tokenizer) -> list[tuple[int, int, str]]:
    """Each token's id, label and text. A character that takes several tokens goes with the last."""
    ids, stream = row["input_ids"].tolist(), Detokenizer(tokenizer)
    texts = [stream.add(token) for token in ids]
    texts[-1] += stream.finish()
    return list(zip(ids, row.get("labels", row["input_ids"]).tolist(), texts, strict=True))


def runs_of(row: Mapping[str, Array], tokenizer: Tokenizer) -> list[tuple[str, bool]]:
    """The text in stretches, each with whether it is trained."""
    runs = itertools.groupby(tokens_of(row, tokenizer), lambda token: token[1] != IGNORE)
    return [("".join(text for _, _, text in run), is_trained) for is_trained, run in runs]
