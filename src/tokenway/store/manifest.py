"""`tokenway.json`: what a store holds. The format is described in docs/store-format.md."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, get_args

import orjson
import xxhash

from tokenway.core.errors import DataError
from tokenway.core.schema import KINDS, Field, Form, Schema
from tokenway.store.indexed import DTYPE_CODES, FileFacts, damaged

MANIFEST = "tokenway.json"
VERSION = 1
ROW_FACTS = "row_facts"  # A column of one sequence: each row's source line, then its trained tokens.

_FILE_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*")  # Nothing that leaves the folder.


class Stretch(NamedTuple):
    """`rows` consecutive rows of a shard that came from one source; their lines count on from `line_base`."""

    source: int
    rows: int
    line_base: int


@dataclass(frozen=True)
class Shard:
    """`files` is keyed by what follows the prefix and a dot, such as `input_ids.bin`."""

    prefix: str
    rows: int
    tokens: int
    files: dict[str, FileFacts]
    stretches: list[Stretch]


@dataclass(frozen=True)
class Manifest:
    """Attributes:
    counts: `records`, `blank_lines`, `rows`, `tokens` and `trained_tokens`.
    tokenizer: its `name`, `fingerprint`, `template_fingerprint` and `folder`.
    tokenizer_files: the files in that folder.
    sources: each input's `name`, `format` and `size`.
    """

    schema: Schema
    counts: dict[str, int]
    options: dict[str, Any]
    tokenizer: dict[str, Any]
    tokenizer_files: dict[str, FileFacts]
    sources: list[dict[str, Any]]
    shards: list[Shard]

    def files(self) -> dict[str, FileFacts]:
        """Every file of the store but the manifest, by its path in the folder."""
        files = {f"{self.tokenizer['folder']}/{name}": facts for name, facts in self.tokenizer_files.items()}
        return files | {f"{s.prefix}.{suffix}": facts for s in self.shards for suffix, facts in s.files.items()}

    def fingerprint(self) -> str:
        """Depends on the rows' contents and order, and not on where the store or its sources lie."""
        names = [f"{column}.{suffix}" for column in self.schema.fields for suffix in ("bin", "idx")]
        return digest([[shard.files[name].checksum for name in names] for shard in self.shards])

    def to_bytes(self) -> bytes:
        document = {"format": "tokenway", "version": VERSION, **vars(self)}
        return orjson.dumps(document, default=list, option=orjson.OPT_APPEND_NEWLINE)

    @classmethod
    def read(cls, folder: Path) -> Manifest:
        path = folder / MANIFEST
        try:
            document = orjson.loads(path.read_bytes())
            if document.pop("format") != "tokenway":
                raise ValueError("another format")
            version = document.pop("version")
            manifest = cls._parse(document) if version == VERSION else None
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise damaged(path, f"the manifest can't be read ({error!r})") from None
        if manifest is None:
            cause = f"the store has format version {version!r}, and this release reads version {VERSION}"
            raise DataError(cause, "Upgrade Tokenway.", str(path))
        return manifest

    @classmethod
    def _parse(cls, document: dict[str, Any]) -> Manifest:
        shards = [
            Shard(**{**shard, "files": _facts(shard["files"]), "stretches": [Stretch(*s) for s in shard["stretches"]]})
            for shard in document["shards"]
        ]
        schema = _schema(document["schema"])
        document.update(schema=schema, shards=shards, tokenizer_files=_facts(document["tokenizer_files"]))
        manifest = cls(**document)
        suffixes = {f"{column}.{suffix}" for column in (*schema.fields, ROW_FACTS) for suffix in ("bin", "idx")}
        checks = {
            "file names": all(map(_FILE_NAME.fullmatch, [*manifest.files(), manifest.tokenizer["folder"]])),
            "shards": all(type(s.rows) is int and 0 < s.rows < 2**30 and s.files.keys() == suffixes for s in shards),
            "row counts": sum(shard.rows for shard in shards) == manifest.counts["rows"],
            "sources": all(0 <= part.source < len(manifest.sources) for shard in shards for part in shard.stretches),
        }
        if failed := [name for name, passed in checks.items() if not passed]:
            raise ValueError(f"wrong {failed[0]}")
        return manifest


def digest(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(orjson.dumps(value, default=list))


def _schema(document: dict[str, Any]) -> Schema:
    fields = {name: Field(*field) for name, field in document["fields"].items()}
    classes = None if document["classes"] is None else tuple(map(str, document["classes"]))
    document.update(fields=fields, special_ids=tuple(document["special_ids"]), classes=classes)
    schema = Schema(**document)
    own = {name: field.form for name, field in fields.items() if not field.is_extra}
    numbers = (schema.pad_id, schema.eos_id, schema.mask_id, schema.vocab_size, *schema.special_ids)
    if not (
        own in (KINDS[schema.kind], KINDS[schema.kind] | {"token_type_ids": "sequence"})
        and all(field.dtype in DTYPE_CODES and field.form in get_args(Form) for field in fields.values())
        and all(number is None or (type(number) is int and 0 <= number < 2**31) for number in numbers)
    ):
        raise ValueError("wrong schema")
    return schema


def _facts(files: dict[str, Any]) -> dict[str, FileFacts]:
    return {name: FileFacts(*facts) for name, facts in files.items()}
