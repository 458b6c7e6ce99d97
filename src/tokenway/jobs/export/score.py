"""Scoring a runtime's outputs against an export's labels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, get_args

import numpy as np
import orjson

from tokenway.core.errors import DataError, check_choice, check_int, strict_options
from tokenway.core.files.locations import Locator, PathOrUrl
from tokenway.core.files.mirror import mirrored
from tokenway.core.files.publish import publish_report
from tokenway.core.files.urls import StorageOptions
from tokenway.core.ragged import Array, Ragged
from tokenway.jobs.export import metrics, questions
from tokenway.jobs.export.logits import find_outputs, may_be_output, read_logits
from tokenway.jobs.export.manifest import LABELS, MANIFEST, MAX_CLASSES, QUESTIONS, ExportManifest, target_of
from tokenway.jobs.export.metrics import Scores
from tokenway.rows.fields import IGNORE
from tokenway.rows.kinds import KINDS
from tokenway.store.columns.mapping import map_file

LogitsDtype = Literal["float32", "float16", "float64"]

_LOGITS_AT_ONCE = 1 << 18  # One small batch takes longer to hand to NumPy than to score.

_Line = dict[str, object]  # Of the file of predictions.


class _Run(NamedTuple):
    """An export and a runtime's outputs. `rows` are the real rows' numbers in the store, in the files' order."""

    folder: Path
    manifest: ExportManifest
    rows: Array
    outputs: Path
    output: int
    dtype: str


class _Task(NamedTuple):
    """What the model answers: by default, a class for each row."""

    has_labels: bool
    is_score: bool = False
    is_per_token: bool = False
    is_step: bool = False
    is_choice: bool = False
    is_multi_label: bool = False


@strict_options
def score(
    export: PathOrUrl,
    outputs: PathOrUrl,
    *,
    predictions: PathOrUrl | None = None,
    dtype: LogitsDtype = "float32",
    output: int = 0,
    num_classes: int | None = None,
    positive: str | int | None = None,
    max_answer_length: int = 30,
    storage_options: StorageOptions | None = None,
) -> Scores:
    """Measure a runtime's outputs against the labels of an export.

    The result is JSON data: the measures for the export's kind of labels, over every exported row and no filler.

    Args:
        outputs: a folder with `{input}_{batch}_{output}.bin` or `.npy`, or msame's name, for each batch. One that is
            missing, left over or of the wrong size is an error.
        predictions: a JSON Lines file to write, in the store's order.
        dtype: of `.bin` outputs.
        output: which of the model's outputs holds the logits. Those of answers' ends are the next.
        num_classes: the width of the logits, where the model has classes that the store doesn't show.
        positive: the class whose `f1` is given, of two: its name or number. By default the one that is named
            `true`, `yes` or `positive`, or whose name is the larger number; else class 1.
        max_answer_length: the most tokens in a predicted answer.
        storage_options: as in `prepare`, where a folder or `predictions` is a URL.
    """
    locator = Locator(storage_options)
    place, outputs_place = locator("export", export), locator("outputs", outputs)
    path = None if predictions is None else locator("predictions", predictions)
    with (
        mirrored(place, lambda name: name in (MANIFEST, LABELS, QUESTIONS)) as exported,
        mirrored(outputs_place, may_be_output) as results,
    ):
        manifest = ExportManifest.read(exported.path / MANIFEST)
        check_choice("dtype", dtype, get_args(LogitsDtype))
        rows = np.concatenate([bucket.rows[bucket.rows >= 0] for bucket in manifest.buckets])
        run = _Run(exported.path, manifest, rows, results.path, check_int("output", output), dtype)
        if KINDS[manifest.kind].places:
            measures, lines = _score_answers(run, check_int("max_answer_length", max_answer_length, 1))
        else:
            measures, lines = _score_labels(run, num_classes, positive)
    report = Scores(kind=manifest.kind, rows=len(rows))
    for loss in ("dropped_rows", "cut_rows", "lost_tokens"):
        if manifest.losses[loss]:
            report[loss] = manifest.losses[loss]
    if path is not None:
        encoded = (orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE) for line in lines)
        publish_report(path, encoded, mark=b'"prediction":', what="a file of predictions")
    elif not measures:
        raise DataError("this export has no labels", "To get its predictions, give --predictions FILE.", str(place))
    return report | measures


