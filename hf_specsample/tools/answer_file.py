"""The output of `generate --prompts`: JSON Lines that several processes append to, and that a later run continues."""

import base64
import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from .. import atomic
from ..distill.hashing import digest

FORMAT_VERSION = 1  # raise it when a field goes or changes its meaning
_OURS = "hf_specsample"
_START = f'{{"{_OURS}": {{'.encode()  # of every line, by which a half-written one is known
_DIGITS = 12
_OTHER = {
    "record": "other prompts",
    "model": "another model or --dtype",
    "settings": "other settings for sampling, length, the column or the chat template",
    "seed": "another --seed",
}

Line = dict[str, Any]


def mark(*values: Any) -> str:
    return digest(*values)[:_DIGITS]


class AnswerFile:
    """Every line says what made it, so the file needs no header and no companion."""

    def __init__(self, path: Path, records: Sequence[Any]) -> None:
        self._path = path.resolve()
        self._records = [_as_json(record if isinstance(record, Mapping) else {"prompt": record}) for record in records]
        self.marks: dict[str, Any] = {}  # what every reply must have been made with

    @contextlib.contextmanager
    def claimed(self, process: int) -> Iterator[None]:
        lock = self._lock(f".{process}")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise ValueError(f"another run is writing {self._path}") from None
        try:
            yield
        finally:
            lock.release()
            _remove(lock)

    def read(self) -> dict[int, Line]:
        """The whole lines, by index. Raises if any is not this run's. With no seed, this run takes theirs."""
        lines: dict[int, Line] = {}
        for number, text in enumerate(self._path.read_bytes().splitlines() if self._path.exists() else (), 1):
            try:
                line = json.loads(text)
                ours = line[_OURS]
                version, index = ours["version"], int(ours.get("index", 0))
            except (ValueError, LookupError, TypeError):
                if _START.startswith(text[: len(_START)].strip(b"\0 ")):  # a power cut may leave zeros
                    continue
                raise self._refusal(f"is not a file of answers (line {number})") from None
            if version != FORMAT_VERSION:
                raise self._refusal(f"has version {version} of the format, not {FORMAT_VERSION}")
            if not line.get("error"):  # a failed prompt is tried again, and may have been mended
                self.marks.setdefault("seed", ours.get("seed"))
                for name, value in self._marks_of(index).items():
                    if ours.get(name) != value:
                        raise self._refusal(f"came from {_OTHER[name]} (line {number})")
            lines[index] = line
        return lines

    def append(self, index: int, reply: str | None, finish_reason: str | None, error: str | None) -> None:
        fields = {"reply": reply, "finish_reason": finish_reason, "error": error}
        line = {_OURS: {"version": FORMAT_VERSION, "index": index, **self._marks_of(index)}}
        record = self._records[index]
        for name, value in record.items():
            if name in fields or name == _OURS:
                while (name := f"input_{name}") in record:
                    pass
            line[name] = value
        with atomic.naming(self._path), self._lock(), self._path.open("ab") as file:
            file.write(_encoded(line | fields))

    def replace(self, lines: Mapping[int, Line]) -> None:
        """In the order of the prompts. Call it only when no process has anything to append."""
        atomic.write({self._path: b"".join(_encoded(lines[index]) for index in sorted(lines))})
        _remove(self._lock())

    def _marks_of(self, index: int) -> dict[str, Any]:
        return {"record": mark(self._records[index : index + 1]), **dict(sorted(self.marks.items()))}

    def _lock(self, suffix: str = "") -> FileLock:
        return FileLock(self._path.with_name(f".{self._path.name}{suffix}.lock"))

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(f"{self._path} {reason}. Choose another --output, or start afresh with --overwrite")


def _remove(lock: FileLock) -> None:
    with contextlib.suppress(OSError):
        Path(lock.lock_file).unlink()


def _encoded(line: Line) -> bytes:
    return f"{json.dumps(line, ensure_ascii=False)}\n".encode(errors="backslashreplace")  # as JSON spells a surrogate


def _as_json(record: Mapping[Any, Any]) -> Line:
    def text(value: Any) -> str:
        return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)

    return json.loads(json.dumps(record, default=text), parse_constant=lambda name: None if name == "NaN" else name)
