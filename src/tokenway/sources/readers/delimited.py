"""CSV and TSV as spreadsheets and scripts save them. Every cell stays the text that it is."""

from __future__ import annotations

import contextlib
import csv
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tokenway.core.errors import DataError, brief
from tokenway.sources.options import ReadOptions
from tokenway.sources.readers.inputs import Input
from tokenway.sources.readers.streams import MAX_RECORD_BYTES, open_bytes, text_lines
from tokenway.sources.records import Bad
from tokenway.sources.roles import OPTIONAL_ROLES, is_row_id, role_of, usable_names

_LINES_ABOVE_HEADER = 20
_FENCE = "```"  # Around a table that was copied out of Markdown.


class _Header(NamedTuple):
    """`lines` counts the file's lines through the header."""

    delimiter: str
    names: list[str]
    lines: int


def read_delimited(lines: Iterator[str], source: Input, options: ReadOptions) -> Iterator[tuple[int, object]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
    head = list(itertools.islice(lines, _LINES_ABOVE_HEADER))
    delimiter, names, skipped = _find_header(head, source, options)
    is_quoted = options.quoting
    if source.format == "xlsx":  # Its copy is ours.
        is_quoted = True
    elif is_quoted is None:
        is_quoted = delimiter != "\t" or _has_quoting(source, options, skipped, len(names))
    rows = csv.reader(
        itertools.chain(head[skipped:], lines),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        skipinitialspace=skipped > 0 and _is_spaced(head[skipped - 1], delimiter),
        strict=True,
    )
    width = max((index + 1 for index, name in enumerate(names) if name), default=0)
    needed = _needed_cells(names, options)
    number = skipped + 1
    is_fenced = any(line.startswith(_FENCE) for line in head[:skipped])
    try:
        for cells in rows:
            if is_fenced and cells == [_FENCE]:
                is_fenced = False
            elif any(cells[len(names) :]) or (len(cells) < needed and any(map(str.strip, cells))):
                cause = f"this row has {len(cells)} cells, and the header {width}"
                remedy = f"Give it a cell for each column, and quote those that hold {delimiter!r}."
                yield number, Bad(DataError(cause, remedy), delimiter.join(cells))
            elif any(map(str.strip, cells)):
                yield number, {name: cell for name, cell in itertools.zip_longest(names, cells, fillvalue="") if name}
            number = number + 1 if source.format == "xlsx" else skipped + rows.line_num + 1
    except csv.Error as error:
        remedy = "Correct the quotes or, if they are only text, use quoting=False (--no-quoting)."
        raise DataError(f"this row's quotes are broken ({error})", remedy, source.place(number)) from None


def _is_spaced(header: str, delimiter: str) -> bool:
    """A header typed as "text, label" shows that the space belongs to the delimiter."""
    return delimiter in header and header.count(f"{delimiter} ") == header.count(delimiter)


def _needed_cells(names: list[str], options: ReadOptions) -> int:
    """A row may end before the columns that are optional, kept or of no use."""
    usable = usable_names(names, options)
    needed = {name for name in usable if role_of(name) not in (*OPTIONAL_ROLES, "negative")} - set(options.keep)
    return max((index + 1 for index, name in enumerate(names) if name in needed), default=0)


def _find_header(head: list[str], source: Input, options: ReadOptions) -> _Header:
    """The first line with the most known names."""
    delimiters = "\t,;|" if source.format == "tsv" else ",;\t|"
    first = next((line for line in head if line.strip()), "")
    if options.header:
        fits = (one for one in delimiters if len(_cells(first, one)) == len(options.header))
        return _Header(next(fits, delimiters[0]), list(options.header), 0)
    if not first:
        return _Header(delimiters[0], [], len(head))
    readings = (
        _Header(one, [name.strip() for name in _cells(line, one)], number)
        for number, line in enumerate(head, 1)
        for one in delimiters
    )
    header = max(readings, key=lambda reading: _count_known(reading.names, options))
    if not _count_known(header.names, options):
        delimiter = max(delimiters, key=lambda one: len(_cells(first, one)))
        found = _cells(first, delimiter)
        if options.map and len({*found}) == len(found):  # The caller's function knows the names.
            return _Header(delimiter, [name.strip() for name in found], head.index(first) + 1)
        remedy = "Say what each is, as in --field text=NAME; or, if there is no header, name the columns with --header."
        if source.format == "xlsx":
            remedy += " To read only another sheet, give it as in book.xlsx/Sheet1."
        raise DataError(f"no column has a known name; the first line holds {brief(found, 200)}", remedy, source.name)
    if repeated := [name for name in header.names if name and header.names.count(name) > 1]:
        raise DataError(f"two columns are named {repeated[0]!r}", "Rename one.", source.place(header.lines))
    _check_costs_no_row(header, head, source, options)
    return header


def _check_costs_no_row(header: _Header, head: list[str], source: Input, options: ReadOptions) -> None:
    """A row that only happens to hold a known name must not pass for the header, nor the rows above it for titles."""
    delimiter, names, count = header
    remedy = "If there is no header, name the columns, as in --header text,label."
    usable = usable_names(names, options)
    below = [cells for line in head[count:] if not is_header(cells := _cells(line, delimiter), names)]
    for column, name in enumerate(names):
        is_value = any(cells[column : column + 1] == [name] for cells in below)
        if name and is_value and name not in usable and not is_row_id(name):
            raise DataError(f"this line may be a row, as {name!r} stands below it too", remedy, source.place(count))
    width = len(list(filter(None, names)))
    filled = [len(list(filter(str.strip, _cells(line, delimiter)))) for line in head[: count - 1]]
    if 0 in filled and _count_known(names, options) >= min(width, 2):  # Titles, set apart by an empty row.
        return
    for number, (line, size) in enumerate(zip(head, filled, strict=False), 1):
        is_prose = _is_spaced(line, delimiter) and not _is_spaced(head[count - 1], delimiter)
        if size >= min(width, 2) and not is_prose and not line.startswith("sep="):
            cause = f"this line looks like a row, but only line {count} looks like a header: {brief(names)}"
            raise DataError(cause, f"{remedy} If it is a title, delete it.", source.place(number))


def is_header(cells: Iterable[str], names: Iterable[str]) -> bool:
    """Files that were joined keep their headers, and their BOMs."""
    return [name for cell in cells if (name := cell.strip('\ufeff "'))] == list(filter(None, names))


def _count_known(names: list[str], options: ReadOptions) -> int:
    """How much a line looks like a header. An id's name counts only beside another known one."""
    known = len(usable_names(names, options))
    return known + sum(is_row_id(name) for name in names if name) if known else 0


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line.rstrip("\n")], delimiter=delimiter), [])


