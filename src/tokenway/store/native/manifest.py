"""`tokenway.json`: what a store holds. The format is described in docs/store-format.md."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, NamedTuple, NotRequired, TypedDict

import msgspec

from tokenway.core.errors import DataError
from tokenway.core.files.checksums import FileFacts, digest
from tokenway.core.files.locations import Location
from tokenway.core.files.urls import Url
from tokenway.rows.model import ModelFacts
from tokenway.rows.schema import Schema
from tokenway.rows.serialized import oldest_version, schema_from_json, schema_to_json
from tokenway.store.columns.layout import DTYPE_CODES
from tokenway.store.damage import damaged

MANIFEST = "tokenway.json"
VERSION = 2
ROW_FACTS = "row_facts"  # A column of one sequence: each row's source line, then its trained tokens.
COUNTS = ("records", "rejected", "blank_lines", "rows", "tokens", "trained_tokens")
MAX_MANIFEST_BYTES = 1 << 30
OUR_NAMES = re.compile(
    r"\d{5,}-[0-9a-f]{12}\.\w+\.(bin|idx)|tokenizer-[0-9a-f]{12}|(notes|rejects)-[0-9a-f]{12}\.jsonl"
)

_FILE_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*")  # Nothing that leaves the folder.
_PIECES = "piece_checksums"  # In the file they stand in `recognised`, where older releases pass over them.

Count = Annotated[int, msgspec.Meta(ge=0)]


class Stretch(NamedTuple):
    """`rows` consecutive rows of a shard that came from one source; their lines count on from `line_base`."""

    source: Count
    rows: Count
    line_base: Count


@dataclass(frozen=True)
class Shard:
    """Some consecutive rows. `files` is keyed by what follows the prefix and a dot, such as `input_ids.bin`.

    `pieces` has the checksums of a `.bin`'s pieces, under that of the whole file. Earlier releases wrote none.
    """

    prefix: str
    rows: Annotated[int, msgspec.Meta(gt=0, lt=2**30)]
    tokens: Count
    files: dict[str, FileFacts]
    stretches: list[Stretch]
    pieces: dict[str, str] = field(default_factory=dict)

    def file_names(self) -> dict[str, FileFacts]:
        return {f"{self.prefix}.{suffix}": facts for suffix, facts in self.files.items()}

    @classmethod
    def parse(cls, document: object) -> Shard:
        return msgspec.convert(document, cls)


class TokenizerEntry(TypedDict):
    name: str
    folder: str
    commit: NotRequired[str]  # Where it came from the hub.
    model: NotRequired[ModelFacts]  # Only in the file, where older releases pass over it. It is read into the schema.


class SourceEntry(TypedDict):
    """An input: the checksum of its `start`, and its `checksum` when it is cut into `shard_bytes`."""

    name: str
    format: str
    size: int
    start: NotRequired[str | None]
    unpacked_start: NotRequired[tuple[int, str]]  # Of a compressed file: its size, and its checksum.
    shard_bytes: NotRequired[int]
    checksum: NotRequired[str]


class _Header(msgspec.Struct):
    format: Literal["tokenway"]
    version: Annotated[int, msgspec.Meta(ge=1)]
    schema: msgspec.Raw = msgspec.Raw(b"null")


@dataclass(frozen=True, kw_only=True)
class _Body:
    """What every version of the format has in the same form."""

    counts: dict[str, Count]
    options: dict[str, Any]
    tokenizer: TokenizerEntry
    tokenizer_files: dict[str, FileFacts]
    sources: list[SourceEntry]
    shards: Annotated[list[Shard], msgspec.Meta(min_length=1)]
    recognised: dict[str, Any] = field(default_factory=dict)
    notes: dict[str, Count] = field(default_factory=dict)
    reports: dict[str, FileFacts] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Manifest(_Body):
    """A store's schema, its files, and how it was made.

    Attributes:
        counts: each of `COUNTS`.
        options: what `prepare` was given, with fingerprints of the tokenizer and the template.
        tokenizer: its `name`, and the `folder` that holds `tokenizer_files`.
        recognised: the `task`, the `fields` by role, those `ignored`, and whether rows are `templated`.
        notes: how often each remark stands in the notes file.
        reports: the notes file and the rejects file, where there is anything to put in them.
    """

    schema: Schema

    def side_files(self) -> dict[str, FileFacts]:
        """The tokenizer's files and the reports, by their paths in the folder."""
        folder = self.tokenizer["folder"]
        return {f"{folder}/{name}": facts for name, facts in self.tokenizer_files.items()} | self.reports

    def files(self) -> dict[str, FileFacts]:
        """Every file of the store but the manifest, by its path in the folder."""
        return self.side_files() | {name: facts for shard in self.shards for name, facts in shard.file_names().items()}

    def report(self, name: str) -> str | None:
        """The file of `notes` or `rejects`."""
        return next((file for file in self.reports if file.startswith(name)), None)

    def fingerprint(self, shards: int | None = None) -> str:
        """Depends on the contents and order of the rows, or of the first `shards`, and not on where anything lies."""
        names = [f"{column}.{suffix}" for column in self.schema.fields for suffix in ("bin", "idx")]
        return digest([[shard.files[name].checksum for name in names] for shard in self.shards[:shards]])

    def to_bytes(self) -> bytes:
        version = oldest_version(self.schema)  # So that older releases open every store that they can understand.
        header = {"format": "tokenway", "version": version, "schema": msgspec.Raw(schema_to_json(self.schema, version))}
        body = {name: value for name, value in vars(self).items() if name != "schema"}
        body["tokenizer"] = self.tokenizer | ({"model": self.schema.model} if self.schema.model else {})
        body["shards"] = [{key: value for key, value in vars(one).items() if key != "pieces"} for one in self.shards]
        if pieces := {whole: parts for shard in self.shards for whole, parts in shard.pieces.items()}:
            body["recognised"] = self.recognised | {_PIECES: pieces}
        return msgspec.json.encode(header | body, enc_hook=list) + b"\n"

    @classmethod
    def read(cls, folder: Location) -> Manifest:
        path = folder / MANIFEST
        if (size := path.stat().st_size) > MAX_MANIFEST_BYTES:
            raise damaged(path, f"the manifest is over {MAX_MANIFEST_BYTES >> 30} GiB")
        text = path.read_range(0, size) if isinstance(path, Url) else path.read_bytes()
        try:
            return cls._parse(text)
        except DataError as error:
            raise error.at(path) from None
        except (ValueError, RecursionError) as error:
            raise damaged(path, f"the manifest can't be read ({error})") from None

    @classmethod
    def _parse(cls, text: bytes) -> Manifest:
        header = msgspec.json.decode(text, type=_Header)
        if header.version > VERSION:
            cause = f"the store has format version {header.version}, and this release reads up to version {VERSION}"
            raise DataError(cause, "Upgrade Tokenway.")
        schema = schema_from_json(bytes(header.schema), header.version)
        body = msgspec.json.decode(text, type=_Body)
        if pieces := msgspec.convert(body.recognised.pop(_PIECES, {}), dict[str, str]):
            for shard in body.shards:
                shard.pieces.update({whole: pieces[whole] for _, whole in shard.files.values() if whole in pieces})
        manifest = cls(schema=replace(schema, model=body.tokenizer.pop("model", None)), **vars(body))
        manifest._check()
        return manifest

    def _check(self) -> None:
        """What the types can't say: the parts agree with one another."""
        if missing := [name for name in self.schema.rules.fields if name not in self.schema.fields]:
            raise ValueError(f"{self.schema.kind} rows need the field {missing[0]}")
        if ROW_FACTS in self.schema.fields or any(one.dtype not in DTYPE_CODES for one in self.schema.fields.values()):
            raise ValueError("no shard can hold such fields")
        suffixes = {f"{column}.{suffix}" for column in (*self.schema.fields, ROW_FACTS) for suffix in ("bin", "idx")}
        names = [self.tokenizer["folder"], *self.side_files(), *suffixes, *(shard.prefix for shard in self.shards)]
        if not all(map(_FILE_NAME.fullmatch, names)):
            raise ValueError("some file names are not plain names inside the folder")
        if self.counts.keys() != set(COUNTS):
            raise ValueError(f"its counts are not {', '.join(COUNTS)}")
        totals = sum(shard.rows for shard in self.shards), sum(shard.tokens for shard in self.shards)
        if totals != (self.counts["rows"], self.counts["tokens"]):
            raise ValueError("the shards don't add up to its counts")
        for shard in self.shards:
            if shard.files.keys() != suffixes:
                raise ValueError(f"the files of shard {shard.prefix} are not those of the fields")
            covered = sum(stretch.rows for stretch in shard.stretches)
            if covered != shard.rows or max(shard.stretches).source >= len(self.sources):
                raise ValueError(f"some rows of shard {shard.prefix} have no source")
