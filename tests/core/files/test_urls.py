import math
import multiprocessing
import pickle
import random
import subprocess
import sys
import traceback
from pathlib import Path
from unittest import mock

import pytest

from tokenway import DataError
from tokenway.core.files.locations import locate, stat_of
from tokenway.core.files.urls import ConflictError

DATA = random.Random(0).randbytes(1 << 20)


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("s3://bucket/a/", "s3://bucket/a"),
        (Path("s3://bucket/a"), "s3://bucket/a"),
        ("s3://id:se/cr+et@bucket/a", "s3://bucket/a"),
        ("s3://id:12/secret@bucket/a", "s3://bucket/a"),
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
        (f"{s3.url}/a?token={secret}", None),
        (f"nosuch://me:{secret}@host/a", None),
        (f"{s3.url}/a", secret),
    ]:
        with pytest.raises(DataError) as caught:
            locate("it", url, options).read_bytes()
        assert secret not in "".join(traceback.format_exception(caught.value))
    assert not any(secret in seen.key for seen in s3.requests)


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


def test_only_the_expected_version_is_replaced(s3):
    file = locate("it", s3.url) / "a"
    file.replace_version(None, b"first")
    first = file.stat().version
    s3.inject("lost", method="PUT")
    file.replace_version(first, b"second")
    for version in (None, first):
        with pytest.raises(ConflictError):
            file.replace_version(version, b"third")
    assert s3.get("a") == b"second"


@pytest.mark.parametrize(
    ("scheme", "info", "condition"),
    [
        ("gs", {"generation": "17", "etag": "other"}, {"if_generation_match": 17}),
        ("az", {"etag": '"0x8"'}, {"etag": '"0x8"', "match_condition": "unchanged"}),
    ],
)
def test_other_buckets_get_their_own_conditions(scheme, info, condition, monkeypatch):
    """The keywords and the answers are those of gcsfs's and adlfs's source."""
    fs = mock.Mock(async_impl=False)
    for name in ("gcsfs", "adlfs", "azure.core"):
        monkeypatch.setitem(sys.modules, name, mock.Mock(**{"MatchConditions.IfNotModified": "unchanged"}))
    monkeypatch.setattr("fsspec.url_to_fs", lambda url, **_: (fs, url.partition("://")[2]))
    file = locate("it", f"{scheme}://box/a")
    fs.info.return_value = {"type": "file", "size": 1, **info}
    file.replace_version(file.stat().version, b"new")
    fs.pipe_file.assert_called_once_with("box/a", b"new", **condition)
    fs.info.return_value, fs.find.return_value = {"type": "directory", "size": None}, ["box/a"]
    assert file.stat().st_size == 0 and file.files(deep=True) == {}
