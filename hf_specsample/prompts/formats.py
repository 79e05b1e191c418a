"""Text, JSON and CSV files as people save them. Each reader yields (line number, record)."""

import codecs
import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .records import PROMPT_COLUMNS, fold, missing_column, wanted_columns

Records = Iterator[tuple[int, Any]]

_MARKS = [  # UTF-32 first: its little-endian mark begins with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]
_GAP = re.compile(r"[\s,\ufeff]*")  # files joined with `cat` keep each one's byte order mark
_DELIMITERS = ("\x1f", ",", ";", "\t", "|")  # the first never occurs: a single column keeps its commas
_TITLE_ROWS = 20


class BrokenLine(ValueError):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


def decode(path: Path) -> str:
    data = path.read_bytes()
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and data.count(0) > len(data) // 4:
        encoding = "utf-16-le" if data[1::2].count(0) > data[::2].count(0) else "utf-16-be"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        # Legacy code pages cannot be told apart, and a wrong guess would garble the prompts silently.
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise BrokenLine(line, f"this is not {encoding.upper()} text. Save the file as UTF-8") from None
    text = re.sub(r"\r*\n|\r", "\n", text.lstrip("\ufeff").rstrip("\x1a"))
    if "\0" in text:
        raise BrokenLine(text.count("\n", 0, text.index("\0")) + 1, "this is not text. Save the file as UTF-8")
    return text


def text_records(text: str, column: str | None) -> Records:
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.lstrip("\ufeff").strip():
            yield number, {"text": line}


def json_records(text: str, column: str | None) -> Records:
    """JSON Lines, one array, or an object around one array, whatever the file's suffix says."""
    values = list(_json_values(text, 0, len(text)))
    if len(values) == 1:
        line, start, value = values[0]
        if isinstance(value, list) and not any(_is_message(item) for item in value):
            values = list(_json_values(text, start + 1, text.rindex("]")))
        elif isinstance(value, dict) and not any(fold(key) in wanted_columns(column) for key in value):
            lists = [item for item in value.values() if isinstance(item, list)]
            values = [(line, start, item) for item in lists[0]] if len(lists) == 1 else values
        elif isinstance(value, dict) and (rows := _rows_of_columns(value, column)):
            values = [(line, start, row) for row in rows]
    for line, _, value in values:
        yield line, value


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and ({"role", "content"} <= value.keys() or {"from", "value"} <= value.keys())


def _rows_of_columns(table: dict[str, Any], column: str | None) -> list[dict[str, Any]]:
    """{"prompt": ["a", "b"]} is two prompts, where {"turns": ["a", "b"]} is one."""
    name = next(key for key in table if fold(key) in wanted_columns(column))
    cells = table[name]
    if isinstance(cells, dict) and not _is_message(cells):  # pandas' default: a dict of rows for each column
        parts = {key: value for key, value in table.items() if isinstance(value, dict)}
        return [{key: value.get(row) for key, value in parts.items()} for row in cells]
    if fold(name) in PROMPT_COLUMNS[2:] or not isinstance(cells, list) or any(map(_is_message, cells)):
        return []
    columns = {key: value for key, value in table.items() if isinstance(value, list) and len(value) == len(cells)}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _json_values(text: str, position: int, end: int) -> Iterator[tuple[int, int, Any]]:
    decoder, line, counted = json.JSONDecoder(), 1, 0
    while (gap := _GAP.match(text, position)) and (start := gap.end()) < end:
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # A cut record is only noticed on the next line; an indented document is wrong where the parser says.
            indented = text[start] == "[" or text[start + 1 : start + 2] == "\n"
            raise BrokenLine(error.lineno if indented else line, f"invalid JSON ({error.msg})") from None
        yield line, start, value


def table_records(text: str, column: str | None) -> Records:
    lines = text.split("\n")
    skipped, delimiter, header = _find_header(lines, column)
    names = [fold(name) for name in header if name.strip()]
    for name in wanted_columns(column):
        if names.count(name) > 1:
            raise BrokenLine(skipped, f"two columns are called {name!r}. Rename one")
    limit = csv.field_size_limit(max(len(text), 1))
    reader = csv.reader(
        io.StringIO("\n".join(lines[skipped:])), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    rows, line = [], skipped + 1
    try:
        for row in reader:
            if any(cell.strip() for cell in row[len(header) :]):
                raise BrokenLine(line, f"{len(row)} cells under {len(header)} columns. Quote text with {delimiter!r}")
            cells = [cell.strip() for cell in row] + [""] * (len(header) - len(row))
            if any(cells) and cells != [name.strip() for name in header]:  # joined files repeat their header
                rows.append((line, dict(zip((name.strip() for name in header), cells, strict=False))))
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise BrokenLine(line, f"broken quoting ({error})") from None
    finally:
        csv.field_size_limit(limit)
    yield from rows


def _find_header(lines: list[str], column: str | None) -> tuple[int, str, list[str]]:
    """The first row that names a prompt column: its line, its delimiter and its cells."""
    filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip()][:_TITLE_ROWS]
    found = []
    for number, line in filled:
        splits = [(delimiter, _cells(line, delimiter)) for delimiter in _DELIMITERS]
        if named := [split for split in splits if set(map(fold, split[1])) & set(wanted_columns(column))]:
            delimiter, cells = max(named, key=lambda split: len(split[1]))
            above = _cells(lines[number - 2], delimiter) if number > 1 else []
            # Under a row as full as itself it is data, such as "text" in a column of types.
            if not 1 < sum(map(bool, cells)) <= sum(map(bool, above)):
                found.append((number, delimiter, cells))
    if not found:
        number, line = filled[0]
        raise BrokenLine(number, missing_column(max((_cells(line, mark) for mark in _DELIMITERS), key=len), column))
    # "Prompt" alone is a title if a wider header comes next.
    number, _, cells = found[0]
    titled = len(found) > 1 and sum(map(bool, cells)) == 1 and not "".join(lines[number : found[1][0] - 1]).strip(",; ")
    return found[1] if titled else found[0]


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
