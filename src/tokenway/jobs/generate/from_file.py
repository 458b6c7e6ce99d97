"""Generating for every record of a file, into JSON Lines.

A first pass checks each prompt, and copies it to a queue on disk. The queue then runs in stretches, which each start
with an empty batch. So a run that redoes a stretch does the very same arithmetic, and writes the same bytes.
"""

from __future__ import annotations

import contextlib
import datetime
import functools
import itertools
import json
import secrets
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, Unpack, cast

import numpy as np
import xxhash

from tokenway.core.errors import DataError, check_choice, check_int, check_options
from tokenway.core.files.locations import Location, Locator, PathOrUrl
from tokenway.jobs.generate.grammars import JsonSchema, grammar_of
from tokenway.jobs.generate.job import Generation, Job, JobOptions, Model, Prompt
from tokenway.jobs.generate.records import FileOptions, Found, PromptReader, RecordOptions, Records, as_json
from tokenway.jobs.generate.resume import Output, State, draft_for, move
from tokenway.jobs.progress import progress_bar
from tokenway.jobs.terminal import plural
from tokenway.sampling.noise import row_seeds
from tokenway.sampling.params import Controls, SamplingParams
from tokenway.sources.options import DELIMITED, TABLES
from tokenway.sources.readers.objects import CallersError, Inputs
from tokenway.sources.readers.streams import COMPRESSIONS
from tokenway.sources.records import Bad, Record
from tokenway.text.chat.conversation.reasoning import Reasoning
from tokenway.text.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokenway.store.store import Store
    from tokenway.text.tokenizer.tokenizer import TokenizerSource
    from tokenway.views.view import View

# In batches. A stretch's last steps run on few rows, so long ones waste less; but a stop loses the current one.
_STRETCHES = (2, 4, 8, 16)
_MOST_ROWS_IN_A_BATCH = 256
_SECONDS_BETWEEN_LINES = 30


class Options(FileOptions, RecordOptions, JobOptions, total=False):
    """The keywords that `generate_file` shares with `prepare` and `generate`."""


class Summary(NamedTuple):
    """What `generate_file` wrote.

    Attributes:
        results, skipped: the lines of the output, and the records that gave none.
        finish_reasons: how many results ended for each reason.
        notes: which fields made the prompts, and whatever else the caller may not expect.
    """

    out: Location
    results: int
    skipped: int
    tokens: int
    finish_reasons: dict[str, int]
    seed: int
    notes: list[str]

    def __str__(self) -> str:
        ends = ", ".join(f"{count:,} {reason}" for reason, count in sorted(self.finish_reasons.items(), reverse=True))
        head = f"{self.out}: {self.results:,} results ({ends}), {self.tokens:,} new tokens, seed {self.seed}"
        return "\n".join([head, *self.notes])


