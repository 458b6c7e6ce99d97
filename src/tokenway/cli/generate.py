"""tokenway generate"""

from __future__ import annotations

import dataclasses
import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import tokenway
from tokenway.cli.declaring import Argument, Option
from tokenway.cli.options import (
    ChatTemplate,
    Device,
    MaxBatchTokens,
    Revision,
    StorageOptions,
    Subfolder,
    TemplateOptions,
    listed,
    parse_object,
    parse_pairs,
    parse_storage,
    with_line_ends,
)
from tokenway.core.errors import DataError, check_choice
from tokenway.jobs.terminal import visible

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Names = list[str] | None

_CONTROLS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
    "min_new_tokens",
)
_SHARED = (
    "max_new_tokens",
    "seed",
    "n",
    "chat",
    "rendered",
    "logprobs",
    "logprobs_mode",
    "regex",
    "skip_special_tokens",
    "max_batch_tokens",
    "num_beams",
    "length_penalty",
    "draft",
    "draft_tokens",
)
_FOR_FILES = (
    "out",
    "fields",
    "ignore",
    "system",
    "last_answer",
    "ids",
    "on_error",
    "overwrite",
    "split",
    "format",
    "encoding",
    "split_by",
    "separator",
    "header",
    "quoting",
    "storage_options",
    "progress",
)
_STOPPING = {"true": True, "false": False, "never": "never"}


def generate(
    model: Annotated[str, Argument(metavar="MODEL", help="A Hugging Face model name or a folder.")],
    prompts: Annotated[Names, Argument(metavar="[PROMPT]...", help="Text to continue, in place of --input.")] = None,
    inputs: Annotated[
        Names, Option("--input", metavar="FILE", help="A file, folder, glob, URL or store, or - for stdin.")
    ] = None,
    out: Annotated[
        str | None, Option(metavar="FILE", help="The JSON Lines to write for --input; a path or a URL.")
    ] = None,
    max_new_tokens: Annotated[int | None, Option(help="By default the generation config's, or else 256.")] = None,
    temperature: Annotated[float | None, Option(help="0 is greedy.")] = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    frequency_penalty: float | None = None,
    presence_penalty: float | None = None,
    min_new_tokens: int | None = None,
    params: Annotated[
        str | None, Option(metavar="JSON", help="""Any other controls, such as '{"dry_multiplier": 0.8}'.""")
    ] = None,
    seed: int | None = None,
    n: Annotated[int | None, Option("--n", "-n", help="Samples for each prompt.")] = None,
    stop: Annotated[Names, Option(help=r"A string that ends the text; \n is a line end.")] = None,
    chat: Annotated[bool | None, Option(help="Use the chat template; by default, if there is one.")] = None,
    rendered: Annotated[bool, Option("--rendered", help="The prompts come from a template, with its tokens.")] = False,
    chat_template: ChatTemplate = None,
    template_options: TemplateOptions = None,
    logprobs: Annotated[int | None, Option(metavar="N", help="Give log-probabilities, with the N best.")] = None,
    logprobs_mode: Annotated[str, Option(help="raw for the model's own distribution, or processed.")] = "raw",
    json_schema: Annotated[str | None, Option(metavar="JSON|FILE", help="A schema that the text must fit.")] = None,
    regex: Annotated[str | None, Option(metavar="PATTERN", help="A pattern that the text must match.")] = None,
    choices: Annotated[Names, Option(metavar="TEXT,...|JSON", help="The texts to choose from.")] = None,
    skip_special_tokens: Annotated[bool, Option("--skip-special-tokens", help="Leave them out of the text.")] = False,
    max_batch_tokens: MaxBatchTokens = None,
    num_beams: Annotated[int | None, Option(help="Search with this many beams.")] = None,
    length_penalty: Annotated[float | None, Option(help="For beams; a higher one favours longer answers.")] = None,
    early_stopping: Annotated[str | None, Option(metavar="WHEN", help="For beams: true, false or never.")] = None,
    draft: Annotated[
        str | None, Option(metavar="MODEL|prompt", help="Speculate with a small model, or by look-up in the prompt.")
    ] = None,
    draft_tokens: Annotated[int | None, Option(help="The longest guess.")] = None,
    revision: Revision = None,
    subfolder: Subfolder = None,
    device: Device = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON line for each result, at the end.")] = False,
    fields: Annotated[
        Names, Option("--field", "--fields", metavar="ROLE=NAME", help="As in prompt=body or json_schema=form.")
    ] = None,
    ignore: Annotated[Names, Option(metavar="NAME,...", help="Fields to keep out of the prompt.")] = None,
    system: Annotated[str | None, Option(metavar="TEXT", help="The system prompt of records that have none.")] = None,
    last_answer: Annotated[
        str | None, Option(metavar="HOW", help="continue or replace an answer that ends a record's conversation.")
    ] = None,
    ids: Annotated[bool | None, Option("--ids", help="Also write the prompt's ids and the new ones.")] = None,
    on_error: Annotated[str | None, Option(help="error, or skip to list bad records in a file and go on.")] = None,
    overwrite: Annotated[bool | None, Option("--overwrite", help="Replace the output, or another job's start.")] = None,
    split: Annotated[str | None, Option(metavar="NAME", help="Of inputs with several: train, test... or all.")] = None,
    format: Annotated[str | None, Option(help="Of the input, such as jsonl, parquet, csv or text.")] = None,
    encoding: Annotated[str | None, Option(help="Of the input, if it is not UTF-8.")] = None,
    split_by: Annotated[str | None, Option(help="A text file's prompts: line, paragraph or file.")] = None,
    separator: Annotated[str | None, Option(help=r"The string between prompts; \n is a line end.")] = None,
    header: Annotated[Names, Option(metavar="NAME,...", help="The columns of a file with no header.")] = None,
    quoting: Annotated[bool | None, Option(help="Whether quotes wrap a table's cells, or are text.")] = None,
    storage_options: StorageOptions = None,
    progress: Annotated[bool | None, Option(help="Report on stderr how far --input has come.")] = None,
) -> None:
    """Stream a model's answers, or write them for a whole file. After a stop, the same command carries on.

    Controls that are not given come from the model's own generation config.
    """
    given = {name: value for name, value in locals().items() if value is not None}
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    from tokenway.integrations.transformers.models import load_model
    from tokenway.jobs.generate.grammars import GRAMMAR_OPTIONS, grammar_of

    def among(names: tuple[str, ...]) -> dict[str, Any]:
        return {name: given[name] for name in names if name in given}

    _check_input(prompts, inputs, among(_FOR_FILES))
    if early_stopping is not None:
        check_choice("--early-stopping", early_stopping.lower(), _STOPPING)
    options: dict[str, Any] = among(_SHARED) | {
        "params": (parse_object("--params", params) or {}) | among(_CONTROLS),
        "stop": list(map(with_line_ends, stop or ())),
        "template_options": parse_object("--template-options", template_options),
        "json_schema": _schema(json_schema),
        "choices": _choices(choices),
        "early_stopping": early_stopping and _STOPPING[early_stopping.lower()],
    }
    # A mistake shouldn't wait for the model to load.
    tokenway.SamplingParams(**options["params"])
    grammar_of({name: options.get(name) for name in GRAMMAR_OPTIONS})
    tokenizer = tokenway.Tokenizer.load(model, chat_template, revision=revision, subfolder=subfolder)

    def load() -> PreTrainedModel:
        return load_model(model, device, revision=tokenizer.commit, subfolder=subfolder)

    if prompts:
        options.setdefault("chat", bool(tokenizer.definition.templates) and not rendered)
        _print_results(load(), tokenizer, prompts, options, as_json=as_json or logprobs is not None)
        return
    options |= among(_FOR_FILES) | {
        "fields": parse_pairs("--field", fields, "ROLE=NAME once for each role, as in --field prompt=body"),
        "ignore": listed(ignore),
        "header": listed(header),
        "storage_options": parse_storage(storage_options),
        "separator": separator and with_line_ends(separator),
    }
    source = load() if revision or subfolder else model  # By name, it is loaded only once the input is found.
    summary = tokenway.generate_file(source, tokenizer, inputs or (), device=device, **options)
    print(visible(str(summary)))