def _score_answers(run: _Run, longest: int) -> tuple[Scores, Iterator[_Line]]:
    """A model may find no answer only if some question has none, as in SQuAD 2."""
    windows = questions.read_lines(run.folder / QUESTIONS, questions.Window, len(run.rows))
    files = [find_outputs(run.outputs, run.manifest, run.output + side) for side in (0, 1)]
    guesses: list[questions.Guess] = []
    for bucket in run.manifest.buckets:
        for rows, batch in zip(bucket.rows, bucket.batches, strict=True):
            starts, ends = (read_logits(side[batch], (len(rows), bucket.length), 1, run.dtype) for side in files)
            for line in np.flatnonzero(rows >= 0):
                try:
                    guess = questions.best_guess(windows[len(guesses)], starts[line, :, 0], ends[line, :, 0], longest)
                except DataError as error:
                    raise error.at(f"{files[0][batch]}, row {rows[line]}") from None
                guesses.append(guess)
    groups = questions.group_windows(windows, run.rows)
    accepted = [windows[group[0]].answers for group in groups]
    may_abstain = not all(accepted)
    texts = [questions.answer_of([guesses[place] for place in group], may_abstain) for group in groups]
    lines: Iterator[_Line] = (
        {"row": int(run.rows[first]), "id": windows[first].id, "prediction": text, "label": windows[first].answers}
        for (first, *_), text in zip(groups, texts, strict=True)
    )
    return metrics.answers(accepted, texts), lines


def _score_labels(run: _Run, num_classes: int | None, positive: str | int | None) -> tuple[Scores, Iterator[_Line]]:
    """There are no measures if the rows have no labels."""
    folder, manifest = run.folder, run.manifest
    task = _task_of(manifest.kind, folder)
    width = 1 if task.is_score else manifest.num_classes
    if num_classes is not None:
        width = check_int("num_classes", num_classes, 1, 1 if task.is_score else MAX_CLASSES)
    if manifest.classes and width != len(manifest.classes):
        cause = (
            f"the model has {width} classes and these rows name {len(manifest.classes)}, so their numbers may differ"
        )
        raise DataError(cause, "Prepare the rows with the model's classes (--classes), and export again.", str(folder))
    if task.has_labels and not (task.is_score or task.is_multi_label) and (width or 0) < 2:
        raise DataError("there is only one class", "Give the model's num_classes.", str(folder))
    files = find_outputs(run.outputs, manifest, run.output)
    if width is None and files[0].suffix == ".bin":  # Two float16 logits would pass for one float32 score.
        raise DataError("nothing says how wide these outputs are", "Give num_classes; 1 for a score.", str(files[0]))
    predicted = _predict(run, task, files, width)
    labels = _labels(folder / LABELS, task, predicted, width) if task.has_labels else None
    if labels is not None and task.is_per_token:
        is_word = labels.values != IGNORE
        labels, predicted = labels.select(is_word), predicted.select(is_word)
    classes = manifest.classes or []
    names = [*classes, *map(str, range(len(classes), width or 0))]
    has_names = bool(classes) and task.has_labels and not task.is_score
    if labels is None:
        measures = Scores()
    elif not task.is_score and (is_unlabelled := labels.values == IGNORE).any():
        measures = Scores(unlabelled_rows=int(is_unlabelled.sum()))
        measures |= _measure(task, labels.select(~is_unlabelled), predicted.select(~is_unlabelled), names, positive)
    else:
        measures = _measure(task, labels, predicted, names, positive)
    return measures, _lines(task, run.rows, predicted, labels, names if has_names else None)


def _task_of(kind: str, folder: Path) -> _Task:
    rules = KINDS[kind]
    if rules.loss == "none":
        return _Task(has_labels=False, is_choice=bool(rules.choice_lengths))
    target = target_of(rules)
    if target is None or rules.is_causal or target.holds == "spans":
        raise DataError(f"{kind} rows can't be scored", "Export classes, scores, tags or answers.", str(folder))
    return _Task(
        has_labels=True,
        is_score=target.holds == "numbers",
        is_per_token=target.is_per_token,
        is_step=rules.has_turns,
        is_choice=bool(rules.choice_lengths),
        is_multi_label=target.holds == "flags",
    )


