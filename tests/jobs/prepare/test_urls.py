"""`prepare` from and to a bucket gives the bytes that it gives on a disk."""

import gzip
import io
import json
import math
import os
import tarfile
import traceback
import zipfile

import datasets
import openpyxl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

import tokenway as tw
from tests.jobs.prepare.test_prepare import files_of
from tests.jobs.prepare.test_reruns import stop_at
from tests.s3_server import KEY, SECRET
from tests.text import hub_server


def texts(count, first=0):
    """Lines that all differ, in the few words that the tokenizer has."""
    spelt = (f"{number:014b}".replace("0", "one ").replace("1", "two ") for number in range(first, first + count))
    return "".join(f'{{"text": "{text}"}}\n' for text in spelt).encode()


def assert_same_store(s3, prefix, local, inputs):
    """Down to the manifest, where only the inputs' folder differs. Nothing else is left there."""
    stored = {key.removeprefix(f"{prefix}/"): s3.get(key) for key in s3.keys(f"{prefix}/")}
    expected = {name: data.replace(os.fsencode(inputs), s3.url.encode()) for name, data in files_of(local.path).items()}
    assert stored == expected


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Each large file has several shards."""
    folder = tmp_path_factory.mktemp("inputs")
    large, small = texts(9000), texts(3)
    table = pa.Table.from_pylist(list(map(json.loads, large.splitlines())))
    contents = {
        "large.jsonl": large,
        "large.jsonl.gz": gzip.compress(large, 0),
        "a.csv": b"text\none\ntwo\n",
        "a.json": b'{"data": [{"text": "one"}]}',
        "tree/b.txt": b"one two\n",
        "tree/b/deep.txt": b"one\n",
        "tree/b-c/x.txt": b"two\n",
        "tree/.hidden/a.jsonl": b"oops",
        "tree/README.md": b"oops",
        "splits/train.jsonl": small,
        "splits/test.jsonl": texts(2, 3),
        "hive/label=pos/a.jsonl": small,
        "hive/label=neg/a.jsonl": texts(2, 3),
    }
    for name, one in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(one)
    pyarrow.parquet.write_table(table, folder / "large.parquet", 2000, compression="none", use_dictionary=False)
    pyarrow.feather.write_feather(table, folder / "large.arrow", compression="uncompressed", chunksize=3000)
    with zipfile.ZipFile(folder / "a.zip", "w") as archive:
        archive.writestr("en/a.jsonl", small), archive.writestr("fr/a.jsonl", texts(1, 3))
    with tarfile.open(folder / "a.tar.gz", "w:gz") as archive:
        archive.add(folder / "a.csv", "a.csv")
    book = openpyxl.Workbook()
    book.active.append(["text"]), book.active.append(["one"]), book.save(folder / "a.xlsx")
    saved = datasets.Dataset.from_dict({"text": ["one", "two"]})
    datasets.DatasetDict(few=saved, many=saved).save_to_disk(folder / "saved")
    (folder / "saved/few/cache-0.arrow").write_bytes(b"oops")
    return folder


CASES = [
    *((name, {}) for name in ("large.jsonl", "large.jsonl.gz", "large.parquet", "large.arrow", "a.*", "a.zip/en")),
    ("tree", {"format": "text"}),
    ("tree/**/*.txt", {"format": "text"}),
    ("splits", {"split": "test"}),
    ("hive", {}),
    ("saved", {"split": "few"}),
]


def test_every_reader_and_container(s3, data, tmp_path, toy):
    s3.upload(data, ".")
    for number, (name, options) in enumerate(CASES):
        local = tw.prepare(data / name, tmp_path / f"local-{number}", toy, workers=1, **options)
        s3.requests.clear()
        remote = tw.prepare(f"{s3.url}/{name}", tmp_path / f"remote-{number}", toy, workers=1, **options)
        expected = {file: one.replace(os.fsencode(data), s3.url.encode()) for file, one in files_of(local.path).items()}
        assert files_of(remote.path) == expected, name
        if name.startswith("large"):  # The first look reads a shard's worth again.
            assert s3.sent() < 2.2 * (data / name).stat().st_size, name


def test_inputs_that_are_refused(s3, data, tmp_path, toy):
    s3.upload(data / "splits", "splits")
    for name, cause in [
        ("splits", rf"several splits: test \({s3.url}/splits/test.jsonl"),
        ("nothing", f"{s3.url}/nothing: there is no such file"),
        ("splits/*.csv", "there is no such file"),
    ]:
        with pytest.raises(tw.DataError, match=cause):
            tw.prepare(f"{s3.url}/{name}", tmp_path / "store", toy)
    with pytest.raises(tw.DataError, match=f"{s3.url}/bad.jsonl:6001: this line is not valid JSON"):
        tw.prepare(s3.put("bad.jsonl", texts(6000) + b"oops\n"), tmp_path / "store", toy, workers=1)


def test_outs_that_are_refused(s3, toy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    s3.put("taken/deep/file", b"1")
    for out, cause in [
        (f"{s3.url}/taken", "not a store, and holds 'deep'"),
        (f"{s3.url}/taken/deep/file", "this is a file"),
        ("s3://no-such-bucket/store", "no such bucket"),
        (f"{s3.endpoint}/{s3.bucket}/store", "web server"),
    ]:
        with pytest.raises(tw.DataError, match=cause):
            tw.prepare([{"text": "one"}], out, toy)
    assert s3.keys() == ["taken/deep/file"] and not any(tmp_path.iterdir())


def test_forked_workers_ride_out_faults_and_the_manifest_comes_last(s3, data, tmp_path, toy):
    local = tw.prepare(data / "large.jsonl", tmp_path, toy, workers=1)
    url = s3.put("large.jsonl", (data / "large.jsonl").read_bytes())
    for fault in (503, "cut"):
        s3.inject(fault, key="large", after=2)
    for key in (r"\.bin", r"\.done", r"tokenway\.json"):
        s3.inject(500, method="PUT", key=key), s3.inject("lost", method="PUT", key=key)
    store = tw.prepare(url, f"{s3.url}/store", toy, workers=2)
    assert [seen.key for seen in s3.requests if seen.method == "PUT"][-1] == "store/tokenway.json"
    assert store.is_new and store.fingerprint == local.fingerprint
    assert_same_store(s3, "store", local, data)


def test_a_stopped_job_carries_on_and_then_is_left_alone(s3, data, tmp_path, toy, monkeypatch, capsys):
    local = tw.prepare(data / "large.jsonl", tmp_path, toy, workers=1)
    url, out = s3.put("large.jsonl", (data / "large.jsonl").read_bytes()), f"{s3.url}/store"
    begun = stop_at(monkeypatch, 2)
    with pytest.raises(KeyboardInterrupt):
        tw.prepare(url, out, toy, workers=1)
    with pytest.raises(tw.DataError):
        tw.Store.open(out)
    with pytest.raises(tw.DataError, match="max_length was None"):
        tw.prepare(url, out, toy, max_length=99)
    s3.delete(s3.keys("store/00001")[0])
    for _ in range(2):
        tw.prepare(url, out, toy, workers=1)
        assert len(begun) == 3 + len(local.manifest.shards) - 1
        assert_same_store(s3, "store", local, data)
    assert capsys.readouterr().err.endswith(f"{out}: already up to date.\n")


def test_appending_and_overwriting(s3, tmp_path, toy):
    inputs = tmp_path / "inputs"
    inputs.mkdir()
    for number, options in enumerate([{}, {"append": True}, {"append": True}, {"overwrite": True}]):
        (inputs / f"{number}.jsonl").write_bytes(texts(2, 10 * number))
        s3.upload(inputs, ".")
        pattern = "3.jsonl" if "overwrite" in options else "*.jsonl"
        local = tw.prepare(inputs / pattern, tmp_path / "store", toy, **options)
        tw.prepare(f"{s3.url}/{pattern}", f"{s3.url}/store", toy, **options)
        assert_same_store(s3, "store", local, inputs)


def test_rejects_are_carried_through_an_append(s3, toy):
    for name in "ab":
        url = s3.put(f"{name}.jsonl", f'{{"text": "{name}"}}\nbad {name}\n'.encode())
        store = tw.prepare(url, f"{s3.url}/store", toy, on_error="skip", append=True)
    assert tw.stats(store)["rejects"][0]["places"] == [f"{s3.url}/a.jsonl:2", f"{s3.url}/b.jsonl:2"]


def test_an_input_that_is_replaced_on_the_way_is_noticed(s3, tmp_path, toy):
    url = s3.put("a.jsonl", texts(3))
    s3.inject(lambda: s3.put("a.jsonl", texts(3, 3)), key="a.jsonl", after=2)
    with pytest.raises(tw.DataError, match="replaced or deleted while it was being read"):
        tw.prepare(url, tmp_path, toy)


def test_the_tokenizer_template_and_classes_may_be_urls(s3, toy):
    labelled = [{"text": "one", "label": "b"}, {"text": "two", "label": "a"}]
    first = tw.prepare(labelled, f"{s3.url}/first", toy)
    assert tw.prepare(labelled[:1], f"{s3.url}/more", str(first.tokenizer_path), classes=str(first.path)).classes == (
        "a",
        "b",
    )
    loaded = tw.Tokenizer.load(f"{first.tokenizer_path}/tokenizer.json", s3.put("a.jinja", b"{{ 1 }}"))
    assert loaded.fingerprint == toy.fingerprint and loaded.definition.templates["default"] == "{{ 1 }}"
    with pytest.raises(tw.DataError, match=f"{s3.url}/nothing: there is no such file"):
        tw.Tokenizer.load(f"{s3.url}/nothing")


def test_no_credential_is_stored_or_shown(s3, toy, command, monkeypatch, caplog, capsys):
    secrets = ["".join(["in-the-", place]) for place in ("url", "query", "options")]
    s3.put("a.jsonl", texts(2) + b"oops\n"), s3.put("b.jsonl", texts(2, 2), is_public=True)
    inputs = [f"s3://{KEY}:{secrets[0]}@{s3.bucket}/a.jsonl", f"{s3.endpoint}/{s3.bucket}/b.jsonl?sig={secrets[1]}"]
    out, options = f"s3://{KEY}:{secrets[0]}@{s3.bucket}/store", {"s3": {"token": secrets[2]}}
    written, send = [], s3._app.wsgi_app

    def recording(environ, start):
        written.append(environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0)))
        return send(environ | {"wsgi.input": io.BytesIO(written[-1])}, start)

    monkeypatch.setattr(s3._app, "wsgi_app", recording)
    flags = ["--storage-options", json.dumps(options)]
    shown = command("prepare", *inputs, "--out", out, "--tokenizer", toy.name, "--on-error", "skip", *flags)
    shown += "".join(command(name, out, *flags) for name in ("verify", "stats", "show"))
    shown += command("stats", out, "--html", f"{out}.html", *flags)
    shown += command("export", out, "--out", f"{out}-export", "--length", 64, *flags)
    shown += command("convert", out, "--out", f"{out}-copy", "--to", "tokenway", *flags)
    shown += repr(tw.Loader(tw.Store.open(out, storage_options=options["s3"]), 2).state_dict())
    s3.inject(403, method="PUT", times=math.inf)
    for attempt in (lambda: tw.prepare(inputs, out, toy, storage_options=options), lambda: command("show", out, 99)):
        with pytest.raises(tw.DataError) as caught:
            attempt()
        shown += "".join(traceback.format_exception(caught.value))
    everything = shown + caplog.text + repr(capsys.readouterr()) + repr(written)
    assert f"{s3.endpoint}/{s3.bucket}/b.jsonl" in repr(written) and f"{s3.url}/store" in shown
    assert not [secret for secret in (*secrets, KEY, SECRET) if secret in everything]


def test_one_services_options_never_go_to_another(s3, toy):
    with pytest.raises(tw.DataError, match="could be for https:// or for s3://"):
        tw.prepare(f"{s3.endpoint}/a.jsonl", f"{s3.url}/store", toy, storage_options={"token": "for S3"})


def test_a_dataset_on_the_hub(data, tmp_path, toy, monkeypatch):
    table = (data / "large.parquet").read_bytes()
    local = tw.prepare(data / "large.parquet", tmp_path / "local", toy, workers=1)
    with hub_server.serving(monkeypatch, tmp_path) as hub:
        hub.push(
            {
                "README.md": b"",
                ".gitattributes": b"",
                "data/train-00000-of-00001.parquet": table,
                "data/test.jsonl": texts(2),
            }
        )
        hub.push({f"en/{number}.jsonl": texts(1, number) for number in range(12)}, "refs/convert/parquet")
        url, options = f"hf://datasets/{hub_server.MODEL}", {"endpoint": f"http://127.0.0.1:{hub.server_port}"}

        def prepare(inputs, **more):
            return tw.prepare(inputs, tmp_path / "store", toy, overwrite=True, storage_options=options, **more)

        assert prepare(url, split="train", workers=2).fingerprint == local.fingerprint
        assert hub.sent < 2.2 * len(table)
        assert (
            prepare(f"{url}@refs/convert/parquet/en/*.jsonl").source(11).name
            == f"{url}@refs/convert/parquet/en/9.jsonl"
        )
        hub.push({"data/test.jsonl": texts(3)})
        assert len(prepare(f"{url}/data/test.jsonl")) == 3
        with pytest.raises(tw.DataError, match=f"{url}-not: there is no such file"):
            prepare(f"{url}-not")