def generate_file(
    model: Model,
    tok: TokenizerSource,
    inputs: Inputs | Store | View,
    out: PathOrUrl,
    params: SamplingParams | Controls | None = None,
    max_new_tokens: int | None = None,
    seed: int | None = None,
    *,
    fields: Mapping[str, str] | None = None,
    json_schema: JsonSchema | None = None,
    regex: str | None = None,
    choices: Sequence[str] | None = None,
    ids: bool = False,
    on_error: Literal["error", "skip"] = "error",
    overwrite: bool = False,
    progress: bool = True,
    **options: Unpack[Options],
) -> Summary:
    """Continue the prompt of every record, and write JSON Lines: each record's own fields with a result, in order.

    `out` appears once it is complete. After a stop the same call goes on, with the seed that it saved, and gives the
    same file. Memory doesn't grow with the input. docs/generating-files.md has the details.

    Args:
        model, tok, params, max_new_tokens, seed, json_schema, regex, choices: as in `generate`, one for all records.
        inputs: whatever `prepare` reads, or a store of prompts.
        fields: the field that has a role, such as `{"prompt": "body"}`. A record's own grammar has the role
            `json_schema`, `regex` or `choices`.
        ids: also write the prompt's ids and the new ones, as `logprobs` does.
        on_error: `skip` lists each bad or too long prompt in a file beside `out`, and goes on. A result whose
            logits hold NaN then ends there, with the finish reason `error`.
        overwrite: replace `out`, or drop the results of a stopped job whose input or settings were different.
        progress: report on stderr.
        options: those of `prepare` on reading files, and the others of `generate`. `chat` is on if there is a
            template. `ignore` keeps fields out of the prompt, and not out of the output.
            `last_answer` says whether to `continue` or to `replace` an answer that ends a conversation.
    """
    check_options(options, {**Options.__annotations__, **generate_file.__annotations__})
    check_choice("on_error", on_error, ("error", "skip"))
    seed = None if seed is None else check_int("seed", seed, -(2**63), 2**64 - 1)
    grammar = grammar_of({"json_schema": json_schema, "regex": regex, "choices": choices})
    locator, skips = Locator(options.get("storage_options")), on_error == "skip"
    path, tokenizer = _checked_out(locator("out", out)), Tokenizer.load(tok)
    rejects = path.with_name(f"{path.stem}.rejects.jsonl")

    def own(group: type) -> dict[str, object]:
        return {name: value for name, value in options.items() if name in group.__annotations__}

    with _as_the_callers_own(), draft_for(path) as draft:
        output = Output(path, draft.hidden, overwrite=overwrite)
        fresh = State(secrets.randbits(48) if seed is None else seed, datetime.date.today().isoformat())
        earlier = output.earlier or fresh
        records = Records(inputs, fields, (path, rejects), locator, draft.path, **cast(FileOptions, own(FileOptions)))
        reader = PromptReader(records, tokenizer, earlier.date, **cast(RecordOptions, own(RecordOptions)))
        # A wrong field name shouldn't wait for the model to load.
        found = iter(records) if skips else _with_first_checked(iter(records), reader)
        job = Job(
            model,
            tokenizer,
            params,
            max_new_tokens,
            has_grammars=bool(grammar or records.grammar_fields),
            rows_may_fail=skips,
            **cast(JobOptions, own(JobOptions)),
        )
        queue = _Queue(draft.path, job, grammar)
        queue.fill(found, records.grammar_fields, reader, skips=skips)

        layout = _Layout.beside(queue, reader, job.n, has_ids=ids, has_logprobs=options.get("logprobs") is not None)
        settings = {"the input or its prompts": queue.checksum, "the grammar": str(grammar), "ids": str(ids)}
        settings |= job.settings()
        goes_on = output.can_go_on(settings, seed)
        state = earlier if goes_on else State(fresh.seed, earlier.date, settings=settings)
        if not (goes_on and output.is_finished):
            if options.get("max_batch_tokens") is None:  # The default may depend on the memory that is free.
                job.engine.max_batch_tokens = state.default_budget = state.default_budget or job.engine.max_batch_tokens
            with output.writing(state):
                _run(queue, job, layout, output, state, shows_progress=progress)
                if queue.skipped:
                    move(queue.rejects, rejects)
                elif overwrite:
                    rejects.unlink(missing_ok=True)
    notes = _notes(records, reader, layout)
    if queue.skipped:
        notes.append(f"Skipped {queue.skipped:,} records: see {rejects}")
    if cut := state.finish_reasons.get("length"):
        notes.append(f"Cut short: {plural(cut, 'result')}, by --max-new-tokens or the end of the model's context")
    if failed := state.finish_reasons.get("error"):
        notes.append(f"{failed:,} results broke off, as their logits held NaN or allowed no token")
    return Summary(path, queue.count * job.n, queue.skipped, state.tokens, state.finish_reasons, state.seed, notes)


@contextlib.contextmanager
def _as_the_callers_own() -> Iterator[None]:
    """An error in the caller's iterable comes out as it was raised."""
    try:
        yield
    except CallersError as error:
        raise error.own from error.own.__cause__


def _checked_out(out: Location) -> Location:
    path = out.resolve() if isinstance(out, Path) else out
    if str(out) == "-" or (path.exists() and not path.is_file()):
        raise DataError("this is not a file that can be replaced", "Give a name such as answers.jsonl.", str(out))
    if path.suffix.lower() in COMPRESSIONS or path.suffix.lower() in (f".{name}" for name in (*TABLES, *DELIMITED)):
        raise DataError("the output is plain JSON Lines", "Give a name such as answers.jsonl.", str(out))
    return path


