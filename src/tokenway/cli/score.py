"""tokenway score"""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Annotated, cast

import tokenway
from tokenway.cli.declaring import Argument, Option
from tokenway.cli.options import StorageOptions, parse_storage
from tokenway.jobs.terminal import visible

if TYPE_CHECKING:
    from tokenway.jobs.export.score import LogitsDtype


def score(
    export: Annotated[str, Argument(metavar="EXPORT_DIR", help="What export wrote.")],
    outputs: Annotated[str, Argument(metavar="OUTPUT_DIR", help="What the runtime wrote.")],
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    predictions: Annotated[str | None, Option(metavar="FILE", help="Write each row's, as JSON Lines.")] = None,
    dtype: Annotated[str, Option(help="Of raw outputs: float32, float16 or float64.")] = "float32",
    output: Annotated[int, Option(help="Which of the model's outputs holds the logits.")] = 0,
    num_classes: Annotated[int | None, Option(help="The model's, where the labels don't show them all.")] = None,
    positive: Annotated[str | None, Option(metavar="CLASS", help="Whose F1 to give, of two classes.")] = None,
    max_answer_length: Annotated[int, Option(help="The most tokens in a predicted answer.")] = 30,
    storage_options: StorageOptions = None,
) -> None:
    """Score a runtime's outputs against an export's labels."""
    report = tokenway.score(
        export,
        outputs,
        predictions=predictions,
        dtype=cast("LogitsDtype", dtype),
        output=output,
        num_classes=num_classes,
        positive=positive,
        max_answer_length=max_answer_length,
        storage_options=parse_storage(storage_options),
    )
    if as_json:
        print(json.dumps(report, indent=2))
        return
    for name, value in report.items():
        if not isinstance(value, dict):
            print(visible(f"{name:<22}{_in_words(name, value)}"))


def _in_words(name: str, value: object) -> str:
    if name == "positive_class":  # A class may be named as a number.
        return f"the one named {value}"
    if isinstance(value, float):
        return f"{value:.4f}"
    return "undefined" if value is None else str(value)
