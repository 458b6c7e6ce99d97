"""Shuffled windows from a bucket, with an empty cache, beside LitData and Mosaic's Streaming.

The peers get the same tokens cut into windows already, and give one tensor where we give three. Each trial is a new
process that has imported torch and transformers, as a trainer has.
"""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import types
from pathlib import Path

import numpy as np

from benchmarks import inputs, seaweed
from benchmarks.timing import table

WINDOW, BATCH = 4096, 8
SHARDS = 91  # Of 5 MB.
BLOCK = 4096  # Windows shuffled together: 34 MB, or two of the peers' files.
PEER_FILE_BYTES = 16 << 20
CACHE_BYTES = 25 << 30  # The least that LitData advises.
SECONDS = 4  # A slower epoch is cut short.
WORKERS = {"tokenway": [0], "litdata": [0], "streaming": [0]}  # On two cores, workers gain neither peer much.
NAMES = {"tokenway": "Tokenway", "litdata": "LitData", "streaming": "Streaming"}

os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"


def import_streaming():
    """Without its ready-made datasets, which need torchvision."""
    for name in ("text", "vision", "multimodal"):
        sys.modules.setdefault(f"streaming.{name}", types.ModuleType(name))
    import streaming

    return streaming


def write_all(folder, name, shards, rows):
    """The same tokens in each library's format. Gives their number."""
    import torch
    from litdata.streaming import Cache, TokensLoader

    from benchmarks.cold import write_documents

    store = write_documents(folder / f"tokenway-{name}", shards, rows)
    ids = store.readers["input_ids"].read(0, len(store)).values
    windows = ids[: len(ids) // WINDOW * WINDOW].reshape(-1, WINDOW)
    (folder / f"litdata-{name}").mkdir()
    chunks = Cache(str(folder / f"litdata-{name}"), chunk_size=PEER_FILE_BYTES // 2, item_loader=TokensLoader())
    options = {"columns": {"ids": f"ndarray:uint16:{WINDOW}"}, "size_limit": PEER_FILE_BYTES}
    with import_streaming().MDSWriter(out=str(folder / f"streaming-{name}"), **options) as writer:
        for number, window in enumerate(windows):
            chunks[number] = torch.tensor(window)
            writer.write({"ids": window})
    chunks.done()
    chunks.merge()
    return windows.size


def tokenway_loader(url, cache, workers):
    import tokenway as tw

    rows = tw.windows(tw.Store.open(url, cache=cache, cache_bytes=CACHE_BYTES), WINDOW)
    return tw.Loader(rows, BATCH, shuffle_block=BLOCK, return_tensors="pt"), lambda batch: batch["input_ids"]


def litdata_loader(url, cache, workers):
    import litdata

    litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # It has no option for this.
    options = {"shuffle": True, "max_cache_size": CACHE_BYTES, "max_pre_download": 8}
    rows = litdata.StreamingDataset(url, cache, litdata.TokensLoader(WINDOW), **options)
    return litdata.StreamingDataLoader(rows, batch_size=BATCH, num_workers=workers), lambda batch: batch.long()


def streaming_loader(url, cache, workers):
    streaming = import_streaming()
    options = {"shuffle": True, "shuffle_block_size": BLOCK, "num_canonical_nodes": 1, "predownload": BLOCK}
    rows = streaming.StreamingDataset(remote=url, local=cache, batch_size=BATCH, cache_limit=CACHE_BYTES, **options)
    return streaming.StreamingDataLoader(rows, batch_size=BATCH, num_workers=workers), lambda b: b["ids"].long()


def trial(library, workers, scratch, state, is_loaded):
    """The seconds to the first batch from `state`; or with none, an epoch's tokens, its seconds and a state."""
    import torch  # noqa: F401
    import transformers.feature_extraction_utils
    import transformers.tokenization_utils_base  # noqa: F401

    make, url = globals()[f"{library}_loader"], f"s3://{seaweed.BUCKET}/{library}"
    if is_loaded:
        list(make(f"{url}-small", f"{scratch}/small", workers)[0])
    start = time.perf_counter()
    loader, ids_of = make(f"{url}-large", f"{scratch}/large", workers)
    if state:
        loader.load_state_dict(state)
        assert ids_of(next(iter(loader))).shape == (BATCH, WINDOW)
        return time.perf_counter() - start
    tokens, middle = 0, len(loader) // 10
    for number, batch in enumerate(loader):
        tokens += ids_of(batch).numel()
        seconds = time.perf_counter() - start  # Stopping the workers is no part of it.
        if number == middle:
            state = loader.state_dict()
        if state and seconds > SECONDS:
            break
    return tokens, seconds, state


def run(library, workers, folder, state=None, is_loaded=True):
    scratch = folder / "scratch"  # LitData's state holds its cache's path.
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    command = [
        sys.executable,
        "-Wignore",
        "-m",
        __name__,
        json.dumps([library, workers, str(scratch), state, is_loaded]),
    ]
    subprocess.run(command, check=True, cwd=inputs.ROOT, timeout=120, stdout=subprocess.DEVNULL)
    return json.loads((scratch / "result").read_text())


def speeds(bucket, folder, shards, rounds):
    write_all(folder, "small", 1, 500)
    total = write_all(folder, "large", shards, 4400)
    for data in folder.glob("*-*"):
        bucket.upload(data)
    title = f"From a bucket {1e3 * seaweed.DELAY:.0f} ms away: {2 * total / 1e6:.0f} MB, windows of {WINDOW:,}"
    columns = "Million tokens a second", "First batch after a resume, s", "The same, with the imports"
    row = table(title, "Loader", "Workers", *columns)
    for library, counts in WORKERS.items():
        for workers in counts:
            rates, waits, with_imports = [], [], []
            for _ in range(rounds):
                tokens, seconds, state = run(library, workers, folder)
                assert seconds > SECONDS or 0.99 < tokens / total <= 1, (library, tokens, total)
                rates.append(tokens / seconds / 1e6)
                waits.append(run(library, workers, folder, state))
                with_imports.append(run(library, workers, folder, state, is_loaded=False))
            row(NAMES[library], workers, *np.median([rates, waits, with_imports], axis=1).tolist())


def downloads(bucket, folder, shards):
    import tokenway as tw
    from benchmarks.cold import write_documents

    stores = [write_documents(folder / name, shards, rows) for name, rows in {"first": 4400, "second": 1100}.items()]
    urls = [bucket.upload(store.path) for store in stores]
    views = {
        "rows": lambda first, _: tw.subset(first, slice(None)),
        "packs": lambda first, _: tw.pack(first, WINDOW),
        "windows": lambda first, _: tw.windows(first, WINDOW),
        "a mix of windows": lambda *both: tw.mix([tw.windows(store, WINDOW) for store in both]),
    }
    title = "An epoch with a cache of a tenth of the data and a shuffle_block of a fortieth: downloads over data"
    row = table(title, "View", "MB", "One node", "Four nodes together")
    for name, view in views.items():
        size, ratios = 2 * sum(store.tokens for store in view(*stores).stores), []
        for nodes in (1, 4):
            before = bucket.sent.value
            for rank in range(nodes):
                with tempfile.TemporaryDirectory(dir=folder) as cache:
                    rows = view(*(tw.Store.open(url, cache=cache, cache_bytes=size // 10) for url in urls))
                    for _ in tw.Loader(rows, BATCH, rank=rank, world_size=nodes, shuffle_block=len(rows) // 40):
                        pass
            ratios.append((bucket.sent.value - before) / size)
        row(name, size / 1e6, *ratios)


def main(shards=SHARDS, rounds=3):
    if missing := [name for name in WORKERS if not importlib.util.find_spec(name)]:
        raise inputs.MissingInputError(f"{missing[0]} is not installed; see benchmarks/peers.txt")
    inputs.BUILD.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=inputs.BUILD) as scratch, seaweed.serving(Path(scratch, "server")) as bucket:
        speeds(bucket, Path(scratch), shards, rounds)
        downloads(bucket, Path(scratch), max(shards // 6, 4))


if __name__ == "__main__":
    arguments = json.loads(sys.argv[1])
    Path(arguments[2], "result").write_text(json.dumps(trial(*arguments)))
