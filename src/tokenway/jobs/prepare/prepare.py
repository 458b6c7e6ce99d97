"""Files or records to a store."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, get_args

from tokenway.core.errors import DataError, brief, check_choice, check_int, check_mapping, strict_options
from tokenway.core.files.locations import Location, Locator, PathOrUrl
from tokenway.core.files.urls import StorageOptions, Url
from tokenway.jobs.prepare import pinning
from tokenway.jobs.prepare.cluster import ray_workers
from tokenway.jobs.prepare.job import Job, total_bytes
from tokenway.jobs.prepare.settings import LabelsAs, Request
from tokenway.jobs.prepare.summary import summary
from tokenway.jobs.workers import Mapper, available_cores, map_in_order
from tokenway.rows.overflow import RULES, Rule
from tokenway.sources.options import Alignment, Format, JsonRecord, RecordFunction, SplitBy, check_names
from tokenway.sources.readers.finding.finder import Finder
from tokenway.sources.readers.objects import CallersError, Inputs, find_given
from tokenway.sources.shapes.tasks import TASKS, TaskName
from tokenway.store.native.manifest import MANIFEST
from tokenway.store.native.staging import staging
from tokenway.text.chat.chat import HISTORIES, TRAINED, History, TrainOn
from tokenway.text.tokenizer.tokenizer import TokenizerSource, read_tokenizer

if TYPE_CHECKING:
    from tokenway.store.store import Store

OnError = Literal["error", "skip"]

_WORTH_WORKERS = 1 << 20  # Less input is done sooner than a process that holds a model is forked.
_WORTH_WORKERS_TO_CHECK = 1 << 26  # A rerun only takes checksums.


@strict_options
def prepare(
    inputs: Inputs,
    out: PathOrUrl,
    tokenizer: TokenizerSource,
    *,
    split: str | None = None,
    task: TaskName | None = None,
    fields: Mapping[str, str] | None = None,
    keep: str | Sequence[str] = (),
    ignore: str | Sequence[str] = (),
    where: Callable[[JsonRecord], object] | str | None = None,
    map: Callable[[JsonRecord], Mapping[str, object]] | str | None = None,
    align: Mapping[str, Alignment] | None = None,
    classes: Sequence[str] | PathOrUrl | Store | None = None,
    labels_as: LabelsAs | None = None,
    format: Format | None = None,
    encoding: str = "utf-8",
    split_by: SplitBy = "line",
    separator: str | None = None,
    header: Sequence[str] = (),
    quoting: bool | None = None,
    chat: bool | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    template_options: Mapping[str, object] | None = None,
    system: str | None = None,
    train_on: TrainOn = "assistant",
    history: History = "as-served",
    eos_token: str | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    special_tokens: str | Sequence[str] | None = None,
    max_length: int | None = None,
    overflow: Rule = "error",
    stride: int | None = None,
    step_separator: str | None = None,
    on_error: OnError = "error",
    append: bool = False,
    overwrite: bool = False,
    workers: int | None = None,
    ray: str | None = None,
    storage_options: StorageOptions | None = None,
    fast: bool = True,
    progress: bool = True,
    quiet: bool = False,
) -> Store:
    """Tokenize a dataset into a store in the folder `out`, and open it. docs/preparing.md has the record shapes.

    Records that hold `input_ids` are stored as they are, with every field that has a value for each token.

    The same call carries on after a stop, and does nothing on a finished store; another call is refused. The store's
    bytes don't depend on `workers` or `ray`.

    Args:
        inputs: a path, a glob, a folder or `-` (standard input); a list of those; a `datasets.Dataset`; or an iterable
            of dicts. Like `out`, a path may be a URL such as `s3://bucket/folder`.
        tokenizer: a `Tokenizer`, or anything that `Tokenizer.load` takes.
        split: which of the inputs' splits to read, such as `train`, `train+validation` or `all`.
        task: where the fields' names don't settle it: a kind of row, or `prompts`.
        fields: the field that has a role, such as `{"answer": "extra_info.answer"}`.
        keep: fields to carry along in each row.
        ignore: fields, and keys of messages, to leave out. An unused one that may matter stops the job otherwise.
        where: a function that says whether to keep a record, or `FILE.py:NAME` of one. The others are counted.
        map: likewise, a function that gives the record to store in place of one that was kept. A rerun notices when
            either function has changed.
        align: beside ready-made ids, a field that describes each token as `input` and not as `target`, or that is a
            `list` of its own length.
        classes: the labels' names in order, or a store (or its path) whose classes to reuse.
        labels_as: where the input has two readings. A multiple-choice answer is `0-based`, `1-based`, a `letter` or a
            choice's `text`. A list of labels names `classes`, or is `multi-hot`.
        format, encoding: of the files, where the name doesn't show it or it is not UTF-8.
        split_by, separator: a text file's documents are each `line`, `paragraph` or `file`, or lie between separators.
        header: the columns' names, for a CSV, TSV or CoNLL file that has none.
        quoting: whether quotes wrap a CSV or TSV file's cells, or are text.
        chat: whether a prompt and a completion that are strings go through the chat template.
        chat_template, eos_token, revision, subfolder: as in `Tokenizer.load`. A store keeps its first commit.
        special_tokens: those whose spelling in the records is meant as the token; any other stays text. It must be
            given, if only as an empty list, where over 1% of the records and at least five spell one.
        template_options, system, train_on, history: as in `encode_chat`.
        max_length, overflow: a longer row is an `error`, or meets the rule `drop`, `truncate`, `cut` or `split`.
        stride: the tokens that two windows of a question's context share; by default 128, or a third of `max_length`.
        step_separator: the text after each step of a solution; by default a line end.
        on_error: `skip` writes each bad record to the store's rejects file, and goes on.
        append: add the inputs that the store in `out` does not hold yet.
        overwrite: replace a store in `out`, once the new one is complete.
        workers: processes; by default one for each core, from 1 MiB of input.
        ray: the address of a Ray cluster to run on, whose nodes all see the inputs and `out`.
        storage_options: for the fsspec library that reaches the URLs; or by scheme, as in `{"s3": {...}}`.
        fast: False uses only the plain definitions: the `tokenizers` library, and a rendering for each answer.
        progress: show a bar, if stderr is a terminal.
        quiet: don't print to stderr what was recognised, not used, cut and rejected.
    """
    start, locator = time.time(), Locator(storage_options)
    check_choice("overflow", overflow, RULES)
    check_choice("on_error", on_error, get_args(OnError))
    check_choice("train_on", train_on, TRAINED)
    check_choice("history", history, HISTORIES)
    if task is not None:
        check_choice("task", task, TASKS)
    if append and overwrite:
        raise DataError("both append and overwrite are given", "Give one.")
    if max_length is None and overflow != "error":
        raise DataError(f"overflow is {overflow!r}, but there is no limit", "Give max_length (--max-length).")
    if stride is not None and (max_length is None or overflow not in ("error", "split")):
        raise DataError("stride is given, but no windows are made", "Give max_length, and leave out overflow.")
    if not isinstance(step_separator, str | None):
        raise DataError(f"step_separator is {brief(step_separator)}", "Give a string.")
    if chat is None and (chat_template is not None or system is not None):
        chat = True
    has_chat_options = chat is not None or template_options or (train_on, history) != ("assistant", "as-served")
    request = Request(
        split=split,
        format=format,
        encoding=encoding,
        split_by=split_by,
        separator=separator,
        header=check_names("header", header),
        quoting=quoting,
        task=task,
        fields=check_mapping("fields", fields),
        keep=check_names("keep", keep),
        ignore=check_names("ignore", ignore),
        where=_function("where", where),
        map=_function("map", map),
        chat=chat,
        align=check_mapping("align", align),
        takes_ids=not (fields or has_chat_options),  # Those can only mean text.
        template_options=check_mapping("template_options", template_options),
        system=system,
        train_on=train_on,
        history=history,
        classes=_classes(classes, locator),
        max_length=None if max_length is None else check_int("max_length", max_length, 1),
        overflow=overflow,
        on_error=on_error,
        labels_as=labels_as,
        stride=None if stride is None else check_int("stride", stride),
        step_separator=step_separator,
        special_tokens=None if special_tokens is None else check_names("special_tokens", special_tokens),
    )
    folder = locator("out", out)
    tokenizer, template = locator.if_url("the tokenizer", tokenizer), locator.if_url("chat_template", chat_template)
    load = functools.partial(read_tokenizer, tokenizer, template, eos_token=eos_token, subfolder=subfolder)
    try:
        with staging(folder, overwrite=True, has_remote_workers=ray is not None) as stage:
            earlier = _open(stage.out) if (stage.out / MANIFEST).exists() and not overwrite else None
            base = None if earlier is None else earlier.manifest
            stored = {source["name"]: source["format"] for source in base.sources} if base else {}
            given = find_given(inputs, request, Finder(request, folder, stage.scratch, stored, locator))
            if earlier is None:
                loaded = load(revision=revision)
            else:
                loaded = pinning.as_in(
                    earlier, load(revision=revision or pinning.commit_in(earlier.manifest, tokenizer))
                )
            worth = _WORTH_WORKERS if earlier is None or append else _WORTH_WORKERS_TO_CHECK
            with _pool(workers, ray, is_small=0 < total_bytes(given.sources) < worth) as mapper:
                job = Job(request, loaded, stage, mapper, base)
                job.run(given, append=append, overwrite=overwrite, is_fast=fast, shows_progress=progress)
    except CallersError as error:
        raise error.own from error.own.__cause__
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = f"{'Free some space' if is_full else 'Put that right'}, and run the same command to carry on."
        raise DataError(error.strerror or str(error), remedy, str(error.filename or folder)) from error
    store = _open(folder)
    store.is_new = stage.is_published
    if not quiet:
        print(summary(store, out, start), file=sys.stderr)
    return store


def _open(path: Location) -> Store:
    from tokenway.store.store import Store  # The first token need not wait for the code that reads stores.

    return Store.open(path)


def _pool(workers: int | None, ray: str | None, *, is_small: bool) -> contextlib.AbstractContextManager[Mapper]:
    if workers is not None:
        workers = check_int("workers", workers, 1)
    if ray is not None:
        return ray_workers(ray, workers)
    if workers is None:
        workers = 1 if is_small else available_cores()
    return contextlib.nullcontext(functools.partial(map_in_order, workers=workers))


def _function(option: str, given: RecordFunction | str | None) -> RecordFunction | None:
    if given is None:
        return None
    from tokenway.jobs.prepare.functions.given import GivenFunction  # Most jobs need not load it.

    return GivenFunction(option, given)


def _classes(classes: Sequence[str] | PathOrUrl | Store | None, locator: Locator) -> tuple[str, ...] | None:
    if classes is None:
        return None
    from tokenway.store.store import Store

    if isinstance(classes, str | os.PathLike | Url | Store):
        store = classes if isinstance(classes, Store) else Store.open(locator("classes", classes))
        if not store.schema.rules.has_classes:
            raise DataError(f"this {store.schema.kind} store has no classes", "Give a labelled one.", str(store.path))
        return store.schema.classes or ()
    names = check_names("classes", classes)
    if not names or len(set(names)) < len(names):
        raise DataError(f"classes is {brief(classes)}", "Give each name once.")
    return names
