"""The names that a dataset records for its numbered classes, as a `ClassLabel`, and a model as `id2label`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tokenway.core.errors import DataError, brief
from tokenway.core.files.locations import Locator
from tokenway.sources.options import TABLES
from tokenway.sources.readers.inputs import Input
from tokenway.sources.readers.objects import Given
from tokenway.sources.readers.tables import features_of
from tokenway.sources.roles import lookup
from tokenway.store.native.manifest import Manifest
from tokenway.text.tokenizer.files import MODEL_CONFIG, Files, parse_file

_RENUMBER = "Renumber one of them, as with a Dataset's align_labels_with_mapping."


class ClassNames(NamedTuple):
    """`cover_all` says that every input records them, so that no number is of unknown meaning."""

    names: tuple[str, ...] = ()
    cover_all: bool = False

    @property
    def classes(self) -> tuple[str, ...] | None:
        """None if they say no more than the numbers do."""
        return None if self.names == tuple(map(str, range(len(self.names)))) else self.names

    def check_order(self, classes: Sequence[str] | None, *, may_rename: bool) -> None:
        """The dataset's numbers must stand for the same names in the store."""
        numbers = {name: number for number, name in enumerate(classes or ())}
        for number, name in enumerate(self.classes or ()):
            if numbers.get(name, number) != number:
                cause = f"the dataset has {name!r} as class {number}, and the store as class {numbers[name]}"
                raise DataError(cause, _RENUMBER)
            if classes and name not in numbers and not may_rename:
                cause = f"the dataset's class {name!r} is none of the store's, {brief(classes)}"
                raise DataError(cause, "If only their names differ, give the store as classes (--classes STORE).")


def find_class_names(given: Given, keys: Mapping[str, str], base: Manifest | None) -> ClassNames:
    """Of the fields that are used. All files must agree, in every split, as must those of a store that names none."""
    if not given.has_files:
        found = ClassNames(_names_in(given.features, keys.values()), True)
    else:
        tables = [source for source in (*given.sources, *given.other_splits) if source.format in TABLES]
        by_file = {
            table.name: _names_in(features_of(table), keys.values())
            for table in [*tables, *_stored_tables(base, given.locator)]
        }
        examples = {names: file for file, names in by_file.items() if names}
        if len(examples) > 1:
            (names, file), (other_names, other_file), *_ = examples.items()
            cause = f"its classes are {brief(other_names)}, but those of {file} are {brief(names)}"
            raise DataError(cause, _RENUMBER, other_file)
        found = ClassNames(next(iter(examples), ()), all(by_file.get(source.name) for source in given.sources))
    is_unnamed = base and base.schema.rules.has_classes and not base.schema.classes
    if base and is_unnamed and found.classes and all(one["format"] not in (*TABLES, "records") for one in base.sources):
        cause = f"the dataset's classes are {brief(found.names)}, but the store has only numbers"
        raise DataError(cause, "Prepare the store again, with classes (--classes) that say what its numbers mean.")
    return found


def classes_of_model(files: Files) -> tuple[str, ...]:
    """In the order of its outputs. Empty unless the config among a tokenizer's `files` names two or more."""
    by_number = parse_file(files, MODEL_CONFIG).get("id2label")
    if not isinstance(by_number, dict) or by_number.keys() != set(map(str, range(len(by_number)))):
        return ()
    names = tuple(str(by_number[str(number)]) for number in range(len(by_number)))
    are_placeholders = all(name.startswith("LABEL_") for name in names)
    return () if are_placeholders or len(names) < 2 else names


def in_order_of_model(classes: tuple[str, ...], of_model: Sequence[str]) -> tuple[str, ...]:
    """The model's classes, if `classes` are among them in any letter case. Those keep their own spelling."""
    spellings = {name.casefold(): name for name in classes}
    ordered = tuple(spellings.get(name.casefold(), name) for name in of_model)
    return ordered if set(classes) <= set(ordered) and len(set(ordered)) == len(ordered) else classes


def _stored_tables(base: Manifest | None, locator: Locator) -> Iterator[Input]:
    """Those that can still be reached."""
    if base is None or base.schema.classes:
        return
    for one in base.sources:
        with contextlib.suppress(DataError):
            if one["format"] in TABLES and (path := locator("a stored input", one["name"])).is_file():
                yield Input(one["name"], one["format"], path=path)


def _names_in(features: object, keys: Iterable[str]) -> tuple[str, ...]:
    for key in keys:
        feature = _item(lookup(features, key))
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            return tuple(map(str, feature.get("names") or ()))
    return ()


def _item(feature: object) -> object:
    """Of a `List` or a `Sequence`, at any depth."""
    if isinstance(feature, list) and feature:
        return _item(feature[0])
    return _item(feature["feature"]) if isinstance(feature, dict) and "feature" in feature else feature
