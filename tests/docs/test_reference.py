"""Everything public is in the reference, and says what it is for. `make docs` checks the pages' links."""

import inspect
import re

import pytest

import tokenway as tw
from tests.conftest import ROOT
from tokenway.cli.main import app


def public_names():
    """Each public function and class, and each method and property that we wrote for those classes."""
    for module in (tw, tw.processors):
        for name in module.__all__:
            value = getattr(module, name)
            yield name, value.__doc__
            for key, member in inspect.getmembers(value) if inspect.isclass(value) else ():
                owner = next((base for base in value.__mro__ if key in vars(base)), object)
                is_code = inspect.isroutine(member) or isinstance(member, property)
                if is_code and not key.startswith("_") and owner.__module__.startswith("tokenway"):
                    yield f"{name}.{key}", inspect.getdoc(member)


def opens_with_a_summary(docstring):
    """Whether it opens with a sentence: not with a section such as `Args:`, a dtype or a shape."""
    first = inspect.cleandoc(docstring or "").partition("\n\n")[0]
    return bool(re.match(r"(?!\w+:\n)[A-Z].*\.", first, re.DOTALL))


def test_every_public_name_first_says_what_it_is_for():
    docstrings = dict(public_names())
    assert {"prepare", "Store.open", "Store.pad_id", "Tokenizer.template", "TopK"} <= docstrings.keys()
    assert [name for name, docstring in docstrings.items() if not opens_with_a_summary(docstring)] == []


@pytest.mark.parametrize("docstring", [None, "", "Args:\n    rows: The rows.", "int64 `[B]` ids.", "Store(path)"])
def test_a_docstring_with_no_summary_is_found(docstring):
    assert not opens_with_a_summary(docstring)


@pytest.mark.parametrize("name", tw.__all__)
def test_a_docstring_describes_only_real_parameters(name):
    value = getattr(tw, name)
    if section := re.search(r"^Args:\n((?: .*\n?)+)", inspect.getdoc(value), re.MULTILINE):
        entries = re.findall(r"^    ([\w, ]+?):", re.sub(r"(?m)^ {5}.*\n?", "", section[1]), re.MULTILINE)
        parameters = inspect.signature(value).parameters.values()
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            assert set(", ".join(entries).split(", ")) <= {parameter.name for parameter in parameters}


def test_the_reference_lists_every_public_name_and_command():
    names = re.findall(r"^\| `tw\.(\w+)` \|", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert sorted(names) == sorted([*tw.__all__, "processors"])
    commands = re.findall(r"^\| `tokenway (\w+)` \|", (ROOT / "docs/commands.md").read_text(), re.MULTILINE)
    assert sorted(commands) == sorted(app.commands)
