"""What a user writes without Tokenway, for the jobs that read and write files.

Each function can also be a whole process, so it imports only what it needs: `python -m MODULE FUNCTION JSON_ARGUMENTS`.
Those that write tokens return their number.
"""

import itertools
import json
import os
import sys
from pathlib import Path

import numpy as np


def read_records(path):
    """JSON Lines, as they are or packed, or a workbook's first sheet."""
    import orjson

    path = Path(path)
    if path.suffix == ".xlsx":
        from python_calamine import CalamineWorkbook

        header, *rows = CalamineWorkbook.from_path(path).get_sheet_by_index(0).to_python()
        return [dict(zip(header, row, strict=True)) for row in rows]
    return list(map(orjson.loads, _unpacked(path).splitlines()))


def _unpacked(path):
    if path.suffix == ".xz":
        import lzma

        return lzma.decompress(path.read_bytes())
    if path.suffix == ".zip":
        import zipfile

        with zipfile.ZipFile(path) as archive:
            return b"".join(map(archive.read, archive.namelist()))
    if path.suffix == ".tar":
        import tarfile

        with tarfile.open(path) as archive:
            return b"".join(archive.extractfile(member).read() for member in archive)
    return sys.stdin.buffer.read() if path.name == "-" else path.read_bytes()


def load_tokenizer(folder):
    import tokenizers

    return tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")


def write_arrow(out, columns):
    import pyarrow as pa

    table = pa.table(columns)
    with pa.ipc.new_file(str(out), table.schema) as file:
        file.write(table)


def read_arrow(path):
    import pyarrow as pa

    return pa.ipc.open_file(pa.memory_map(str(path))).read_all()


def flat(column):
    """A column of lists as its values and its offsets."""
    lists = column.combine_chunks() if column.num_chunks > 1 else column.chunk(0)
    return lists.values.to_numpy(), lists.offsets.to_numpy()


def _write_ids(out, ids, **columns):
    write_arrow(out, {"input_ids": ids, **columns})
    return sum(map(len, ids))


def _encode(folder, texts):
    return [encoding.ids for encoding in load_tokenizer(folder).encode_batch_fast(texts)]


def texts(path, folder, out):
    return _write_ids(out, _encode(folder, [record["text"] for record in read_records(path)]))


def good_pages(path, folder, out):
    pages = [record["body"].strip() for record in read_records(path) if record["stars"] >= 3]
    return _write_ids(out, _encode(folder, pages))


def labelled(path, folder, out):
    records = read_records(path)
    _, labels = np.unique([record["label"] for record in records], return_inverse=True)
    return _write_ids(out, _encode(folder, [record["text"] for record in records]), labels=labels)


def multi_label(path, folder, out):
    records = read_records(path)
    classes = {name: number for number, name in enumerate(sorted({x for record in records for x in record["labels"]}))}
    labels = np.zeros((len(records), len(classes)), np.float32)
    for row, record in zip(labels, records, strict=True):
        for name in record["labels"]:
            row[classes[name]] = 1
    return _write_ids(out, _encode(folder, [record["text"] for record in records]), labels=list(labels))


def tagged(path, folder, out):
    blocks = Path(path).read_text().replace("\n\t\n", "\n\n").strip().split("\n\n")
    words, tags = zip(*(zip(*(line.split("\t") for line in b.split("\n")), strict=True) for b in blocks), strict=True)
    classes = {name: number for number, name in enumerate(sorted({*itertools.chain(*tags)}))}
    encodings = load_tokenizer(folder).encode_batch(words, is_pretokenized=True)
    labels = [
        [-100 if word in (None, last) else classes[own[word]] for last, word in itertools.pairwise([None, *e.word_ids])]
        for e, own in zip(encodings, tags, strict=True)
    ]
    return _write_ids(out, [encoding.ids for encoding in encodings], labels=labels)


def retrieval(path, folder, out):
    groups = [[record["query"], *record["pos"], *record["neg"]] for record in read_records(path)]
    owners = np.arange(len(groups)).repeat(list(map(len, groups)))
    return _write_ids(out, _encode(folder, [*itertools.chain(*groups)]), row=owners)


def multiple_choice(path, folder, out):
    records = read_records(path)
    pairs = [(record["question"], choice) for record in records for choice in record["choices"]]
    encodings = load_tokenizer(folder).encode_batch_fast(pairs)
    labels = [record["answer"] for record in records for _ in record["choices"]]
    return _write_ids(out, [e.ids for e in encodings], token_type_ids=[e.type_ids for e in encodings], labels=labels)


