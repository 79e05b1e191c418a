"""One round's draft."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ..runners.devices import upload

UNDECIDED = -1


@dataclass
class Draft:
    """It starts empty, from `Rows.draft`. The planner says how long it should be, and a drafter fills it."""

    ids: Tensor  # [batch, start + length]: the committed tokens, then the draft's
    start: int
    vocab: int  # the target's
    open: np.ndarray  # [batch, room], whether a row needs a guess there; elsewhere its token is already decided
    decided: Tensor | None = None  # [batch, room + 1], those tokens and UNDECIDED; None if all rows need guesses
    planned: int = 0  # the length that is expected to pay best
    judge: Callable[["Draft"], bool] | None = None  # the planner's second thoughts, after each column
    probs: list[Tensor | None] = field(default_factory=list)  # [batch, vocab] a column; None for a token not drawn
    confidence: list[Tensor] = field(default_factory=list)  # [batch] a column
    broken: Tensor | None = None  # [], whether the logits behind some column were not numbers

    @property
    def length(self) -> int:
        return self.ids.shape[1] - self.start

    @property
    def room(self) -> int:
        """The most columns that it may have."""
        return self.open.shape[1]

    @property
    def tokens(self) -> Tensor:
        return self.ids[:, self.start :]

    def wants_more(self) -> bool:
        """Ask once before each column. At a tuned length this reads the last one's confidence from the device."""
        return self.length < self.planned if self.judge is None else self.length < self.room and self.judge(self)

    def add(self, tokens: Tensor, confidence: Tensor, probs: Tensor | None = None) -> None:
        """Append columns of `tokens` with the `confidence` in each, both [batch, n]; those without room are dropped.

        Confidence runs from 0, for a row with no guess, to 1. It only steers the length of the draft.
        """
        space = self.room - self.length
        tokens = upload(tokens[:, :space], self.ids.device).clamp(0, self.vocab - 1)
        if self.decided is not None:
            tokens = overrule(tokens, self.decided[:, self.length : self.length + tokens.shape[1]])
        columns = confidence[:, :space].float().expand(tokens.shape).unbind(1)
        # Nothing changes before the last step that can raise, so a drafter's error leaves a whole draft.
        self.ids = torch.cat([self.ids, tokens.to(self.ids.dtype)], 1)
        self.probs += [probs] * len(columns)
        self.confidence += columns

    def cut(self, length: int) -> None:
        self.ids = self.ids[:, : self.start + length]
        del self.probs[length:]
        del self.confidence[length:]


def overrule(tokens: Tensor, decided: Tensor) -> Tensor:
    return torch.where(decided == UNDECIDED, tokens, decided)
