"""The text of tokens that come one at a time."""

import functools
from collections.abc import Sequence
from typing import Any


class Pieces:
    """Each token's share of the text. A character split across tokens goes to the one that completes it."""

    def __init__(self, tokenizer: Any, before: Sequence[int] = ()) -> None:
        """`before` ends the text that these tokens continue. It decides whether they begin with a space."""
        self._decode = functools.partial(tokenizer.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        self._before = list(before)
        self._held: list[int] = []

    def add(self, token: int) -> str:
        self._held.append(token)
        piece = self.rest()
        if not piece or piece.endswith("\N{REPLACEMENT CHARACTER}"):
            return ""
        self._before, self._held = self._held, []
        return piece

    def rest(self) -> str:
        """What is still held back, such as half a character at the end."""
        before, whole = self._decode(self._before), self._decode(self._before + self._held)
        # A stray byte can change how earlier ones decode.
        return whole[len(before) :] if whole.startswith(before) else self._decode(self._held)
