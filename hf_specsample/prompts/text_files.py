"""From a file to text, and from there to records that know their line."""

import json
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
    encoding = json.detect_encoding(data)  # UTF-8, 16 or 32. Guessing at a legacy code page would garble silently.
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(encoding, "replace")
        raise _not_text(before, f"{error.encoding.upper()} text") from None
    text = _LINE_END.sub("\n", text.lstrip(BYTE_ORDER_MARK).rstrip(_DOS_END_OF_FILE))
    if "\0" in text:
        raise _not_text(text.partition("\0")[0], "text")
    return text


def _not_text(before: str, expected: str) -> BrokenLine:
    return BrokenLine(len(_LINE_END.findall(before)) + 1, f"this is not {expected}. Save the file as UTF-8")
