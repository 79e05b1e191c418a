"""Printing one reply as it comes, coloured by where each token came from."""

from typing import Any, TextIO

from ...stats import Origin
from ..bench.stopwatch import Stopwatch
from ..text.escaping import printable
from ..text.pieces import Pieces

_GREEN, _RED, _BLUE = 32, 31, 34
_COLOURS: dict[Origin, int] = {"accepted": _GREEN, "recovered": _RED, "bonus": _BLUE}


def painted(text: str, origin: Origin) -> str:
    return f"\x1b[{_COLOURS[origin]}m{text}\x1b[0m"


def legend() -> str:
    return " ".join(painted(origin, origin) for origin in _COLOURS)


class Printer(Stopwatch):
    def __init__(self, tokenizer: Any, out: TextIO, *, colour: bool) -> None:
        self._pieces = Pieces(tokenizer)
        self._out = out
        self._colour = colour
        self._origin: Origin = "bonus"
        super().__init__()

    def put_origins(self, origins: list[Origin]) -> None:
        self._origin = origins[0]

    def arrived(self, tokens: list[int]) -> None:
        for token in tokens:
            self._print(self._pieces.add(token))

    def end(self) -> None:
        self._print(self._pieces.flush())
        if self.tokens:
            print(file=self._out, flush=True)

    def _print(self, text: str) -> None:
        if self._colour or self._out.isatty():  # a file or a program gets the very text
            text = printable(text)
        if text:
            print(painted(text, self._origin) if self._colour else text, end="", file=self._out, flush=True)
