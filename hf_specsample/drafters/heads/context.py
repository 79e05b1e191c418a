"""What a head knows of the text. It lives as long as the target's KV cache, which holds no hidden states."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...runners.batch import Held

MASKED = -1  # in a remembered text, in place of padding


@dataclass
class Context:
    """Columns are those of the target's cache. The head's stores hold those from `first` up to `start`."""

    first: int
    start: int
    held: list[Held] = field(default_factory=list)  # the stores, once there are any
    unread: list[Tensor] = field(default_factory=list)  # the joined taps from `start` on, each [batch, n, width]
    text: Tensor | None = None  # [batch, end + 1], as it stood at the end of a call

    @property
    def end(self) -> int:
        return self.start + sum(states.shape[1] for states in self.unread)

    def states(self) -> Tensor:
        """[batch, end - start, width]."""
        if len(self.unread) > 1:
            self.unread = [torch.cat(self.unread, 1)]
        return self.unread[0]

    def mark_read(self, count: int) -> None:
        """The head's stores have gained `count` columns."""
        states = self.states()
        self.unread = [states[:, count:].clone()] if count < states.shape[1] else []
        self.start += count

    def resume(self, length: int, text: Tensor) -> bool:
        """Go on from a target's cache of `length` columns. `text` is their end, as far as the new call gives it.

        False if this is of another text, or lacks some of the columns, as after a turn without the head.
        """
        if self.text is None or len(text) != len(self.text) or not self.first < length <= self.end:
            return False
        if not torch.equal(self.text[:, length - text.shape[1] : length].to(text), text):
            return False
        # The last entry that stays may be paired with the old text's next token, which costs a little acceptance.
        self.start = min(self.start, length)
        self.unread = [self.states()[:, : length - self.start]] if self.unread else []
        return True
