"""Runs the examples of a page of the manual."""

import re
import shlex

from tests.conftest import ROOT

GUIDES = ["docs/tutorial.md", *sorted(f"docs/how-to/{path.name}" for path in ROOT.glob("docs/how-to/*.md"))]


def run_page(page, command=None, swaps=None):
    """Runs the `python` blocks in order, and gives their variables. A block marked `py` is a fragment, and is not run.

    With the fixture `command`, the `tokenway` lines of `sh` blocks run too, and "printed" has what they printed.
    `swaps` replaces text in the page first.
    """
    text, names, printed = (ROOT / page).read_text(), {}, []
    for old, new in (swaps or {}).items():
        assert old in text, old
        text = text.replace(old, str(new))
    for language, block in re.findall(r"^```(python|sh)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if language == "python":
            exec(compile(block, page, "exec"), names)
        elif command:
            lines = re.findall(r"^tokenway (.*)", block.replace("\\\n", ""), re.MULTILINE)
            printed += [command(*shlex.split(line, comments=True)) for line in lines]
    return names | {"printed": "".join(printed)}
