"""Writing fairseq's mmap form: one split, or the folder of a sentence task."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from tokenway.core.errors import DataError, brief
from tokenway.core.files.checksums import write_file
from tokenway.core.ragged import Ragged
from tokenway.jobs.convert.merged import Merged, data_files
from tokenway.jobs.convert.target import Files, Settings, as_prefix, pair_files
from tokenway.store.columns.layout import DIALECT_CODES
from tokenway.store.columns.readers import Joined, Reader
from tokenway.store.columns.writing import ColumnWriter
from tokenway.store.foreign.dictionary import (
    BOS,
    DICTIONARY,
    EOS,
    LABEL_DICTIONARY,
    MAX_SYMBOLS,
    PAD,
    SPECIALS,
    dictionary_of,
)
from tokenway.store.foreign.fairseq import dictionary_name, is_raw, later_shards, splits_in


class Fairseq(Files):
    format = "fairseq"

    def __init__(self, rows: Merged, settings: Settings) -> None:
        super().__init__(rows, settings)
        self.require(["input_ids"], "Use --to mindspeed, parquet or tokenway.")
        schema = rows.schema
        self._has_fairseq_ids = (schema.pad_id, schema.eos_id) == (PAD, EOS)
        rules = schema.rules
        is_sentences = rules.loss == "none" or (rules.target == "labels" and rules.fields["labels"].is_scalar)
        self._is_task = is_sentences and self._has_fairseq_ids
        has_labels = is_sentences and rules.target in rows.fields
        self.kept = ["input_ids", "labels"] if has_labels else ["input_ids"]
        if has_labels and not self._is_task:
            cause = "a fairseq sentence task needs RoBERTa's special ids: <s> 0, <pad> 1 and </s> 2"
            raise DataError(cause, "Prepare the data with such a tokenizer, or give --drop labels.")
        has_types = self._is_task and "token_type_ids" in rows.fields
        if has_types and rows.span("token_type_ids") == (0, 0):
            self.kept.append("token_type_ids")  # All zeros is what a model assumes without them.
        readers = [store.readers["input_ids"] for store in rows.bases]
        self._is_pair = has_types or any(isinstance(one, Joined) and len(one.parts) == 2 for one in readers)
        if self._is_task:
            self.check_folder()
            self._check_other_splits()
        else:
            self.out = self.out / settings.split if self.out.is_dir() else as_prefix(self.out)
            self.check_prefix()
            self.check_not_hidden_by(self.out if is_raw(self.out) else None)
        self._check_later_shards(self.out / "input0" / settings.split if self._is_task else self.out)

    def _check_other_splits(self) -> None:
        others = set(splits_in(self.out / "input0")) - {self.settings.split}
        if others and self._is_pair != bool(others.intersection(splits_in(self.out / "input1"))):
            own, theirs = ("pairs", "single sentences") if self._is_pair else ("single sentences", "pairs")
            cause = f"these rows are {own}, and its split {min(others)} has {theirs}"
            raise DataError(cause, "Choose another folder.", str(self.out))

    def _check_later_shards(self, prefix: Path) -> None:
        if later := later_shards(prefix):
            cause = f"{later[min(later)]} lies beside the output, and may be read as a shard of it"
            read = {str(file).removesuffix(".bin") for store in self.rows.bases for file in data_files(store)}
            if read.intersection(map(str, later.values())):
                raise DataError(f"{cause}, so its rows would come twice", "Choose another out.")
            self.notes.append(f"{cause}.")

    def keeps_dtype(self) -> bool:
        """Without a dictionary, fairseq's own choice is the best guide. The legacy form is always int32."""
        columns = (column for store in self.rows.stores for column in store.readers["input_ids"].columns())
        return all(column.dialect == "fairseq" and not column.shift for column in columns)

    def replaced(self) -> list[Path]:
        if not self._is_task:
            return pair_files(self.out)
        prefixes = [self.out / name / self.settings.split for name in ("input0", "input1", "label")]
        return [*pair_files(*prefixes), Path(f"{prefixes[-1]}.label")]

    def write(self, out: Path) -> None:
        dtype = self.ids_dtype("input_ids", DIALECT_CODES["fairseq"], ("uint32", "int32", "int64"))
        names = ["input0", "input1"] if self._is_pair else ["input0"]
        prefixes = [Path(name, self.settings.split) for name in names] if self._is_task else [Path()]
        for prefix in prefixes:
            self._write_dictionary(out, prefix, self._dictionary())
        columns = [ColumnWriter(out / prefix, dtype, "fairseq", has_checksum=False) for prefix in prefixes]
        for store, start, stop in self.rows.stretches():
            for column, part in zip(columns, self._parts(store.readers["input_ids"], start, stop), strict=True):
                column.append(part)
        for column in columns:
            column.close()
        if "labels" in self.kept:
            self._write_labels(out, Path("label", self.settings.split))

    def _parts(self, ids: Reader, start: int, stop: int) -> list[Ragged]:
        """Some rows, as they go into each pair of files."""
        if not self._is_task:
            return [ids.read(start, stop)]
        if isinstance(ids, Joined) and len(ids.parts) == 1 + self._is_pair:
            return [part.read(start, stop) for part in ids.parts]
        return _sentences(ids.read(start, stop), self._is_pair)

    def _dictionary(self) -> bytes | None:
        """A tokenizer's ids are used as they are, so each is its own symbol."""
        schema = self.rows.schema
        if DICTIONARY in self.rows.tokenizer_files:
            return self.rows.tokenizer_files[DICTIONARY]
        if self._has_fairseq_ids and len(SPECIALS) < (size := schema.vocab_size or 0) <= MAX_SYMBOLS:
            return dictionary_of(map(str, range(len(SPECIALS), size - (schema.mask_id == size - 1))))
        self.notes.append("No dict.txt was written: fairseq takes ids 0 to 3 for <s>, <pad>, </s> and <unk>.")
        return None

    def _write_dictionary(self, draft: Path, prefix: Path, contents: bytes | None, *, may_grow: bool = False) -> None:
        """A folder's splits share its dictionary, so another one is replaced only along with the last of them."""
        own = self.out / prefix
        old = own.with_name(dictionary_name(own.name))
        before = old.read_bytes() if old.is_file() else None
        if contents is None or contents == before:
            return
        users = [split for split in splits_in(old.parent) if dictionary_name(split) == old.name]
        if old.exists() and not (self.settings.overwrite and users in ([], [own.name])):
            if not (may_grow and before and (before.startswith(contents) or contents.startswith(before))):
                raise DataError("this dictionary differs from the rows' own", "Choose another folder.", str(old))
            contents = max(before, contents, key=len)
        write_file((draft / prefix).with_name(old.name), [contents])

    def _write_labels(self, draft: Path, prefix: Path) -> None:
        labels, schema = self.rows.values("labels"), self.rows.schema
        if schema.fields["labels"].holds == "numbers":
            write_file(Path(f"{draft / prefix}.label"), ["\n".join([*labels.astype(str), ""]).encode()])
            return
        most = len(schema.classes or ()) or MAX_SYMBOLS - len(SPECIALS)
        if (is_wrong := (labels < 0) | (labels >= most)).any():
            row = is_wrong.argmax()
            raise DataError(f"its label is {labels[row]}, which is no class", "Give --drop labels.", f"row {row}")
        classes = schema.classes or tuple(map(str, range(labels.max() + 1)))
        if unfit := [name for name in classes if name in SPECIALS or "\n" in name or "\r" in name]:
            raise DataError(f"fairseq's dictionary can't hold the class {brief(unfit[0])}", "Rename it.")
        names = self.rows.tokenizer_files.get(LABEL_DICTIONARY) or dictionary_of(classes)
        self._write_dictionary(draft, prefix, names, may_grow=not schema.classes)  # A split may lack the last numbers.
        column = ColumnWriter(draft / prefix, "uint16" if len(classes) < 65_496 else "uint32", "fairseq")
        words = np.column_stack([labels + len(SPECIALS), np.full_like(labels, EOS)])
        column.append(Ragged(words.ravel(), 2 * np.arange(len(labels) + 1)))
        column.close()


