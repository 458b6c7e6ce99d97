"""Passing records through the caller's `where` and `map`."""

from __future__ import annotations

import json
import traceback
from collections.abc import Iterator, Mapping

import numpy as np

from tokenway.core.errors import DataError, brief
from tokenway.sources.options import ReadOptions, RecordFunction
from tokenway.sources.readers.spool import parse_spooled, spooled_lines
from tokenway.sources.records import Bad, Records


class UnsteadyError(DataError):
    """A function gave two results for one record. That is no fault of the record's, so it stops the job."""


def rewritten(records: Records, options: ReadOptions) -> Records:
    """The records that `where` keeps, as `map` gives them. One on which either fails becomes `Bad`."""
    if options.where:
        verdicts = list(_results("where", options.where, records))
        if any(isinstance(verdict, Bad) for verdict in verdicts):
            pairs = zip(records.values, verdicts, strict=True)
            records = records._replace(values=[one if isinstance(one, Bad) else value for value, one in pairs])
        records = records.take(np.flatnonzero([verdict is not False for verdict in verdicts]))
    if options.map and records.values:
        # Through JSON, as the caller's own records go, so that arrays and tuples are read as they are there.
        numbered = zip(records.numbers.tolist(), _results("map", options.map, records), strict=True)
        records = parse_spooled(b"".join(spooled_lines(numbered, options)), options, are_cells=records.are_cells)
    return records


def _results(option: str, function: RecordFunction, records: Records) -> Iterator[object]:
    for value in records.values:
        if isinstance(value, Bad):
            yield value
            continue
        record = {"text": value} if records.is_text and type(value) is str else value
        try:
            result = function(record)
            result = bool(result) if option == "where" else result
        except UnsteadyError:
            raise
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            cause = f"{option} raised {type(error).__name__}: {error} (in {frame.name}, line {frame.lineno})"
            result = _bad(record, cause, "Correct the function or the record, or give on_error='skip'.")
        if option == "map" and not isinstance(result, Mapping | Bad):
            result = _bad(record, f"map gave {brief(result)}", "Return the new record, a dict. To filter, use where.")
        yield result


def _bad(record: object, cause: str, remedy: str) -> Bad:
    return Bad(DataError(cause, remedy), json.dumps(record, default=repr, ensure_ascii=False, skipkeys=True))
