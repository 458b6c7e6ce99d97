"""Whatever a caller gives as rows, as a view."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from tokenway.core.errors import DataError
from tokenway.rows.located import MappedRows
from tokenway.rows.reading.dicts import Dicts, as_list, columns_of, parse
from tokenway.rows.reading.settle import Alignments
from tokenway.views.listed import Listed
from tokenway.views.stored import Stored
from tokenway.views.view import View

RowsLike = View | MappedRows | Dicts


def as_view(
    rows: RowsLike,
    kind: str | None = None,
    extras: Collection[str] = (),
    align: Alignments | None = None,
    *,
    special_ids: Iterable[int] | None = None,
    is_masked: bool = False,
) -> View:
    """A view of a store, a view or a list of dicts. The other arguments are for a list, as in `collate`."""
    if not isinstance(rows, View | MappedRows):
        dicts = as_list(rows, "Give a store, such as Store.open(path), or a list of dicts.")
        return Listed(parse(columns_of(dicts), kind, extras, align, first=dicts[0], is_masked=is_masked), special_ids)
    if extras or align:
        raise DataError("here extras and align are for a list of dicts", "For a store or a view, give them to Loader.")
    if kind not in (None, rows.schema.kind):
        cause = f"kind is {kind!r}, but these are {rows.schema.kind} rows"
        raise DataError(cause, "Leave out kind: a store has its own.")
    return rows if isinstance(rows, View) else Stored(rows)


def check_examples(view: View, is_allowed: bool, action: str, remedy: str) -> None:
    """Each row must be one example, of a kind for which `action` is allowed."""
    if view.form.is_packed or view.form.is_joined:
        raise DataError(f"packs and windows can't be {action} again", "Give the rows that they were made from.")
    if view.has_phases:
        raise DataError(f"the phases of a mix would be lost if its rows were {action}", "Do that to each source.")
    if not is_allowed:
        raise DataError(f"{view.schema.kind} rows can't be {action}", remedy)
