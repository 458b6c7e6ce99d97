import math
import multiprocessing
import pickle
import random
import subprocess
import sys
import traceback
from pathlib import Path

import pytest

from tokenway import DataError
from tokenway.core.files.locations import locate, read_range, stat_of

DATA = random.Random(0).randbytes(1 << 20)


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("s3://bucket/a/", "s3://bucket/a"),
        (Path("s3://bucket/a"), "s3://bucket/a"),
        ("s3://id:se/cr+et@bucket/a", "s3://bucket/a"),
        ("https://token@host:80/a@b?sig=x/y&se=1", "https://host:80/a@b"),
        ("https://me:p@ss@host/a", "https://host/a"),
        ("https://host:80/a@b", "https://host:80/a@b"),
        ("gs://bucket/part-?/label=pos", "gs://bucket/part-?/label=pos"),
        ("abfs://box@account.dfs.core.windows.net/a", "abfs://box@account.dfs.core.windows.net/a"),
        ("hf://datasets/org/name@v1/a", "hf://datasets/org/name@v1/a"),
        ("file:///data/a%20b", "/data/a b"),
    ],
)
def test_a_url_prints_without_credentials(given, shown):
    assert str(locate("it", given)) == shown


def test_a_local_path_needs_no_fsspec():
    code = "import sys, tokenway.core.files.locations as m; m.locate('a', 'file:///').stat(); print(*sys.modules)"
    assert "fsspec" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()


def test_a_url_is_read_like_a_path(s3, tmp_path):
    for folder in (tmp_path, locate("it", s3.url) / "deep"):
        file = folder / "a.bin"
        assert not file.exists()
        with pytest.raises(FileNotFoundError, match=r"a\.bin"):
            file.read_bytes()
        file.write_bytes(DATA)
        assert file.is_file() and file.parent.is_dir() and stat_of(file).st_size == len(DATA)
        assert pickle.loads(pickle.dumps(file)).read_bytes() == DATA
        assert read_range(file, 5, 9) == DATA[5:9]
        with file.open("rb") as stream:
            assert b"".join(stream) == DATA
            assert stream.seek(-3, 2) == len(DATA) - 3 and stream.read(9) == DATA[-3:]


def test_a_listing_and_a_version_are_never_stale(s3):
    folder = locate("it", s3.url) / "a"
    assert folder.files() == {}
    for key in ("a/x", "a/b/y", "a/b/", "ab"):
        s3.put(key, b"" if key.endswith("/") else b"1")
    assert list(folder.files(deep=True)) == ["b/y", "x"]
    assert folder.files() == {"x": (before := (folder / "x").stat())}
    s3.put("a/x", b"2")
    assert (folder / "x").stat().version != before.version


@pytest.mark.parametrize("fault", [500, 503, 429, "cut", "stall"])
def test_a_transient_fault_is_retried(s3, fault, monkeypatch):
    file = locate("it", s3.put("a", DATA))
    file.stat()
    monkeypatch.setattr("tokenway.core.files.urls.PATIENCE", 0.3)
    s3.inject(fault)
    assert file.read_range(10, 1000) == DATA[10:1000]


@pytest.mark.parametrize(("status", "cause", "requests"), [(403, "denied", 1), (500, "failed 5 times", 5)])
def test_a_lasting_fault_is_named(s3, status, cause, requests):
    s3.inject(status, times=math.inf)
    with pytest.raises(DataError, match=f"{s3.url}/a: .*{cause}"):
        locate("it", s3.put("a", DATA)).read_range(0, 9)
    assert len(s3.requests) == requests


def test_no_error_shows_a_credential(s3):
    secret = "".join(["hunter", "2"])
    s3.inject(403, method=".*", times=math.inf)
    host = s3.endpoint.removeprefix("http://")
    for url, options in [
        (f"s3://me:{secret}@{s3.bucket}/a", None),
        (f"http://me:{secret}@{host}/{s3.bucket}/a?Signature={secret}", None),
        (f"{s3.url}/a", {"profile": None, "config_kwargs": {"retries": {"mode": secret}}}),
        (f"nosuch://me:{secret}@host/a", None),
        (f"{s3.url}/a", secret),
    ]:
        with pytest.raises(DataError) as caught:
            locate("it", url, options).read_bytes()
        assert secret not in "".join(traceback.format_exception(caught.value))


def test_a_missing_library_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(DataError, match=r"tokenway\[gcs\]"):
        locate("it", "gs://bucket/a").stat()


def test_a_forked_process_makes_its_own_connection(s3):
    file = locate("it", s3.put("a", b"text"))
    assert file.read_bytes() == b"text"
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(file.read_bytes).get(60) == b"text"
    assert file.read_bytes() == b"text"
