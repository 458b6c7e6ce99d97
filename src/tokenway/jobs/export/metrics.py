"""Measures of predictions against labels. An F1 or a Matthews correlation of 0/0 is 0."""

from __future__ import annotations

import contextlib
import math
import re
import string
from collections import Counter
from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from tokenway.core.ragged import Array, Ragged

# The L and U of BILOU, and the M of BMES, are other letters for E, S and I.
_TAG = re.compile(r"([BIESLUM])(?:[-_](.*))?", re.DOTALL)
_POSITIVE_NAMES = ("true", "yes", "positive", "pos", "+")
_ARTICLE = re.compile(r"\b(?:a|an|the)\b")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


class ClassScores(TypedDict):
    precision: float
    recall: float
    f1: float
    support: int


class Scores(TypedDict, total=False):
    """What `score` gives. `kind` and `rows` are always there; the measures depend on the kind of labels."""

    kind: str
    rows: int
    dropped_rows: int
    cut_rows: int
    lost_tokens: int
    unlabelled_rows: int
    # Classes
    correct: int
    accuracy: float
    f1: float
    macro_f1: float
    positive_class: str
    matthews_correlation: float
    classes: dict[str, ClassScores]
    # Scores
    pearson: float | None
    spearman: float | None
    mean_squared_error: float
    # Tags
    words: int
    entities: int
    precision: float
    recall: float
    entity_f1: float
    types: dict[str, ClassScores]
    # Several classes a row
    micro_f1: float
    subset_accuracy: float
    # Steps
    steps: int
    # Answers
    questions: int
    exact_match: float
    unanswerable: int
    unanswerable_accuracy: float


def positive_class(names: Sequence[str]) -> int:
    """The number of the class that says yes. Names decide where they can, since fairseq numbers them by frequency."""
    with contextlib.suppress(ValueError):
        return int(np.argmax([float(name) for name in names]))
    return next((number for number, name in enumerate(names) if name.lower() in _POSITIVE_NAMES), 1)


def classification(labels: Array, predicted: Array, names: Sequence[str], positive: int) -> Scores:
    """Of two classes, `f1` is the positive one's. Of more, it is the mean over those that occur or are predicted."""
    hits, true, found = (np.bincount(x, minlength=len(names)) for x in (labels[labels == predicted], labels, predicted))
    by_class = {
        number: _f1(hits[number], found[number], true[number]) for number in np.flatnonzero(true + found).tolist()
    }
    macro = sum(one["f1"] for one in by_class.values()) / len(by_class)
    rows, correct = len(labels), int(hits.sum())
    true, found = true.astype(np.float64), found.astype(np.float64)
    spread = math.sqrt((rows**2 - found @ found) * (rows**2 - true @ true))
    report: Scores = {"correct": correct, "accuracy": correct / rows, "f1": macro, "macro_f1": macro}
    if len(names) == 2:
        report["f1"] = by_class[positive]["f1"] if positive in by_class else 0.0
        report["positive_class"] = names[positive]
    report["matthews_correlation"] = float(correct * rows - true @ found) / spread if spread else 0.0
    report["classes"] = {names[number]: one for number, one in by_class.items()}
    return report


def choices(labels: Array, predicted: Array) -> Scores:
    correct = int(np.count_nonzero(labels == predicted))
    return {"correct": correct, "accuracy": correct / len(labels)}


def multi_label(labels: Array, predicted: Array, names: Sequence[str]) -> Scores:
    """Of boolean `[rows, classes]`. `macro_f1` is the mean over all classes, as scikit-learn's is."""
    counts = [flags.sum(axis=0) for flags in (labels & predicted, predicted, labels)]
    by_class = {name: _f1(*three) for name, *three in zip(names, *counts, strict=True)}
    total = _f1(*(count.sum() for count in counts))
    return {
        "micro_f1": total["f1"],
        "macro_f1": sum(one["f1"] for one in by_class.values()) / len(by_class),
        "subset_accuracy": float(np.mean((labels == predicted).all(axis=1))),
        "precision": total["precision"],
        "recall": total["recall"],
        "classes": by_class,
    }