def squad(path, folder, out):
    records, tok, rows = read_records(path), load_tokenizer(folder), []
    tok.enable_truncation(384, stride=128, strategy="only_second")
    for record, first in zip(records, tok.encode_batch([(r["question"], r["context"]) for r in records]), strict=True):
        start, length = record["answers"]["answer_start"][0], len(record["answers"]["text"][0])
        for window in (first, *first.overflowing):
            ends = window.char_to_token(start, 1), window.char_to_token(start + length - 1, 1)
            rows.append((window.ids, window.type_ids, window.offsets, (0, 0) if None in ends else ends, record["id"]))
    ids, types, offsets, positions, names = map(list, zip(*rows, strict=True))
    return _write_ids(out, ids, token_type_ids=types, offset_mapping=offsets, positions=positions, id=names)


def stepwise(path, folder, out):
    import gigatoken

    records, tok = read_records(path), gigatoken.Tokenizer(f"{folder}/tokenizer.json")
    parts = [text for record in records for text in (record["prompt"], *record["completions"])]
    (separator, *encoded), rows, labels = tok.encode_batch(["\n", *parts]).to_list(), [], []
    encoded = iter(encoded)
    for record in records:
        rows.append(ids := [50256, *next(encoded)])  # GPT-2's BOS.
        labels.append(marks := [-100] * len(ids))
        for label in record["labels"]:
            ids += next(encoded) + separator
            marks += [-100] * (len(ids) - len(marks) - 1) + [int(label)]
    return _write_ids(out, rows, labels=labels)


def chats(path, folder, out, template):
    """Chats with tools, or both sides of pairs, with the masks of their answers. Many get a process for each core."""
    import datasets
    import transformers

    tok, lines = transformers.AutoTokenizer.from_pretrained(folder), Path(path).read_text().splitlines()
    options = {"chat_template": Path(template).read_text(), "return_assistant_tokens_mask": True}

    def encode(batch):
        records = list(map(json.loads, batch["line"]))
        if "chosen" in records[0]:
            return dict(tok.apply_chat_template([r[side] for r in records for side in r], **options))
        rows = [tok.apply_chat_template(r["messages"], r["tools"], **options) for r in records]
        return {name: [row[name] for row in rows] for name in rows[0]}

    datasets.disable_progress_bars()
    settings = {"num_proc": os.cpu_count() if len(lines) > 500 else None, "new_fingerprint": "none"}
    rows = datasets.Dataset.from_dict({"line": lines})
    rows = rows.map(encode, batched=True, remove_columns="line", cache_file_name=f"{out}.arrow", **settings)
    return len(flat(rows.data.column("input_ids"))[0])


def ready_made(path, folder, out):
    import pyarrow as pa
    import pyarrow.json
    import pyarrow.parquet

    table = (pa.parquet.read_table if str(path).endswith(".parquet") else pa.json.read_json)(path)
    (ids, offsets), (mask, _) = flat(table["input_ids"]), flat(table["completion_mask"])
    assert ids.min() >= 0 and ids.max() < load_tokenizer(folder).get_vocab_size()
    labels = pa.ListArray.from_arrays(offsets, np.where(mask, ids, -100))
    write_arrow(out, {"input_ids": table["input_ids"], "labels": labels, "advantages": table["advantages"]})
    return len(ids)


def first_of_each(ids, offsets):
    """The rows that are no repeats."""
    data, first = ids.tobytes(), {}
    for row, (start, end) in enumerate(itertools.pairwise((offsets.astype(np.int64) * ids.itemsize).tolist())):
        first.setdefault(data[start:end], row)
    return list(first.values())


def cached_mix(paths, folder, out):
    """A recipe's work: tokenize the files that have not been, as their hashes show, drop repeats, and mix the rest."""
    import xxhash

    Path(out).mkdir(exist_ok=True)
    sizes = []
    for path in paths:
        cached = Path(out, xxhash.xxh3_64_hexdigest(Path(path).read_bytes()))
        if not cached.exists():
            texts(path, folder, cached)
            np.save(cached.with_suffix(".npy"), first_of_each(*flat(read_arrow(cached)["input_ids"])))
        sizes.append(len(np.load(cached.with_suffix(".npy"))))
    return len(np.random.default_rng(0).permutation(sum(sizes)))


def parquet_to_megatron(path, out):
    import pyarrow.parquet as pq

    ids, offsets = flat(pq.read_table(path)["input_ids"])
    ids.astype(np.uint16).tofile(f"{out}.bin")
    rows = len(offsets) - 1
    header = b"MMIDIDX\0\0" + np.uint64(1).tobytes() + b"\x08" + np.array([rows, rows + 1], np.uint64).tobytes()
    index = np.diff(offsets).astype(np.int32), 2 * offsets[:-1].astype(np.int64), np.arange(rows + 1)
    Path(f"{out}.idx").write_bytes(b"".join([header, *index]))
    return len(ids)


