"""Streamers for one prompt: one times the tokens, the other prints them too."""

import time
from typing import Any, TextIO

from torch import Tensor

from ..stats import Origin

_COLOURS: dict[Origin, int] = {"accepted": 32, "recovered": 31, "bonus": 34}
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
# A model's text must not be able to steer the terminal.
_CONTROLS = {code: _INCOMPLETE for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"} | {13: ""}


def painted(text: str, origin: Origin) -> str:
    return f"\x1b[{_COLOURS[origin]}m{text}\x1b[0m"


def legend() -> str:
    return " ".join(painted(origin, origin) for origin in _COLOURS)


class Timer:
    def __init__(self) -> None:
        self.tokens: list[int] = []
        self._arrivals: list[float] = []
        self._has_prompt = False

    @property
    def speed(self) -> float | None:
        """Tokens a second after the first, whose time goes on reading the prompt. None if there was no other."""
        seconds = self._arrivals[-1] - self._arrivals[0] if self._arrivals else 0
        return (len(self.tokens) - 1) / seconds if seconds else None

    def put(self, tokens: Tensor) -> None:
        if self._has_prompt:
            self._arrivals.append(time.perf_counter())
            self.tokens += tokens.flatten().tolist()
        self._has_prompt = True

    def end(self) -> None:
        """There is nothing to flush."""


class Printer(Timer):
    def __init__(self, tokenizer: Any, out: TextIO, *, colour: bool) -> None:
        super().__init__()
        self._tokenizer, self._out, self._colour = tokenizer, out, colour
        self._origin: Origin = "bonus"
        # A token's text depends on the one before it, so the last piece printed is decoded again with the next.
        self._context = self._printed = 0

    def put_origins(self, origins: list[Origin]) -> None:
        self._origin = origins[0]

    def put(self, tokens: Tensor) -> None:
        super().put(tokens)
        if (text := self._unprinted()) and not text.endswith(_INCOMPLETE):
            self._print(text)

    def end(self) -> None:
        if text := self._unprinted():
            self._print(text)
        if self.tokens:
            print(file=self._out, flush=True)

    def _unprinted(self) -> str:
        known, whole = (
            self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for tokens in (self.tokens[self._context : self._printed], self.tokens[self._context :])
        )
        return whole[len(known) :]

    def _print(self, text: str) -> None:
        self._context, self._printed = self._printed, len(self.tokens)
        text = text.translate(_CONTROLS) if self._out.isatty() else text
        print(painted(text, self._origin) if self._colour else text, end="", file=self._out, flush=True)
