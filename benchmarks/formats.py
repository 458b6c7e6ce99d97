"""Opening, converting and exporting, each beside the least that the job could cost."""

import functools
import shutil
import tempfile
from pathlib import Path

import numpy as np

import tokenway as tw
from benchmarks import inputs
from benchmarks.timing import into_empty, seconds, table
from tokenway.core.files.checksums import write_file
from tokenway.core.ragged import Ragged
from tokenway.store.columns.writing import ColumnWriter


def write_pair(prefix, rows, mean_length, dtype="uint16", dialect="megatron"):
    generator, column = np.random.default_rng(0), ColumnWriter(prefix, dtype, dialect)
    for lengths in np.array_split(generator.integers(1, 2 * mean_length, rows), 20):
        column.append(Ragged.from_lengths(generator.integers(4, 50_000, lengths.sum(), dtype), lengths))
    column.close()
    return prefix


def write_task(folder, rows):
    write_pair(folder / "input0/valid", rows, 32, dialect="fairseq")
    write_file(folder / "input0/dict.txt", ["".join(f"{token} 1\n" for token in range(50_000)).encode()])
    labels = ColumnWriter(folder / "label/valid", "uint16", "fairseq")
    labels.append(Ragged.from_lengths(np.resize([4, 2, 5, 2], 2 * rows), np.full(rows, 2)))
    labels.close()
    write_file(folder / "label/dict.txt", [b"1 1\n0 1\n"])
    return folder


def opening(folder):
    row = table("Opening, with every offset checked", "Data", "Rows", "ms", "Reading its indexes, ms", "ns a row")
    for name, path in {"Megatron": folder / "sentences", "fairseq sentence task": folder / "task"}.items():
        indexes, rows = (
            [*path.rglob("*.idx")] if path.is_dir() else [path.with_suffix(".idx")],
            len(tw.Store.open(path)),
        )
        own = seconds(functools.partial(tw.Store.open, path))
        row(
            name, rows, own * 1e3, seconds(lambda files=indexes: [*map(Path.read_bytes, files)]) * 1e3, own * 1e9 / rows
        )


def converting(folder, out):
    row = table("Converting, beside a plain copy of the input", "Input", "MB", "To", "Seconds", "Copy", "Ratio")
    cases = {
        "documents": ("megatron", "fairseq", "llmc", "tokenway", "parquet"),
        "sentences": ("megatron", "fairseq", "tokenway", "parquet"),
        "chats": ("mindspeed", "tokenway", "parquet"),
        "task": ("fairseq", "tokenway"),
    }
    for name, targets in cases.items():
        files = [path for path in (*folder.glob(f"{name}*"), *folder.glob(f"{name}/*/*")) if path.is_file()]

        def copy(files=files):
            for number, file in enumerate(files):
                shutil.copyfile(file, out / str(number))

        jobs = [functools.partial(tw.convert, folder / name, out / "rows", to) for to in targets]
        formats = list(targets)
        if name == "documents":
            part = tw.split(tw.Store.open(folder / name), 0.01)[0]
            jobs.append(functools.partial(tw.convert, part, out / "rows", "megatron"))
            formats.append("megatron, a shuffled 99%")
        plain, *times = into_empty(out, [copy, *jobs])
        for to, own in zip(formats, times, strict=True):
            row(name, sum(file.stat().st_size for file in files) / 1e6, to, own, plain, own / plain)


def exporting(folder, out):
    row = table("Exporting a million rows at batch 64", "Input", "Length", "Seconds", "Writing such files", "Ratio")
    tw.convert(folder / "task", folder / "store", "tokenway")
    for name, length, overflow in (("store", 128, "error"), ("task", 64, "error"), ("store", 62, "truncate")):

        def write(length=length):
            contents = bytes(64 * length * 8)
            for input_name in ("input_ids", "attention_mask"):
                (out / input_name).mkdir()
                for batch in range(1_000_000 // 64):
                    with open(f"{out}/{input_name}/{input_name}_{batch}.bin", "wb") as file:  # noqa: PTH123
                        file.write(contents)

        job = functools.partial(tw.export, folder / name, out, length, 64, overflow=overflow)
        own, plain = into_empty(out, [job, write])
        row(name + ", 5% truncated" * (overflow != "error"), length, own, plain, own / plain)


def main():
    inputs.BUILD.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=inputs.BUILD) as scratch:
        folder = Path(scratch)
        write_pair(folder / "documents", 200_000, 1000)
        write_pair(folder / "sentences", 5_000_000, 25)
        write_task(folder / "task", 1_000_000)
        for key in ("input_ids", "labels"):
            write_pair(folder / f"written_packed_{key}_document", 80_000, 400, "int32")
        tw.convert(folder / "written", folder / "chats", "mindspeed")
        opening(folder)
        converting(folder, folder / "out")
        exporting(folder, folder / "out")
