"""Tokenized rows on disk, whichever tool wrote them."""

from __future__ import annotations

import dataclasses
import functools
import operator
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Literal

import numpy as np

from tokenway.core.errors import DataError, brief, check_int, check_mapping, check_path, strict_options
from tokenway.core.files.checksums import digest
from tokenway.core.files.locations import Location, PathOrUrl, locate
from tokenway.core.files.urls import StorageOptions, Url
from tokenway.core.ragged import Array
from tokenway.rows.kinds import KindName
from tokenway.rows.located import Remote, Row, Spans
from tokenway.rows.schema import Schema
from tokenway.store.contents import Contents, Source
from tokenway.store.damage import damaged
from tokenway.store.foreign.dictionary import DICTIONARY, Dictionary
from tokenway.store.foreign.request import (
    LEAST_CACHE_BYTES,
    BareDtype,
    RemoteRequest,
    Request,
    check_no_split,
    check_split,
)
from tokenway.store.native.contents import LocalContents, NativeContents
from tokenway.store.native.manifest import MANIFEST, Manifest
from tokenway.store.shapes import first_misfit


class Store:
    """Tokenized rows on disk. `store[i]` is a dict of arrays. It pickles by path, so other processes can be given it.

    Attributes:
        format: `tokenway`, `parquet`, `megatron`, `fairseq`, `mindspeed`, `llmc` or `nanogpt`.
        split: the name of the set, in a format that has one.
        losses: what was left out to make these rows, if they are a view's.
        readers: by field.
        is_new: the `prepare` that gave it wrote it, and did not find it up to date.
    """

    def __init__(self, contents: Contents, request: Request | RemoteRequest | None = None) -> None:
        if not isinstance(contents, Contents):
            raise DataError("a Store is not made by calling it", "Call Store.open(path).")
        self.contents, self._request = contents, request
        self.path, self.format, self.split = contents.path, contents.format, contents.split
        self.readers, self.losses = contents.readers, contents.losses
        self.is_new = False
        self._rows = len(next(iter(self.readers.values())))
        # What `locate` must check, settled once.
        fields = contents.schema.fields.items()
        self._float_ids = [name for name, field in fields if field.holds == "ids" and field.dtype.startswith("float")]
        self._has_repeats = any(sequence.lengths for sequence in contents.schema.rules.sequences)

    @staticmethod
    @strict_options
    def open(
        path: PathOrUrl,
        split: str | None = None,
        *,
        combine: bool | None = None,
        dtype: BareDtype | None = None,
        separator: int | None = None,
        follow_links: bool = False,
        task: KindName | None = None,
        align: Mapping[str, Literal["input", "target", "list"]] | None = None,
        cache: str | os.PathLike[str] | None = None,
        cache_bytes: int | None = None,
        storage_options: StorageOptions | None = None,
    ) -> Store:
        """Open data in place, on a disk or in a bucket.

        A short, corrupt or mismatched file is refused here or, behind a URL, when it is first read.

        Args:
            path: a store's folder; a Megatron, MindSpeed or fairseq prefix; a fairseq folder; or Parquet with
                `input_ids`, or llm.c or nanoGPT shards, as a file, a folder or a glob. A store and Megatron's pair
                may also be URLs.
            split: which of a folder's sets to open.
            combine: whether fairseq's numbered files, such as `train1`, join the first as its shards. By default they
                do; but `valid1` or `test1` may be a set of its own, so a split that has one needs True or False.
            dtype: of a nanoGPT file, which doesn't record it; by default uint16.
            separator: the id that starts each of llm.c's documents, or ends each of nanoGPT's. Rows are then
                documents, which costs a pass over the data; otherwise each shard is one row.
            follow_links: read files that a folder of another tool's links to outside itself.
            task: the kind of a Parquet file's rows, where its columns have two readings.
            align: for a Parquet column of lists: a value for each token as `input` or `target`, or a `list` of its own.
            cache: a folder on the node's own disk, for what a URL gives. By default one among the temporary files.
            cache_bytes: the most that the cache holds. By default half of the disk's free room, up to 100 GB. All
                stores and processes of a node that give the same `cache` and `cache_bytes` share one cache.
            storage_options: for the fsspec library that reaches the URL, such as `{"endpoint_url": ...}`.
        """
        place = locate("the store", path, storage_options, "Give a store or its path.").absolute()
        cache = None if cache is None else check_path("cache", cache).absolute()
        cache_bytes = None if cache_bytes is None else check_int("cache_bytes", cache_bytes, LEAST_CACHE_BYTES)
        align = check_mapping("align", align)
        if not isinstance(place, Url):
            return _open(Request(place, split, combine, dtype, separator, follow_links, task, align))
        check_split(split)
        if (dtype, separator, task) != (None, None, None) or align:
            cause = "dtype, separator, task and align are for formats that can't be read from a URL"
            raise DataError(cause, "Leave them out, or download the data first.", str(place))
        return _open(RemoteRequest(place, split, cache, cache_bytes))

    def reopened(self) -> Store:
        """What lies at the same path now, opened with the same options."""
        return self if self._request is None else _open(self._request)

    @property
    def options(self) -> dict[str, object]:
        """What `open` was given besides the path."""
        return {name: value for name, value in vars(self._request).items() if name != "path"} if self._request else {}

    @functools.cached_property
    def schema(self) -> Schema:
        """The kind and the fields of its rows, and what its tokenizer says of their ids."""
        return dataclasses.replace(self.contents.schema, model=self.contents.model)

    @property
    def remote(self) -> Remote | None:
        """Its sizes and its cache's, if the store lies behind a URL."""
        return self.contents.remote

    @property
    def pad_id(self) -> int | None:
        """The id that pads this store's batches, or None if its format records none."""
        return self.schema.pad_id

    @property
    def classes(self) -> tuple[str, ...] | None:
        """The names of the classes, tags or span types, by number; None where the labels were numbers."""
        return self.schema.classes

    @property
    def manifest(self) -> Manifest:
        """What was recorded when the store was written. Other tools' formats have no manifest."""
        if not isinstance(self.contents, NativeContents):
            raise DataError(f"{self.format} data has no manifest", "Convert it with --to tokenway.", str(self.path))
        return self.contents.manifest

    @property
    def tokenizer_path(self) -> Location:
        """A folder for `Tokenizer.load` that holds the tokenizer and the template that made the rows."""
        return self.path / self.manifest.tokenizer["folder"]

    @property
    def tokenizer_files(self) -> dict[str, bytes]:
        """What the store has to give its ids a meaning, by name: a tokenizer, fairseq's dictionaries, or nothing."""
        return self.contents.tokenizer_files

    @property
    def dictionary(self) -> Dictionary | None:
        """The fairseq dictionary that defines the ids, if there is one."""
        contents = self.tokenizer_files.get(DICTIONARY)
        return None if contents is None else Dictionary(contents, str(self.path))

    @functools.cached_property
    def vocabulary_digest(self) -> str | None:
        """Equal where each id stands for the same token, added tokens included. None if there is no tokenizer."""
        return self.contents.vocabulary_digest

    @functools.cached_property
    def dictionary_digest(self) -> str | None:
        """Equal where each id stands for the same symbol of fairseq's. None if there is no dictionary."""
        dictionary = self.dictionary
        return None if dictionary is None else digest(dictionary.symbols)

    @functools.cached_property
    def template_digest(self) -> str | None:
        """Equal where the same chat template rendered the rows. None if none did, or if that is not known."""
        return self.contents.template_digest

    @property
    def fingerprint(self) -> str:
        """Depends on the rows' contents and order, and not on where the store lies."""
        return self.contents.fingerprint

    @functools.cached_property
    def start_fingerprint(self) -> str:
        """Tells a store that has grown from an unrelated one: it depends only on the first shard."""
        return self.manifest.fingerprint(1) if isinstance(self.contents, NativeContents) else self.fingerprint

    @property
    def tokens(self) -> int:
        """The tokens in all the rows."""
        return self.contents.tokens

    def source(self, index: int) -> Source:
        """The file and the line that a row came from."""
        return self.contents.source(self._position(index))

    def record_starts(self) -> Array | None:
        """For each row, whether it is the first that its record gave. None if each record gave one row."""
        return self.contents.record_starts()

    def trained_tokens(self, index: int) -> int:
        """The items of a row that the loss covers."""
        return self.contents.trained_tokens(self._position(index))

    def count_trained(self, indices: Array) -> Array:
        """Count the trained tokens of the rows at the int64 `indices`, as `trained_tokens` does for all."""
        return self.contents.count_trained(indices)

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, index: int) -> dict[str, Array]:
        stored = self.stored(index)
        try:
            return Row.of({name: field.value(stored[name]) for name, field in self.schema.fields.items()}, self.schema)
        except ValueError:
            raise damaged(self.path, f"row {index} has the wrong shape") from None

    def __iter__(self) -> Iterator[dict[str, Array]]:
        return map(self.__getitem__, range(len(self)))

    def stored(self, index: int) -> dict[str, Array]:
        """A row's fields, flat and in the store's dtypes. They may be the files' own memory, and read-only."""
        position = self._position(index)
        return {name: reader.row(position) for name, reader in self.readers.items()}

    def lengths(self, field: str) -> Array:
        """Each row's length in one field, such as `input_ids`. No token is read."""
        return self.readers[field].lengths()

    def locate(self, indices: Array) -> dict[str, Spans]:
        """Where each field of these rows lies in memory. The view that reads them checks their lengths."""
        fields = {name: reader.locate(indices) for name, reader in self.readers.items()}
        if self._has_repeats:
            lengths = {name: spans.lengths for name, spans in fields.items()}
            if misfit := first_misfit(self.schema, lengths, lambda name: fields[name].read()):
                raise damaged(self.path, f"the {misfit[0]} of row {indices[misfit[1]]} has the wrong shape")
        for name in self._float_ids:
            if (np.mod(fields[name].read().values, 1) != 0).any():
                raise DataError(f"some {name} are not whole numbers", "Only ids can be batched.", str(self.path))
        return fields

    def _position(self, index: int) -> int:
        if not hasattr(index, "__index__"):
            remedy = "Give one row's number; for several, use subset(store, rows)."
            raise DataError(f"the row is {brief(index)}", remedy)
        position = operator.index(index)
        if not -len(self) <= position < len(self):
            raise IndexError(f"row {index} is outside the store's {len(self)} rows")
        return position % len(self)

    def __reduce__(self) -> tuple[Callable[..., Store], tuple[object, ...]]:
        return _unpickle, (self._request, self.fingerprint)

    def __repr__(self) -> str:
        start = f"Store({str(self.path)!r}, {len(self):,} {self.schema.kind} rows"
        if isinstance(self.contents, NativeContents):
            return f"{start}, {self.manifest.counts['tokens']:,} tokens)"
        return f"{start} of {self.format})"


def _open(request: Request | RemoteRequest) -> Store:
    if isinstance(request, RemoteRequest):
        from tokenway.store.remote.opening import open_remote  # A local store needs no cache.

        return Store(open_remote(request), request)
    contents = _open_contents(request)
    if contents.format not in ("llmc", "nanogpt") and (request.dtype, request.separator) != (None, None):
        raise DataError(f"{contents.format} data records its dtype and rows", "Leave out dtype and separator.")
    if contents.format != "parquet" and (request.task or request.align):
        raise DataError(f"task and align are for Parquet, and this is {contents.format} data", "Leave them out.")
    return Store(contents, request)


def _open_contents(request: Request) -> Contents:
    folder = request.path.parent if request.path.name == MANIFEST else request.path
    if not (folder / MANIFEST).is_file():
        from tokenway.store.foreign.opening import open_foreign  # Our own stores need none of the other formats.

        return open_foreign(request)
    check_no_split(request.path, request.split)
    return LocalContents(folder)


def _unpickle(request: Request | RemoteRequest, fingerprint: str) -> Store:
    store = _open(request)
    if store.fingerprint != fingerprint:
        raise DataError("the store was replaced after it was pickled", "Open it again.", str(request.path))
    return store
