"""Keeping foreign text inert, in a terminal and in Markdown."""

import re

_CONTROLS = r"\x00-\x08\x0b-\x1f\x7f-\x9f"  # all but the tab and the newline
_REORDERING = r"\u202a-\u202e\u2066-\u2069"  # these can make a line read as another
_SURROGATES = r"\ud800-\udfff"  # no encoding can write them
_UNPRINTABLE = re.compile(f"[{_CONTROLS}{_REORDERING}{_SURROGATES}]")


def printable(text: str) -> str:
    """`text` with nothing in it that could steer a terminal."""
    return _UNPRINTABLE.sub("\N{REPLACEMENT CHARACTER}", text.replace("\r", ""))


def one_line(text: str) -> str:
    """`printable`, and unable to pose as a line of its own."""
    return printable(" ".join(text.split()))


def code_span(text: str) -> str:
    """`text` as Markdown code. Only a run of backticks as long as the opening one can end that."""
    text = one_line(text)
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * (longest_run + 1)
    gap = " " if longest_run else ""
    return f"{fence}{gap}{text}{gap}{fence}"