def _has_quoting(source: Input, options: ReadOptions, skipped: int, width: int) -> bool:
    """Spreadsheets quote cells between tabs; GLUE and most scripts never do, so their quotes are text."""
    with open_bytes(source.path, source.name, options.encoding) as (stream, _):
        lines = text_lines(stream, source.name)
        header = list(itertools.islice(lines, skipped))
        if header and header[-1].startswith('"'):
            return True
        with contextlib.suppress(csv.Error):
            return _shows_quoting(lines, width, source, skipped)
    return False


def _shows_quoting(lines: Iterable[str], width: int, source: Input, skipped: int) -> bool:
    taken: list[str] = []

    def noting_each() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    rows = csv.reader(noting_each(), delimiter="\t", strict=True)
    is_shown = False
    first_quoted_line = 0
    for cells in rows:
        raw, text = "".join(taken), "".join(cells)
        taken.clear()
        if '"' not in raw:
            continue
        if len(cells) != width or raw.count('"') < 2 * text.count('"') + 2:  # A quote that no writer would leave so.
            return False
        physical = raw.splitlines()
        if len(physical) > 1 and all(line.count("\t") == width - 1 for line in physical):
            return False  # Whole rows, between two stray quotes.
        is_shown |= any(character in text for character in '"\t\n')
        first_quoted_line = first_quoted_line or skipped + rows.line_num
    if first_quoted_line and not is_shown:
        remedy = "Say which with --no-quoting (they are text) or --quoting (they only wrap the cell)."
        cause = "the quotes around a cell may or may not be part of its text"
        raise DataError(cause, remedy, source.place(first_quoted_line))
    return is_shown