def _with_first_checked(records: Iterator[Found], reader: PromptReader) -> Iterator[Found]:
    first = next(records, None)
    if first is None:
        return records
    try:
        reader.read(first)
    except DataError as error:
        raise _refusal(first, error) from None
    return itertools.chain([first], records)


def _refusal(found: Found, error: DataError) -> DataError:
    remedy = f"{error.remedy} To pass over such records, add --on-error skip."
    return DataError(error.cause, remedy, error.place).at(found.place)


class _Queue:
    """The checked prompts with their records, in a file in `folder`.

    Attributes:
        count, skipped: the prompts, and the records that gave none.
        rejects: a file that lists the latter.
        names: every field that a record has.
        has_reasoning: the model may think before some structured answer.
        checksum: of all that the results take from the input.
    """

    def __init__(self, folder: Path, job: Job, grammar: str | None) -> None:
        self._path, self.rejects, self._job, self._grammar = folder / "queue", folder / "rejects", job, grammar
        (self._params,) = job.params_for(1)
        job.check_grammar(self._params, grammar)
        self.count = self.skipped = 0
        self.names: set[str] = set()
        self.has_reasoning = False
        self.checksum = ""

    def fill(
        self, records: Iterator[Found], grammar_fields: Mapping[str, str], reader: PromptReader, *, skips: bool
    ) -> None:
        checksum, first_error = xxhash.xxh3_64(), None
        with self._path.open("w", encoding="utf-8") as queue, self.rejects.open("w", encoding="utf-8") as rejects:
            for number, found in enumerate(records):
                try:
                    record, ids, grammar = reader.read(found)
                    room = self._job.room(ids, self._params, grammar)
                except DataError as error:
                    if not skips:
                        raise _refusal(found, error) from None
                    first_error = first_error or error.at(found.place)
                    self.skipped += 1
                    rejects.write(f"{_rejection(found, error)}\n")
                    continue
                entry = json.dumps([number, record, ids.tolist(), grammar, room])
                reasoning = reader.reasoning(record, ids) if grammar or self._grammar else None
                self.has_reasoning |= reasoning is not None
                queue.write(f"[{entry}, {json.dumps(found.place)}, {json.dumps(reasoning)}]\n")
                checksum.update(entry.encode())
                self.names.update(record)
                self.count += 1
        if not self.count:
            cause = f"no record gave a prompt; the first was refused thus: {first_error}"
            raise DataError(cause) if first_error else DataError("there is no record", "Give input that holds some.")
        for role, name in grammar_fields.items():
            if name not in reader.used:
                raise DataError(f"no record has a value for {name!r}", f"Correct the name in --field {role}={name}.")
        self.checksum = checksum.hexdigest()

    def read(self, first: int) -> Iterator[tuple[Prompt, Record]]:
        with self._path.open(encoding="utf-8") as queue:
            for line in itertools.islice(queue, first, None):
                (number, record, ids, grammar, room), place, markers = json.loads(line)
                grammar, reasoning = grammar or self._grammar, Reasoning(*markers) if markers else None
                yield Prompt(number, np.array(ids), self._params, grammar, room, place, reasoning), record


def _rejection(found: Found, error: DataError) -> str:
    line = {"place": found.place, "reason": str(error)}
    with contextlib.suppress(DataError):  # That it is not plain data may be the very reason.
        return as_json(line | {"record": found.value.text if isinstance(found.value, Bad) else found.value})
    return as_json(line)


