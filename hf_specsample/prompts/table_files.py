"""CSV and TSV files, as spreadsheets save them."""

import csv
import io
from typing import NamedTuple

from .messages import fold
from .records import missing_column, wanted_columns
from .text_files import BrokenLine, Records

_DELIMITERS = ("\x1f", ",", ";", "\t", "|")  # the first never occurs: a single column keeps its commas
_MOST_TITLE_ROWS = 20
_LONGEST_HEADER = 10_000  # characters


class _Header(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]


def table_records(text: str, column: str | None) -> Records:
    lines = text.split("\n")
    header = _find_header(lines, column)
    folded = [fold(name) for name in header.cells if name.strip()]
    for name in wanted_columns(column):
        if folded.count(name) > 1:
            raise BrokenLine(header.line, f"two columns are called {name!r}. Rename one")
    limit = csv.field_size_limit(max(len(text), 1))
    try:
        records = list(_rows("\n".join(lines[header.line :]), header))
    finally:
        csv.field_size_limit(limit)
    yield from records


def _rows(body: str, header: _Header) -> Records:
    names = [name.strip() for name in header.cells]
    reader = csv.reader(io.StringIO(body), delimiter=header.delimiter, skipinitialspace=True, strict=True)
    line = header.line + 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells[len(names) :]):
                advice = f"Quote text with {header.delimiter!r}"
                raise BrokenLine(line, f"{len(cells)} cells under {len(names)} columns. {advice}")
            cells += [""] * (len(names) - len(cells))
            if any(cells) and cells != names:  # joined files repeat their header
                yield line, dict(zip(names, cells, strict=False))
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise BrokenLine(line, f"broken quoting ({error})") from None


def _find_header(lines: list[str], column: str | None) -> _Header:
    """The first row that names a prompt column."""
    filled = [number for number, line in enumerate(lines, 1) if line.strip()][:_MOST_TITLE_ROWS]
    found = [header for number in filled if (header := _as_header(lines, number, column))]
    if not found:
        cells = max((_cells(lines[filled[0] - 1], delimiter) for delimiter in _DELIMITERS), key=len)
        raise BrokenLine(filled[0], missing_column(cells, column))
    first, *later = found
    # "Prompt" alone is a title if another header comes next.
    if later and _filled(first.cells) == 1:
        between = "".join(lines[first.line : later[0].line - 1])
        if not between.strip(",; "):
            return later[0]
    return first


def _as_header(lines: list[str], number: int, column: str | None) -> _Header | None:
    wanted = set(wanted_columns(column))
    readings = [_Header(number, delimiter, _cells(lines[number - 1], delimiter)) for delimiter in _DELIMITERS]
    named = [header for header in readings if wanted.intersection(map(fold, header.cells))]
    if not named:
        return None
    header = max(named, key=lambda header: len(header.cells))
    above = _cells(lines[number - 2], header.delimiter) if number > 1 else []
    # Under a row as full as itself it is data, such as "text" in a column of types.
    return None if 1 < _filled(header.cells) <= _filled(above) else header


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:_LONGEST_HEADER]], delimiter=delimiter, skipinitialspace=True), [])


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))