def answers(accepted: Sequence[Sequence[str]], predicted: Sequence[str]) -> Scores:
    """SQuAD's: each prediction is measured against the nearest of its question's answers, or against no words."""
    exact, overlaps, abstained = [], [], []
    for texts, guess in zip(accepted, map(_words, predicted), strict=True):
        truths = [words for words in map(_words, texts) if words] or [[]]
        exact.append(guess in truths)
        overlaps.append(max(_overlap(truth, guess) for truth in truths))
        if not texts:
            abstained.append(exact[-1])
    report: Scores = {"questions": len(exact), "exact_match": float(np.mean(exact)), "f1": float(np.mean(overlaps))}
    if abstained:
        report |= {"unanswerable": len(abstained), "unanswerable_accuracy": float(np.mean(abstained))}
    return report


def _words(text: str) -> list[str]:
    return _ARTICLE.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split()


def _overlap(truth: list[str], guess: list[str]) -> float:
    if not truth and not guess:
        return 1.0
    return _f1((Counter(truth) & Counter(guess)).total(), len(guess), len(truth))["f1"]


def regression(labels: Array, predicted: Array) -> Scores:
    """A correlation with a constant is None."""
    labels, predicted = labels.astype(np.float64), predicted.astype(np.float64)
    return {
        "pearson": _correlation(labels, predicted),
        "spearman": _correlation(_ranks(labels), _ranks(predicted)),
        "mean_squared_error": float(np.mean((labels - predicted) ** 2)),
    }


def tagging(labels: Ragged, predicted: Ragged, names: Sequence[str], positive: int) -> Scores:
    """By CoNLL's rules: an entity counts if its type and both its ends are right, and a stray `I-` starts one."""
    report: Scores = {
        "words": len(labels.values),
        "accuracy": float(np.mean(labels.values == predicted.values)),
    }
    matches = [_TAG.fullmatch(name) for name in names]
    if not any(match and (match[2] or match[1] == "B") for match in matches):  # Parts of speech, or unnamed tags.
        return report | classification(labels.values, predicted.values, names, positive)
    roles, entity_names = zip(*map(_role_and_type, names), strict=True)
    types, type_of = np.unique(entity_names, return_inverse=True)
    true, found = (_entities(tags, np.array(roles), type_of) for tags in (labels, predicted))
    hits = np.where((true == found).all(axis=0), true[0], -1)
    counts = [np.bincount(kinds[kinds >= 0], minlength=len(types)) for kinds in (hits, found[0], true[0])]
    by_type = {str(name): _f1(*three) for name, *three in zip(types, *counts, strict=True) if any(three)}
    total = _f1(*(int(count.sum()) for count in counts))
    return report | {
        "entities": total["support"],
        "precision": total["precision"],
        "recall": total["recall"],
        "f1": total["f1"],
        "entity_f1": total["f1"],
        "types": by_type,
    }


def _role_and_type(tag: str) -> tuple[str, str]:
    """A tag with no letter before it is inside an entity of its own name."""
    if match := _TAG.fullmatch(tag):
        return match[1], match[2] or ""
    return "O" if tag == "O" else "I", tag


def _entities(tags: Ragged, roles: Array, type_of: Array) -> Array:
    """`[2, words]`: where an entity starts, its type and its last word; elsewhere -1."""
    kinds = type_of[tags.values]
    is_inside, opens, closes = (np.isin(roles, list(letters))[tags.values] for letters in ("BIESLUM", "BSU", "ESLU"))
    goes_on = is_inside & ~opens & (tags.columns > 0)
    goes_on[1:] &= is_inside[:-1] & ~closes[:-1] & (kinds[1:] == kinds[:-1])
    firsts, lasts = np.flatnonzero(is_inside & ~goes_on), np.flatnonzero(is_inside & ~np.append(goes_on[1:], False))
    entities = np.full((2, len(kinds)), -1)
    entities[:, firsts] = kinds[firsts], lasts
    return entities


def _f1(hits: int, found: int, true: int) -> ClassScores:
    hits, found, true = int(hits), int(found), int(true)
    f1 = 2 * hits / max(found + true, 1)
    return ClassScores(precision=hits / max(found, 1), recall=hits / max(true, 1), f1=f1, support=true)


def _correlation(first: Array, second: Array) -> float | None:
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else None


def _ranks(values: Array) -> Array:
    """Equal values share the mean of their ranks."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[places]