def arrow_to_parquet(path, out):
    import pyarrow.parquet as pq

    table = read_arrow(path)
    pq.write_table(table, out, compression="none", use_dictionary=False, write_statistics=False)
    return len(flat(table["input_ids"])[0])


def stats(path):
    table = read_arrow(path)
    lengths = np.diff(flat(table["input_ids"])[1])
    return {
        "tokens": int(lengths.sum()),
        "trained_tokens": int(np.count_nonzero(flat(table["labels"])[0] != -100)),
        "lengths": np.percentile(lengths, [0, 50, 90, 99, 100], method="nearest").tolist(),
        "histogram": np.histogram(lengths, 16)[0].tolist(),
    }


def show(path, folder, row):
    return load_tokenizer(folder).decode(read_arrow(path)["input_ids"][row].as_py(), skip_special_tokens=False)


def export(path, out, length, batch_size):
    table = read_arrow(path)
    ids, offsets = flat(table["input_ids"])
    mask = np.arange(length) < np.append(np.diff(offsets), np.ones(-len(table) % batch_size))[:, None]
    padded = np.zeros(mask.shape, np.int64)
    padded[: len(table)][mask[: len(table)]] = ids
    for name, values in {"input_ids": padded, "attention_mask": mask.astype(np.int64)}.items():
        Path(out, name).mkdir(parents=True)
        for number, batch in enumerate(values.reshape(-1, batch_size, length)):
            Path(f"{out}/{name}/{name}_{number}.bin").write_bytes(batch)
    table["labels"].to_numpy().astype(np.int64).tofile(f"{out}/labels.bin")
    return len(padded) // batch_size


def score(batches, outputs, count, classes):
    labels = np.fromfile(f"{batches}/labels.bin", np.int64)
    data = b"".join(Path(f"{outputs}/input_ids_{number}_0.bin").read_bytes() for number in range(count))
    predicted = np.frombuffer(data, np.float32).reshape(-1, classes).argmax(1)[: len(labels)]
    confusion = np.bincount(labels * classes + predicted, minlength=classes**2).reshape(classes, classes)
    f1 = 2 * confusion.diagonal() / np.maximum(confusion.sum(0) + confusion.sum(1), 1)
    return {"correct": int(confusion.trace()), "macro_f1": f1.mean()}


def load_model(folder):
    import transformers as hf

    tok = hf.AutoTokenizer.from_pretrained(folder, padding_side="left")
    return hf.AutoModelForCausalLM.from_pretrained(folder), tok


def mean_loss(model, path, batch_size=4):
    """Over rows sorted by length. On a CPU, larger batches of logits are slower."""
    import torch

    model = load_model(model)[0] if isinstance(model, str) else model
    rows, total = sorted(map(torch.tensor, read_arrow(path)["input_ids"].to_pylist()), key=len), 0.0
    for start in range(0, len(rows), batch_size):
        labels = torch.nn.utils.rnn.pad_sequence(rows[start : start + batch_size], True, -100)
        with torch.inference_mode():
            total += model(labels.clamp(min=0), labels=labels, num_items_in_batch=1, use_cache=False).loss.item()
    return total / sum(len(row) - 1 for row in rows)


def answer_file(model, path, out, new_tokens, batch_size=64):
    """Greedily, in batches sorted by length."""
    model, tok = load_model(model) if isinstance(model, str) else model
    records = read_records(path)
    ordered = sorted(records, key=lambda record: len(record["prompt"]))
    for start in range(0, len(records), batch_size):
        part = ordered[start : start + batch_size]
        batch = tok([record["prompt"] for record in part], padding=True, return_tensors="pt")
        ids = model.generate(**batch, max_new_tokens=new_tokens)[:, batch["input_ids"].shape[1] :]
        for record, text in zip(part, tok.batch_decode(ids), strict=True):
            record["generated_text"] = text
    Path(out).write_text("".join(json.dumps(record) + "\n" for record in records))
    return [record["generated_text"] for record in records]


class _NoPandas:
    """pyarrow would import it only because it is installed, which takes longer than many of these jobs."""

    def find_spec(self, name, *_):
        if name == "pandas":
            raise ModuleNotFoundError(name)


if __name__ == "__main__":
    function = globals()[sys.argv[1]]
    if function not in (chats, mean_loss, answer_file):
        sys.meta_path.insert(0, _NoPandas())
    print(json.dumps(function(*json.loads(sys.argv[2]))))
