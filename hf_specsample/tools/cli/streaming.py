"""Printing one reply as it comes, coloured by where each token came from."""

from typing import Any, TextIO

from ...stats import Origin
from ..bench.timing import Arrival
from ..text.escaping import printable
from ..text.pieces import Pieces

_GREEN, _RED, _BLUE = 32, 31, 34
_COLOURS: dict[Origin, int] = {"accepted": _GREEN, "recovered": _RED, "bonus": _BLUE}


def painted(text: str, origin: Origin) -> str:
    return f"\x1b[{_COLOURS[origin]}m{text}\x1b[0m"


def legend() -> str:
    return " ".join(painted(origin, origin) for origin in _COLOURS)


class Printer:
    def __init__(self, tokenizer: Any, out: TextIO, *, colour: bool) -> None:
        self._pieces = Pieces(tokenizer)
        self._out = out
        self._colour = colour
        self._origin: Origin | None = None  # of the latest token

    def show(self, arrival: Arrival) -> None:
        self._origin = arrival.origin or "bonus"
        for token in arrival.tokens:
            self._print(self._pieces.add(token))

    def end(self) -> None:
        if self._origin is not None:
            self._print(self._pieces.rest())
            print(file=self._out, flush=True)

    def _print(self, text: str) -> None:
        if self._colour or self._out.isatty():  # a file or a program gets the very text
            text = printable(text)
        if text and self._colour and self._origin:
            text = painted(text, self._origin)
        print(text, end="", file=self._out, flush=True)
