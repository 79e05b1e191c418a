"""JSON Lines, one array, an object around one array, or an object of columns, whatever the file's suffix says."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from .messages import fold
from .records import CHAT_COLUMNS, TOO_DEEP, wanted_columns
from .text_files import BYTE_ORDER_MARK, BrokenLine, Records

_BETWEEN_VALUES = re.compile(rf"[\s,{BYTE_ORDER_MARK}]*")
_BETWEEN_MEMBERS = re.compile(r"[\s,:]*")


class _Node(NamedTuple):
    """A value, and where it stands in the text."""

    value: Any
    line: int
    start: int
    end: int


def json_records(text: str, column: str | None) -> Records:
    nodes = list(_nodes(text, 0, len(text), _BETWEEN_VALUES))
    records = _records_inside(text, nodes[0], column) if len(nodes) == 1 else None
    yield from _as_records(nodes) if records is None else records


def _records_inside(text: str, document: _Node, column: str | None) -> list[tuple[int, Any]] | None:
    """None if the document is itself one record."""
    if isinstance(document.value, list) and not any(map(_is_message, document.value)):
        return _as_records(_items(text, document))
    if not isinstance(document.value, dict):
        return None
    members = _members(text, document)
    if names := [name for name in members if fold(name) in wanted_columns(column)]:
        return _rows_of_columns(text, members, names[0]) or None
    arrays = [member for member in members.values() if isinstance(member.value, list)]
    return _as_records(_items(text, arrays[0])) if len(arrays) == 1 else None


def _rows_of_columns(text: str, members: dict[str, _Node], name: str) -> list[tuple[int, Any]]:
    """{"prompt": ["a", "b"]} is two prompts, where {"turns": ["a", "b"]} is one."""
    prompts = members[name].value
    table = {key: member.value for key, member in members.items()}
    if isinstance(prompts, dict) and not _is_message(prompts):  # pandas' default: a dict of rows for each column
        columns = {key: cells for key, cells in table.items() if isinstance(cells, dict)}
        rows = _members(text, members[name]).items()
        return [(node.line, {key: cells.get(row) for key, cells in columns.items()}) for row, node in rows]
    if fold(name) in CHAT_COLUMNS or not isinstance(prompts, list) or any(map(_is_message, prompts)):
        return []
    arrays = {key: cells for key, cells in table.items() if isinstance(cells, list) and len(cells) == len(prompts)}
    items = enumerate(_items(text, members[name]))
    return [(node.line, {key: cells[row] for key, cells in arrays.items()}) for row, node in items]


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and ({"role", "content"} <= value.keys() or {"from", "value"} <= value.keys())


def _as_records(nodes: list[_Node]) -> list[tuple[int, Any]]:
    return [(node.line, node.value) for node in nodes]


def _items(text: str, parent: _Node) -> list[_Node]:
    """Of an array. Those of an object are its keys and values in turn."""
    return list(_nodes(text, parent.start + 1, parent.end - 1, _BETWEEN_MEMBERS))


def _members(text: str, parent: _Node) -> dict[str, _Node]:
    items = _items(text, parent)
    return {key.value: member for key, member in zip(items[::2], items[1::2], strict=True)}


def _nodes(text: str, position: int, end: int, gap: re.Pattern[str]) -> Iterator[_Node]:
    line, counted = 1, 0
    while (skipped := gap.match(text, position)) and (start := skipped.end()) < end:
        line += text.count("\n", counted, start)
        counted = start
        value, position = _value_at(text, start, line)
        yield _Node(value, line, start, position)


def _value_at(text: str, start: int, line: int) -> tuple[Any, int]:
    """The value, and where it ends."""
    try:
        return json.JSONDecoder().raw_decode(text, start)
    except json.JSONDecodeError as error:
        # A cut record is only noticed on the next line; an indented document is wrong where the parser says.
        indented = text[start] == "[" or text.startswith("\n", start + 1)
        raise BrokenLine(error.lineno if indented else line, f"invalid JSON ({error.msg})") from None
    except ValueError:  # Python's limit on the digits of an integer
        raise BrokenLine(line, "a number is too long to read") from None
    except RecursionError:
        raise BrokenLine(line, TOO_DEEP) from None
