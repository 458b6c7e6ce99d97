from typing import Annotated

import pytest
from click.testing import CliRunner

from tokenway.cli.declaring import Argument, Option, command_of

DEFAULTS = {
    "rows": None,
    "top_p": None,
    "keep": None,
    "chat": None,
    "fast": True,
    "as_json": False,
    "ids": None,
    "n": 1,
}


def run(*arguments):
    given = {}

    def job(
        store: Annotated[str, Argument(metavar="STORE", help="Its path.")],
        rows: Annotated[list[int] | None, Argument(metavar="[ROW...]", help="From 0.")] = None,
        top_p: float | None = None,
        keep: Annotated[list[str] | None, Option()] = None,
        chat: bool | None = None,
        fast: bool = True,
        as_json: Annotated[bool, Option("--json")] = False,
        ids: Annotated[bool | None, Option("--ids")] = None,
        n: Annotated[int, Option("--n", "-n", min=1)] = 1,
    ):
        given.update({name: value for name, value in locals().items() if name != "given"})

    return given, CliRunner().invoke(command_of(job), arguments, catch_exceptions=False).output


@pytest.mark.parametrize(
    ("arguments", "changed"),
    [
        ("", {}),
        ("3 0", {"rows": [3, 0]}),
        ("--top-p 0.5 -n 2", {"top_p": 0.5, "n": 2}),
        ("--keep a --keep b", {"keep": ["a", "b"]}),
        ("--chat --no-fast", {"chat": True, "fast": False}),
        ("--no-chat --json --ids", {"chat": False, "as_json": True, "ids": True}),
    ],
)
def test_what_is_not_given_keeps_the_functions_default(arguments, changed):
    assert run("path", *arguments.split())[0] == {"store": "path"} | DEFAULTS | changed


@pytest.mark.parametrize(
    ("arguments", "named"), [("", "STORE"), ("path x", "ROW"), ("path --top-p x", "--top-p"), ("path -n 0", "--n")]
)
def test_a_wrong_value_is_named_and_nothing_runs(arguments, named):
    given, output = run(*arguments.split())
    assert not given
    assert named in output.splitlines()[-1]
