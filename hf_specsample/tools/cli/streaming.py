"""Printing one reply as it comes, coloured by where each token came from."""

import os
import sys
from typing import Any

from ...stats import Origin
from ..bench.modes import Mode
from ..bench.timing import Arrival, Run, time_call
from ..text.escaping import one_line, printable
from ..text.pieces import Pieces

_GREEN, _RED, _BLUE = 32, 31, 34
_COLOURS: dict[Origin, int] = {"accepted": _GREEN, "recovered": _RED, "bonus": _BLUE}


def stream(target: Any, mode: Mode, request: dict[str, Any], seed: int, tokenizer: Any, color: str) -> Run:
    """Print the reply, and then its stats."""
    has_colour = color == "always" or (color == "auto" and sys.stdout.isatty() and not os.getenv("NO_COLOR"))
    pieces = Pieces(tokenizer)
    origins: list[Origin] = []

    def show(text: str) -> None:
        if has_colour or sys.stdout.isatty():  # a file or a program gets the very text
            text = printable(text)
        print(_painted(text, origins[-1]) if text and has_colour else text, end="", flush=True)

    def listen(arrival: Arrival) -> None:
        origins.append(arrival.origin or "bonus")
        show("".join(map(pieces.add, arrival.tokens)))

    try:
        reply = time_call(target, mode, request, seed, listen)
    finally:
        if origins:
            show(pieces.rest())
            print(flush=True)
    legend = " ".join(_painted(origin, origin) for origin in _COLOURS)
    print(f"\n{legend}" if has_colour else "")
    speed = f"{reply.tokens_per_second:.1f} tokens/s; " if reply.decode_tokens else ""
    print(one_line(f"{speed}{reply.stats}"), flush=True)
    return reply


def _painted(text: str, origin: Origin) -> str:
    return f"\x1b[{_COLOURS[origin]}m{text}\x1b[0m"
