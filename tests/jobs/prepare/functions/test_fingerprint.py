import os
import subprocess
import sys

import pytest
import torch

from tokenway.jobs.prepare.functions.given import GivenFunction

SOURCE = """
import dataclasses, enum, functools, logging, re, threading
import numpy as np
import neighbour

WORDS, PATTERN, WEIGHTS = {"spam", "eggs", "ham"}, re.compile("a+", re.I), np.array([1.0, 2.0])
LOG, LOCK, UNUSED = logging.getLogger("f"), threading.Lock(), 0

class Tone(enum.Enum):
    LOUD = "loud"

@dataclasses.dataclass
class Limit:
    most: int
    def allows(self, text):
        return len(text) < self.most * self.factor
    @property
    def factor(self):
        return 11

@functools.cache
def depth(text, step=12):
    return 1 + depth(text[step:]) if text else 0

def above(least):
    return lambda text: len(text) > least

CHECKS = {"long": above(13), "short": Limit(14).allows, "round": functools.partial(round, ndigits=15)}

def keep(record):
    import late
    text = record["text"]  # The page.
    with LOCK:
        LOG.debug(Tone.LOUD)
    words = [word for word in text.split() if word not in WORDS and word in {"x", "y", "z"}]
    return PATTERN.search(text), WEIGHTS, words, depth(text), CHECKS, neighbour.used(), late.LEVEL
"""
FILES = {"f.py": SOURCE, "neighbour.py": "used = lambda: 16\nother = lambda: 17\n", "late.py": "LEVEL = 18\n"}


@pytest.fixture
def fingerprint(tmp_path, monkeypatch):
    def of(old="", new=""):
        folder = tmp_path / str(len([*tmp_path.iterdir()]))
        folder.mkdir()
        monkeypatch.syspath_prepend(folder)
        assert any(old in text for text in FILES.values())
        for name, text in FILES.items():
            (folder / name).write_text(text.replace(old, new))
        try:
            return GivenFunction("where", f"{folder}/f.py:keep").fingerprint
        finally:
            del sys.modules["neighbour"], sys.modules["late"]

    return of


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *((str(number), "99") for number in (11, 12, 13, 14, 15, 16, 18)),
        ('"text"', '"body"'),
        ("not in", "in"),
        ("split", "splitlines"),
        ("spam", "jam"),
        ('"z"', '"w"'),
        ("a+", "a*"),
        ("re.I", "re.M"),
        ("2.0", "2.5"),
        ('"loud"', '"soft"'),
        ("< self", "<= self"),
        ("(round", "(pow"),
        ("numpy as np", "numpy.ma as np"),
    ],
)
def test_a_change_is_noticed(old, new, fingerprint):
    assert fingerprint(old, new) != fingerprint()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("# The page.", "\n\n"),
        ("    import late", '    """Says what it does."""\n    import late'),
        ("record", "row"),
        ("words", "found"),
        ("Lock(), 0", "Lock(), 1"),
        ("17", "99"),
    ],
)
def test_what_changes_no_result_is_not(old, new, fingerprint):
    assert fingerprint(old, new) == fingerprint()


def test_another_process_agrees(fingerprint, tmp_path):
    expected = fingerprint()
    script = f"from {GivenFunction.__module__} import *; print(GivenFunction('where', '0/f.py:keep').fingerprint)"
    env = os.environ | {"PYTHONHASHSEED": "1"}
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=env, text=True).strip() == expected


def test_a_model_counts_by_its_weights():
    def scorer(weight):
        model = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
        model.weight.fill_(weight)
        return lambda record: model(torch.tensor([record["x"]])) > 0

    one, same, other = (GivenFunction("where", function).fingerprint for function in [*map(scorer, (1, 1, 2))])
    assert one == same != other