def _sentences(rows: Ragged, is_pair: bool) -> list[Ragged]:
    """Without the `<s>` before the first and the `</s>` before the second, which fairseq's task adds."""
    starts, lengths = rows.offsets[:-1], rows.lengths
    if not lengths.all() or (rows.values[starts] != BOS).any():
        raise DataError("a row does not start with <s>, as a sentence task's must", "Use RoBERTa's tokenizer.")
    is_kept = np.ones(len(rows.values), bool)
    is_kept[starts] = False
    if not is_pair:
        return [Ragged.from_lengths(rows.values[is_kept], lengths - 1)]
    is_end = rows.values == EOS
    doubled = np.append(np.flatnonzero(is_end[:-1] & is_end[1:]) + 1, len(is_end))
    separators = doubled[np.searchsorted(doubled, starts)]
    if (separators >= rows.offsets[1:]).any():
        raise DataError("a row has no </s></s> between two sentences", "Convert pairs and single sentences apart.")
    first, second = separators - starts - 1, rows.offsets[1:] - separators - 1
    is_second = np.repeat(np.tile([False, True], len(rows)), np.column_stack([first + 2, second]).ravel())
    is_kept[separators] = False
    return [
        Ragged.from_lengths(rows.values[is_kept & ~is_second], first),
        Ragged.from_lengths(rows.values[is_second], second),
    ]
