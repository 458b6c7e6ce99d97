"""What the caller gave as `inputs`: paths, a `datasets.Dataset` or any iterable of dicts."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tokenway.core.errors import DataError, brief
from tokenway.core.files.locations import Locator, PathOrUrl
from tokenway.core.files.urls import Url
from tokenway.sources.options import ReadOptions
from tokenway.sources.readers.finding.finder import Finder
from tokenway.sources.readers.inputs import Input

if TYPE_CHECKING:
    import datasets

Inputs = PathOrUrl | Iterable[PathOrUrl] | Iterable[Mapping[str, object]]

_RECORDS = Input("inputs", "records")


class CallersError(Exception):
    """Carries an `OSError` of the caller's iterable past the code that handles those of our own files."""

    def __init__(self, own: OSError) -> None:
        self.own = own


class Given(NamedTuple):
    """Files; or one source that stands for the caller's `dataset` or other `records`, which can be read only once.

    Attributes:
        features: a dataset's columns, as the datasets library describes them.
        other_splits: the files of the splits that were not chosen.
        left_out: the names of the other files that were found but are not read.
        locator: reaches other files with the job's credentials.
    """

    sources: list[Input]
    records: Iterator[object] | None = None
    dataset: datasets.Dataset | None = None
    features: object = None
    other_splits: Sequence[Input] = ()
    left_out: Sequence[str] = ()
    locator: Locator = Locator()

    @property
    def has_files(self) -> bool:
        return self.records is None and self.dataset is None


def find_given(inputs: Inputs, options: ReadOptions, finder: Finder) -> Given:
    if isinstance(inputs, str | os.PathLike | Url):
        return _files([inputs], finder)
    if isinstance(inputs, Mapping) or not isinstance(inputs, Iterable):
        what = "a dict" if isinstance(inputs, Mapping) else brief(inputs)  # Its values may be signed URLs.
        raise DataError(f"inputs is {what}", "Give paths, or an iterable of dicts (of a dataset, one split).")
    if hasattr(inputs, "iloc"):
        raise DataError("inputs is a pandas table", "Give datasets.Dataset.from_pandas(table), or save it as Parquet.")
    describe = getattr(getattr(inputs, "features", None), "to_dict", None)
    given = Given([_RECORDS], None, _as_dataset(inputs), describe() if describe else None)
    if given.dataset is None:
        rest = _callers(inputs)
        first = list(itertools.islice(rest, 1))
        if first and isinstance(first[0], str | os.PathLike | Url):
            return _files(itertools.chain(first, rest), finder)
        given = given._replace(records=itertools.chain(first, rest))
    if options.split is not None:
        raise DataError("split is given, but the inputs are not files", "Give that split's records, and leave it out.")
    return given


def _files(names: Iterable[object], finder: Finder) -> Given:
    sources, other_splits = finder.find(names)
    return Given(sources, other_splits=other_splits, left_out=finder.left_out, locator=finder.locator)


def _callers(inputs: Iterable[object]) -> Iterator[object]:
    try:
        for item in inputs:  # noqa: UP028  `yield from` would close the caller's generator when a job stops.
            yield item
    except OSError as error:
        raise CallersError(error) from None


def _as_dataset(inputs: object) -> datasets.Dataset | None:
    """A dataset that gives Arrow tables, several times as quick as rows. None if it has a transform, or is none."""
    if "datasets" not in sys.modules:  # Then the caller can't have one, and importing it takes a second.
        return None
    if not isinstance(inputs, getattr(sys.modules["datasets"], "Dataset", ())):
        return None
    dataset: datasets.Dataset = inputs
    if dataset.format["type"] == "custom":
        return None
    return dataset.with_format("arrow", None if dataset.format["output_all_columns"] else dataset.format["columns"])
