"""Stops, reruns and bad rows."""

import datetime
import errno
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest

import tokenway as tw
from tests.conftest import GPT2, SMOLLM
from tests.jobs.prepare.test_prepare import RECORDS, files_of, texts_of
from tests.text.chats import chat
from tokenway.jobs.prepare import job as prepare_job
from tokenway.jobs.prepare.shard import ShardJob
from tokenway.store.columns.writing import ColumnWriter
from tokenway.store.native.staging import Staging, staging


def write_chats(path, count):
    path.write_text("".join(json.dumps({"messages": chat(f"Q{n}", f"A {n**5} " * 9)}) + "\n" for n in range(count)))
    return path


@pytest.fixture(scope="module")
def job(tmp_path_factory, smollm):
    """A file of some shards, and the files of its store."""
    folder = tmp_path_factory.mktemp("job")
    path = write_chats(folder / "chats.jsonl", 12_000)
    return path, files_of(tw.prepare(path, folder / "store", smollm, workers=1).path)


def start(path, out, *options, **popen):
    """The command, once it has finished a shard."""
    arguments = ["prepare", path, "--out", out, "--tokenizer", SMOLLM, "--no-fast", *options]
    process = psutil.Popen(
        [sys.executable, "-m", "tokenway", *map(str, arguments)],
        stderr=subprocess.PIPE,
        start_new_session=True,
        **popen,
    )
    while not any(out.glob(".*/*.done")):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)
    return process


@pytest.fixture
def written(monkeypatch):
    """The segments that are tokenized in this process."""
    segments, write = [], ShardJob._write_segment
    monkeypatch.setattr(ShardJob, "_write_segment", lambda self, *a: segments.append(a[0]) or write(self, *a))
    return segments


@pytest.mark.parametrize("stop", ["kill", "interrupt", "worker"])
def test_a_stopped_job_leaves_no_process_and_no_store_and_carries_on(job, tmp_path, smollm, written, stop):
    path, expected = job
    process = start(path, tmp_path, "--workers", 2)
    workers = process.children()
    {"kill": process.kill, "interrupt": lambda: os.killpg(process.pid, signal.SIGINT), "worker": workers[0].kill}[
        stop
    ]()
    error = process.communicate(timeout=20)[1].decode()
    assert process.returncode and "Traceback" not in error and (stop != "worker" or "a worker process died" in error)
    assert all(worker.status() == "zombie" for worker in psutil.wait_procs(workers, 1)[1])
    with pytest.raises(tw.DataError, match="not a finished store"):
        tw.Store.open(tmp_path)
    done = len(list(tmp_path.glob(".*/*.done")))
    store = tw.prepare(path, tmp_path, smollm, workers=1)
    assert files_of(tmp_path) == expected and len(written) <= len(store.manifest.shards) - done + 1


def fail_at(monkeypatch, owner, name, call, error):
    calls, function = iter(range(call)), getattr(owner, name)

    def failing(*arguments):
        if next(calls, None) is None:
            raise error
        return function(*arguments)

    monkeypatch.setattr(owner, name, failing)


def test_a_full_disk(job, tmp_path, smollm):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(tw.DataError, match=r"No space left.*carry on"):
        fail_at(patch, ColumnWriter, "append", 10, OSError(errno.ENOSPC, "No space left on device"))
        tw.prepare(job[0], tmp_path, smollm, workers=1)
    assert files_of(tw.prepare(job[0], tmp_path, smollm).path) == job[1]


def test_a_stop_at_any_rename_leaves_the_old_store_or_the_new(tmp_path, gpt2):
    expected = files_of(tw.prepare(RECORDS, tmp_path / "whole", gpt2).path)
    for call in range(100):
        out = tw.prepare(RECORDS[:1], tmp_path / str(call), gpt2).path
        try:
            with pytest.MonkeyPatch.context() as patch:
                fail_at(patch, os, "replace", call, KeyboardInterrupt())
                tw.prepare(RECORDS, out, gpt2, overwrite=True)
            break
        except KeyboardInterrupt:
            tw.verify(out)
            assert len(tw.Store.open(out)) == 1
            assert files_of(tw.prepare(RECORDS, out, gpt2, overwrite=True).path) == expected
    assert 10 < call < 99


@pytest.mark.parametrize("is_finished", [True, False])
def test_another_job_is_refused_with_what_changed(job, tmp_path, smollm, is_finished):
    path, out = shutil.copy(job[0], tmp_path / "a.jsonl"), tmp_path / "store"
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        fail_at(patch, Staging, "keep", 999 if is_finished else 3, KeyboardInterrupt())
        tw.prepare(path, out, smollm, workers=1)
        raise KeyboardInterrupt
    before = files_of(out)

    def refused(message, inputs=path, tokenizer=smollm, **options):
        with pytest.raises(tw.DataError, match=f"{message}.*--overwrite"):
            tw.prepare(inputs, out, tokenizer, **options)

    refused("train_on was 'assistant' and is now 'last'", train_on="last")
    refused("the chat template has changed", chat_template="alpaca")
    refused("the tokenizer has changed", tokenizer=GPT2, chat_template="plain")
    refused("chats.jsonl is new.*--append", [path, job[0]])
    path.write_bytes(path.read_bytes().replace(b"Q17", b"Z17", 1))
    refused("a.jsonl ha(s|ve) changed")
    assert {name: files_of(out)[name] for name in before} == before


