"""Finding out what a URL holds."""

from __future__ import annotations

import contextlib

from tokenway.core.errors import DataError
from tokenway.store.contents import Contents
from tokenway.store.foreign.request import RemoteRequest, check_no_split, choose_split
from tokenway.store.native.manifest import MANIFEST, OUR_NAMES, Manifest
from tokenway.store.remote.cache import open_cache
from tokenway.store.remote.downloads import Downloads
from tokenway.store.remote.megatron import RemoteMegatron
from tokenway.store.remote.native import RemoteContents


def open_remote(request: RemoteRequest) -> Contents:
    url = request.path.parent if request.path.name == MANIFEST else request.path
    downloads = Downloads(open_cache(request.cache, request.cache_bytes), str(url))
    if request.split is None:
        is_file_of_pair = url.suffix in (".bin", ".idx")
        if not is_file_of_pair:
            with contextlib.suppress(FileNotFoundError):
                return RemoteContents(url, Manifest.read(url), downloads)
        with contextlib.suppress(FileNotFoundError):
            return RemoteMegatron(url, url.with_name(url.stem) if is_file_of_pair else url, downloads)
    names = url.files()
    if MANIFEST in names:
        check_no_split(url, request.split)
    # Our own shards would pass for Megatron's.
    splits = [name.removesuffix(".idx") for name in names if name.endswith(".idx") and not OUR_NAMES.fullmatch(name)]
    if not splits:
        remedy = "Give a finished store's folder, or the prefix of Megatron's pair. Download other formats first."
        raise DataError(f"there is no {MANIFEST} here, and no .bin and .idx pair", remedy, str(url))
    split = choose_split(url, request.split, splits, lambda _: False)
    try:
        contents = RemoteMegatron(url, url / split, downloads)
    except FileNotFoundError as error:
        raise DataError("this file is missing", "Copy it again.", error.filename) from None
    contents.split = split
    return contents