def _check_input(prompts: Names, inputs: Names, for_files: dict[str, object]) -> None:
    from tokenway.jobs.generate.generate import check_not_a_file

    for prompt in prompts or ():
        check_not_a_file(prompt, "To generate for the prompts in it, give --input FILE --out FILE.")
    if bool(prompts) == bool(inputs):
        cause = "both prompts and --input are given" if prompts else "there is no prompt"
        raise DataError(cause, "Give prompts, or --input FILE --out FILE.")
    if prompts and for_files:
        flag = f"--{next(iter(for_files)).replace('_', '-')}"
        raise DataError(f"{flag} is for --input", "Leave it out, or put the prompts in a file.")
    if inputs and "out" not in for_files:
        raise DataError("--input is given without --out", "Name the file to write, as in --out answers.jsonl.")


def _schema(given: str | None) -> object:
    if given is None or given.lstrip().startswith("{"):
        return given
    try:
        return json.loads(Path(given).read_bytes())
    except OSError as error:
        raise DataError(str(error.strerror), "Give --json-schema a file, or the JSON itself.", given) from None
    except ValueError as error:
        raise DataError(f"this is not JSON: {error}", "Give a file that holds a JSON schema.", given) from None


def _choices(given: Names) -> object:
    """A JSON list can hold commas, and spaces at the ends."""
    if given and len(given) == 1 and given[0].startswith('["'):
        try:
            return json.loads(given[0])
        except ValueError as error:
            raise DataError(f"--choices is not JSON: {error}", """Write '["a", "b"]', or a,b.""") from None
    return listed(given) if given else None


def _print_results(
    model: PreTrainedModel, tokenizer: tokenway.Tokenizer, prompts: list[str], options: dict[str, Any], *, as_json: bool
) -> None:
    n = options.get("n") or model.generation_config.num_return_sequences or 1

    def head(index: int) -> str:
        return f"[{index // n + 1}{f'.{index % n + 1}' * (n > 1)}] " * (len(prompts) * n > 1)

    def stream(index: int, text: str) -> None:
        """The rows are generated together, so only the first can be shown as it comes."""
        if index == 0:
            print(visible(text), end="", flush=True)

    print("" if as_json else head(0), end="")
    results = tokenway.generate(model, tokenizer, prompts, on_text=None if as_json else stream, **options)
    for index, result in enumerate(results):
        if as_json:
            print(json.dumps({name: value for name, value in dataclasses.asdict(result).items() if value is not None}))
        else:
            print(f"\n{head(index)}{visible(result.text)}" if index else "")
    is_structured = any(options.get(name) for name in ("json_schema", "regex", "choices"))
    if is_structured and (cut := sum(result.finish_reason != "stop" for result in results)):
        print(f"warning: {cut} of {len(results)} results were cut short. Raise --max-new-tokens.", file=sys.stderr)