def test_a_finished_store_is_left_alone(job, tmp_path, smollm, gpt2, written):
    for inputs, out, tok in ((job[0], tmp_path / "a", smollm), (RECORDS, tmp_path / "b", gpt2)):
        tw.prepare(inputs, out, tok)
        written.clear()
        os.utime(job[0])
        before = {path: path.stat().st_mtime_ns for path in out.iterdir()}
        tw.prepare(inputs, out, tok, workers=1)
        assert not written and {path: path.stat().st_mtime_ns for path in out.iterdir()} == before
    with pytest.raises(tw.DataError, match="records have changed"):
        tw.prepare(RECORDS[::-1], tmp_path / "b", gpt2)


def test_after_a_bad_row_the_corrected_input_needs_no_flag(job, tmp_path, smollm):
    path = tmp_path / "a.jsonl"
    path.write_bytes(job[0].read_bytes() + b"oops\n")
    with pytest.raises(tw.DataError, match=r"a\.jsonl:12001"):
        tw.prepare(path, tmp_path / "store", smollm)
    shutil.copy(job[0], path)
    assert len(tw.prepare(path, tmp_path / "store", smollm)) == 12_000


def test_two_jobs_cannot_share_a_folder(tmp_path, gpt2):
    with staging(tmp_path, overwrite=True), pytest.raises(tw.DataError, match="another job is writing"):
        tw.prepare(RECORDS, tmp_path, gpt2)


def test_appending_adds_each_input_once(tmp_path, gpt2):
    for name in "abc":
        (tmp_path / f"{name}.jsonl").write_text(f'{{"text": "{name}"}}\nbad {name}\n')
    out, options = tmp_path / "store", {"on_error": "skip", "append": True}
    first = tw.prepare(tmp_path / "a.jsonl", out, gpt2, **options)
    for inputs in ("b.jsonl", "store/../b.jsonl", "*.jsonl", "*.jsonl"):
        store = tw.prepare(f"{tmp_path}/{inputs}", out, gpt2, **options)
    assert (texts_of(first, gpt2), texts_of(store, gpt2)) == (["a"], ["a", "b", "c"])
    assert [store.source(row).name[-7:] for row in range(3)] == ["a.jsonl", "b.jsonl", "c.jsonl"]
    assert [json.loads(line)["record"] for path in out.glob("rejects*") for line in path.open()] == [
        "bad a",
        "bad b",
        "bad c",
    ]
    tw.verify(store)


def test_appending_never_doubles_records_or_a_file_that_grew(tmp_path, gpt2, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("a\n")
    tw.prepare("a.txt", "store", gpt2)
    for _ in range(2):
        assert texts_of(tw.prepare([{"text": "b"}], "store", gpt2, append=True), gpt2) == ["a", "b"]
    (tmp_path / "a.txt").write_text("a\nc\n")
    with pytest.raises(tw.DataError, match="has changed"):
        tw.prepare(tmp_path / "a.txt", "store", gpt2, append=True)


def test_a_job_keeps_its_date(job, tmp_path, smollm):
    options = {"chat_template": "{{ strftime_now('%Y') }}" + smollm.definition.templates["default"], "workers": 1}
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            prepare_job, "datetime", SimpleNamespace(date=SimpleNamespace(today=lambda: datetime.date(1999, 1, 1)))
        )
        fail_at(patch, Staging, "keep", 2, KeyboardInterrupt())
        tw.prepare(job[0], tmp_path, smollm, **options)
    store = tw.prepare(job[0], tmp_path, smollm, **options)
    assert [smollm.decode(store[row]["input_ids"][:4]) for row in (0, -1)] == ["1999", "1999"]


def test_every_record_is_written_or_rejected(tmp_path, smollm):
    rng, good = random.Random(0), json.dumps({"messages": chat("Q", "A" * 300)}).encode()
    bad = [
        b"{",
        b"5",
        b'{"text": "a"}',
        b"caf\xe9",
        b'{"messages": []}',
        good.replace(b"Q", b"\\ud800"),
        good.replace(b"Q", b"Q " * 300),
    ]
    lines = [rng.choice(bad) if number < 3 or rng.random() < 0.2 else good for number in range(3000)]
    lines[:3] = bad[0], bad[1], good
    (tmp_path / "a.jsonl").write_bytes(b"\n".join(lines))
    store = tw.prepare(tmp_path / "a.jsonl", tmp_path / "store", smollm, on_error="skip", max_length=200)
    rejects = [json.loads(line) for line in (store.path / store.manifest.report("rejects")).open()]
    assert [store.source(row).line for row in range(len(store))] == [
        n for n, line in enumerate(lines, 1) if line == good
    ]
    assert [reject["line"] for reject in rejects] == [n for n, line in enumerate(lines, 1) if line != good]
    assert len({reject["reason"][:20] for reject in rejects}) == len(bad)
    assert store.manifest.counts["records"] == 3000 == len(store) + store.manifest.counts["rejected"]


def test_skipping_never_hides_a_fault_of_the_whole_job(tmp_path, gpt2, smollm):
    for tok, messages, cause in (
        (gpt2, chat("Q", "A"), "no chat template"),
        (smollm, chat("Q"), "no record gave a row"),
    ):
        with pytest.raises(tw.DataError, match=cause):
            tw.prepare([{"messages": messages}], tmp_path, tok, on_error="skip")
