"""Which kind of row some columns hold, by their names and values. Where they have two readings, that is refused."""

from __future__ import annotations

import numpy as np

from tokenway.core.errors import DataError
from tokenway.core.ragged import Array, Ragged, on_host
from tokenway.rows.fields import IGNORE
from tokenway.rows.kinds import KINDS
from tokenway.rows.reading.columns import Column, Columns, depth, read_lists

# The kinds whose sequences have names of their own, each with the ids that all its rows have.
_NAMED_BY_IDS = {
    kind: [sequence.ids for sequence in rules.sequences if not sequence.lengths]
    for kind, rules in KINDS.items()
    if rules.sequences[0].prefix
}


def kind_of(columns: Columns, *, is_masked: bool, strict: bool) -> str:
    """The arguments are `settle`'s. A column that is read to find out stays in `columns` as it was read."""
    if "next_label" in columns:
        return "chat"
    for kind, names in _NAMED_BY_IDS.items():
        # Beside `input_ids`, a lone `query_input_ids` is one more field.
        if names[0] in columns and ("input_ids" not in columns or all(name in columns for name in names)):
            return kind
    if has_choices(columns):
        return "multiple_choice" if _are_classes(columns.get("labels", [None])) else "choices"
    if "spans" in columns:
        return "spans"
    if "labels" in columns and "input_ids" in columns:
        return _kind_of_labelled(columns, strict)
    if "start_positions" in columns:
        return "sentences" if is_masked or depth(columns["start_positions"][0]) else "question_answering"
    if "token_type_ids" not in columns:
        return "text"
    if is_masked:
        return "sentences"
    types = columns["token_type_ids"] = read_lists("token_type_ids", columns["token_type_ids"])
    if strict and types.values.any():
        raise _two_readings("token_type_ids may mark a second sentence or a target", "sentences", "prefix_lm", strict)
    return "prefix_lm" if types.values.any() else "sentences"


def has_choices(columns: Columns) -> bool:
    return "choice_lengths" in columns or ("input_ids" in columns and depth(columns["input_ids"][0]) == 2)


def _are_classes(labels: Column) -> bool:
    return all(not depth(label) and on_host(label).dtype.kind in "biu" for label in labels)


def _kind_of_labelled(columns: Columns, strict: bool) -> str:
    given = columns["labels"]
    axes = depth(given[0])
    if not axes:
        return "regression" if any(np.asarray(label).dtype.kind == "f" for label in given) else "classification"
    if axes > 1:
        return "sentences"  # The labels go to the model as they are.
    labels = read_lists("labels", given)
    if labels.values.dtype.kind == "f":
        are_flags = not np.ptp(labels.lengths) and ((labels.values >= 0) & (labels.values <= 1)).all()
        return "multi_label" if are_flags else "sentences"
    ids = read_lists("input_ids", columns["input_ids"])
    columns["input_ids"], columns["labels"] = ids, labels
    if "label" in columns:
        return "kto"
    if _may_be_multi_hot(labels, ids):
        cause = f"each row's labels are {len(labels[0])} zeros and ones, which may mark its classes or tag its tokens"
        raise _two_readings(cause, "multi_label", "tagging", strict)
    if not labels.has_lengths_of(ids):
        return "chat" if _are_slipped(labels, ids) else "seq2seq"  # As a chat, the row that is wrong gets refused.
    if strict and not ((labels.values == ids.values) | (labels.values == IGNORE)).all():
        raise _two_readings("the labels are neither -100 nor their own tokens' ids", "tagging", "chat", strict)
    return "chat" if _are_own_ids(labels.values, ids.values) else "tagging"


def _are_own_ids(labels: Array, ids: Array) -> bool:
    """Whether most labels are their tokens' ids, as in a chat. A tag is that only by chance."""
    # Three in a row are no chance. This look at the end of the last answer spares `collate` a pass over the batch.
    if len(ids) >= 5 and labels[-5:-2].tolist() == ids[-5:-2].tolist():
        return True
    return bool(2 * np.count_nonzero(labels == ids) >= np.count_nonzero(labels != IGNORE))


def _may_be_multi_hot(labels: Ragged, ids: Ragged) -> bool:
    count = labels.offsets.item(1)
    if count < 2 or not 0 <= labels.values.item(0) <= 1 or np.ptp(labels.lengths):
        return False
    return not (labels.values >> 1).any() and not np.array_equal(labels.values, ids.values)


def _are_slipped(labels: Ragged, ids: Ragged) -> bool:
    """Whether labels that are not as long as their ids were still meant to have a value for each token."""
    if (labels.values == IGNORE).any():
        return True
    matched = np.count_nonzero(labels.lengths == ids.lengths)
    if matched >= 8 and matched >= 0.9 * len(ids):  # Too many for a translation's lengths to match by chance.
        return True
    for own, tokens in zip(labels, ids, strict=True):
        size = min(len(own), len(tokens))
        ends = (slice(size), slice(-size, None))
        if not any(np.array_equal(own[end], tokens[end]) for end in ends):
            return False
    return True


def _two_readings(cause: str, first: str, second: str, strict: bool) -> DataError:
    option = "task" if strict else "kind"
    return DataError(cause, f"Say which with {option}={first!r} or {option}={second!r}.")
