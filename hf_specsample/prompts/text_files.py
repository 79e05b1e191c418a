"""From a file to text, and from there to records that know their line."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

Records = Iterator[tuple[int, Any]]  # each with its line number
Reader = Callable[[str, str | None], Records]  # takes the text, and the column that the user named

BYTE_ORDER_MARK = "\ufeff"  # files joined with `cat` keep each one's
_DOS_END_OF_FILE = "\x1a"
_LINE_END = re.compile(r"\r*\n|\r")


class BrokenLine(ValueError):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


def file_records(source: str, reader: Reader, column: str | None = None) -> Iterator[tuple[str, Any]]:
    """Each record, after its file and line."""
    try:
        text = _decoded(Path(source).expanduser().read_bytes())
        if text.strip():
            for line, record in reader(text, column):
                yield f"{source}, line {line}", record
    except BrokenLine as error:
        raise ValueError(f"{source}, {error}") from None
    except OSError as error:
        raise ValueError(f"{source}: {error.strerror}") from None


def text_records(text: str, column: str | None) -> Records:
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.lstrip(BYTE_ORDER_MARK).strip():
            yield number, {"text": line}


def _decoded(data: bytes) -> str:
    try:
        text = data.decode("utf-8")
    except UnicodeDecodeError as error:
        raise _not_text(data, error.start) from None
    if "\0" in text:  # valid UTF-8, but found only in UTF-16 and binary files
        raise _not_text(data, data.index(0))
    return _LINE_END.sub("\n", text.lstrip(BYTE_ORDER_MARK).rstrip(_DOS_END_OF_FILE))


def _not_text(data: bytes, position: int) -> BrokenLine:
    cause = f"this is not UTF-8 text (byte {data[position]:#04x})"
    advice = 'Save the file with the encoding UTF-8, which Excel calls "CSV UTF-8"'
    return BrokenLine(len(data[: position + 1].splitlines()), f"{cause}. {advice}")