class _Layout(NamedTuple):
    """The fields that a result adds to its record. All get `suffix`, if a record has the name of one."""

    names: list[str]
    suffix: str
    reader: PromptReader

    @classmethod
    def beside(cls, queue: _Queue, reader: PromptReader, n: int, *, has_ids: bool, has_logprobs: bool) -> _Layout:
        names = ["generated_text", "finish_reason", "prompt_tokens", "generated_tokens"]
        if reader.has_tools or queue.has_reasoning:
            names += ["message"]
        if n > 1:
            names += ["sample"]
        if has_ids or has_logprobs:
            names += ["prompt_ids", "token_ids"]
        if has_logprobs:
            names += ["logprobs", "top_logprobs"]
        suffixes = itertools.chain([""], (f"_{number}" for number in itertools.count(2)))
        suffix = next(end for end in suffixes if queue.names.isdisjoint(name + end for name in names))
        return cls(names, suffix, reader)

    def line(self, record: Record, result: Generation, sample: int) -> str:
        counts = {"prompt_tokens": len(result.prompt_ids), "generated_tokens": len(result.token_ids)}
        values = vars(result) | counts | {"generated_text": result.text, "sample": sample}
        if self.reader.has_tools:
            values["message"] = self.reader.parse(record, result.token_ids) or result.message
        return as_json(record | {name + self.suffix: values[name] for name in self.names})


def _run(queue: _Queue, job: Job, layout: _Layout, output: Output, state: State, *, shows_progress: bool) -> None:
    seed_of = functools.partial(_seed_of, state.seed)
    waiting = queue.read(state.prompts)
    with _progress(state.prompts * job.n, queue.count * job.n, state.seed, enabled=shows_progress) as advance:
        while stretch := _next_stretch(waiting, state.stretches, job):
            unwritten = ((prompt, record, sample) for prompt, record in stretch for sample in range(job.n))
            finished: dict[int, Generation] = {}
            results = job.run((prompt for prompt, _ in stretch), seed_of)
            with contextlib.closing(results):
                for prompt, record, sample in unwritten:
                    while (wanted := prompt.number * job.n + sample) not in finished:
                        index, result = next(results)
                        finished[index] = result
                        advance()
                    result = finished.pop(wanted)
                    output.write(layout.line(record, result, sample))
                    state.tokens += len(result.token_ids)
                    state.finish_reasons[result.finish_reason] = state.finish_reasons.get(result.finish_reason, 0) + 1
            state.stretches += 1
            state.prompts += len(stretch)
            output.save(state)


def _seed_of(seed: int, index: int) -> int:
    return int(np.ravel(row_seeds(seed, 1, index))[0])


def _next_stretch(waiting: Iterable[tuple[Prompt, Record]], number: int, job: Job) -> list[tuple[Prompt, Record]]:
    batches = _STRETCHES[min(number, len(_STRETCHES) - 1)]
    stretch, tokens = [], 0
    for prompt, record in waiting:
        stretch.append((prompt, record))
        tokens += job.n * (len(prompt.ids) + prompt.room)
        if tokens >= batches * job.engine.max_batch_tokens or job.n * len(stretch) >= batches * _MOST_ROWS_IN_A_BATCH:
            break
    return stretch


@contextlib.contextmanager
def _progress(done: int, total: int, seed: int, *, enabled: bool) -> Iterator[Callable[[], None]]:
    """Yields the function to call for each result. A terminal gets a bar, and a log a line now and then."""
    if enabled:
        start = f"Going on after {done:,} of {total:,} results" if done else f"Generating {total:,} results"
        print(f"{start}, with seed {seed}", file=sys.stderr, flush=True)
    is_log, last_line = enabled and not sys.stderr.isatty(), time.monotonic()
    with progress_bar(total - done, enabled=enabled) as advance_bar:

        def advance() -> None:
            nonlocal done, last_line
            done += 1
            note = f"{done:,} of {total:,} results"
            advance_bar(1, note)
            if is_log and (done == total or time.monotonic() > last_line + _SECONDS_BETWEEN_LINES):
                print(note, file=sys.stderr, flush=True)
                last_line = time.monotonic()

        yield advance


def _notes(records: Records, reader: PromptReader, layout: _Layout) -> list[str]:
    notes = [f"Used: {', '.join(reader.used)}"]
    if layout.suffix:
        notes.append(f"The new fields end in {layout.suffix}, as the records have one of their names")
    if records.left_out:
        notes.append(f"Not read: {len(records.left_out):,} files, such as {records.left_out[0]}")
    return notes