def _predict(run: _Run, task: _Task, files: list[Path], width: int | None) -> Ragged:
    """For each real row, in the export's order: its class or score, a tag for each place, or a flag for each class."""
    parts, lengths = [], []
    choices = iter(
        questions.read_lines(run.folder / QUESTIONS, questions.Choices, len(run.rows)) if task.is_choice else ()
    )
    for bucket in run.manifest.buckets:
        size, own = bucket.rows.shape[1], files[bucket.batches.start : bucket.batches.stop]
        shape = (size, bucket.length) if task.is_per_token else (size,)
        width = width or read_logits(own[0], shape, None, run.dtype).shape[-1]
        step = max(_LOGITS_AT_ONCE // (math.prod(shape) * width), 1)
        for first in range(0, len(own), step):
            rows = bucket.rows[first : first + step].ravel()
            logits = np.concatenate([read_logits(file, shape, width, run.dtype) for file in own[first : first + step]])
            logits, places = logits[rows >= 0], np.flatnonzero(rows >= 0)
            if task.is_choice:  # A model gives a logit even to a choice that its row lacks.
                counts = np.array([line.choices for line in itertools.islice(choices, len(logits))])
                logits = np.where(np.arange(width) < counts[:, None], logits, -np.inf)
            best = logits.max(axis=-1)
            is_sound = np.isfinite(best)
            if task.is_per_token:  # Some runtimes leave NaN at padding, so a tag is judged only where it has a label.
                parts.append(np.where(is_sound, logits.argmax(-1), -1).ravel())
            elif not is_sound.all():
                place = places[is_sound.argmin()]
                cause, file = f"the output for row {rows[place]} is not a number", own[first + place // size]
                raise DataError(cause, "Check the model's precision and the output's dtype.", str(file))
            elif task.is_multi_label:
                parts.append((logits > 0).ravel())
            else:
                parts.append(best if width == 1 else logits.argmax(-1))
            lengths.append(np.full(len(logits), len(parts[-1]) // len(logits)))
    return Ragged.from_lengths(np.concatenate(parts), np.concatenate(lengths))


def _labels(path: Path, task: _Task, like: Ragged, width: int | None) -> Ragged | None:
    """None if every class is -1, as in GLUE's test sets."""
    dtype = np.dtype(np.float32 if task.is_score or task.is_multi_label else np.int64)
    if path.is_symlink() or not path.is_file() or path.stat().st_size != len(like.values) * dtype.itemsize:
        cause = "this file is missing, a link, or not of the size that the manifest gives"
        raise DataError(cause, "Export again.", str(path))
    values = map_file(path).view(dtype)
    if task.is_multi_label:
        return Ragged(values >= 0.5, like.offsets)
    if not task.is_score and not task.is_per_token and np.isin(values, (-1, IGNORE)).all():
        return None
    is_ignored = values == IGNORE
    is_sound = np.isfinite(values) if task.is_score else is_ignored | ((values >= 0) & (values < (width or 0)))
    if not is_sound.all() or (task.is_per_token and is_ignored.all()):
        cause = f"the label {values[is_sound.argmin()]} is none that a model with {width} outputs can give"
        raise DataError(cause, "Export rows that all have labels, or give the model's num_classes.", str(path))
    return Ragged(values, like.offsets)


def _measure(
    task: _Task, labels: Ragged, predicted: Ragged, names: Sequence[str], positive: str | int | None
) -> Scores:
    if task.is_score:
        return metrics.regression(labels.values, predicted.values)
    if task.is_choice:
        return metrics.choices(labels.values, predicted.values)
    if task.is_multi_label:
        shape = len(labels), -1
        return metrics.multi_label(labels.values.reshape(shape), predicted.values.reshape(shape), names)
    if predicted.values.min() < 0:
        raise DataError("the output for some word is not a number", "Check the model's precision and the dtype.")
    if isinstance(positive, str):
        check_choice("positive", positive, names)
        positive = names.index(positive)
    number = metrics.positive_class(names) if positive is None else check_int("positive", positive, 0, len(names) - 1)
    if task.is_per_token and not task.is_step:
        return metrics.tagging(labels, predicted, names, number)
    steps = Scores(steps=len(labels.values)) if task.is_step else Scores()
    return steps | metrics.classification(labels.values, predicted.values, names, number)


def _lines(
    task: _Task, rows: Array, predicted: Ragged, labels: Ragged | None, names: Sequence[str] | None
) -> Iterator[_Line]:
    columns = {"prediction": predicted} if labels is None else {"prediction": predicted, "label": labels}
    if task.is_multi_label:
        columns = {key: Ragged(flags.columns, flags.offsets).select(flags.values) for key, flags in columns.items()}
    for place in np.argsort(rows, kind="stable").tolist():
        lists = {key: column[place].tolist() for key, column in columns.items()}
        if not task.is_score and lists.get("label") == [IGNORE]:
            del lists["label"]
        if names:
            lists |= {f"{key}_name": [names[number] for number in numbers] for key, numbers in lists.items()}
        values = lists if task.is_per_token or task.is_multi_label else {key: value for key, (value,) in lists.items()}
        yield {"row": int(rows[place]), **values}
