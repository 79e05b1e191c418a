"""One round's draft."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..runners.devices import upload
from ..runners.texts import Excerpt

UNDECIDED = -1


@dataclass(kw_only=True)
class Draft(Excerpt):
    """It starts empty. The planner says how long it should be, and a drafter fills it."""

    vocab: int  # the target's
    wanted: np.ndarray  # [rows, room], where a row needs a guess
    # In lock-step, [rows, room + 1]: the tokens that rows have already, and UNDECIDED. None if they have none.
    decided: Tensor | None = None
    stops: Sequence[int] = ()  # the tokens that end a reply
    planned: int = 0  # the length that is expected to pay best
    judge: Callable[["Draft"], bool] | None = None  # the planner's second thoughts, after each column
    guesses: Tensor | None = None  # [rows, n], at its next columns, which `judge` may leave for a cascade
    drafter: str = ""  # the name of whoever filled it
    confidence: Any = None  # [rows, length], once it has a column
    probs: list[Tensor | None] = field(default_factory=list)  # [rows, vocab] a column; None for a token not drawn
    broken: Tensor | None = None  # [], whether the logits behind some column were not numbers

    @property
    def room(self) -> int:
        """The most columns that it may have."""
        return self.wanted.shape[1]

    def wants_more(self) -> bool:
        """Ask once before each column. At a tuned length this reads the last one's confidence from the device."""
        return self.length < self.planned if self.judge is None else self.length < self.room and self.judge(self)

    def fork(self) -> "Draft":
        """The same so far, for another drafter to go on with."""
        return replace(self, probs=list(self.probs), judge=None, guesses=None, broken=None)

    def has_ended(self) -> bool:
        """Whether it ends every row. A model is often sure of what follows its reply, and would draft on."""
        if not len(self.stops) or not self.tokens.is_cpu:  # elsewhere, to look would wait for the device
            return False
        has_end = np.isin(self.tokens.numpy(), self.stops).any(1)
        return bool(has_end.any() and (has_end | ~self.wanted.any(1)).all())

    def add(self, tokens: Tensor, confidence: Tensor) -> None:
        """Append columns of `tokens` with the `confidence` in each, both [rows, n]; those without room are dropped.

        Confidence runs from 0, for a row with no guess, to 1. It only steers the length of the draft.
        """
        space = self.room - self.length
        tokens = upload(tokens[:, :space].clamp(0, self.vocab - 1).long(), self.tokens.device)
        self.add_drawn(tokens, confidence[:, :space].float().expand(tokens.shape), None)

    def add_drawn(self, tokens: Tensor, confidence: Tensor, probs: Tensor | None) -> None:
        """For the sampler, whose `tokens` fit, and were drawn from `probs`."""
        if self.decided is not None:
            tokens = overrule(tokens, self.decided[:, self.length : self.length + tokens.shape[1]])
        earlier = [] if self.confidence is None else [upload(self.confidence, confidence.device)]
        # Nothing changes before the last step that can raise, so a drafter's error leaves a whole draft.
        self.tokens, self.confidence = torch.cat([self.tokens, tokens], 1), torch.cat([*earlier, confidence], 1)
        self.probs += [probs] * tokens.shape[1]

    def cut(self, lengths: np.ndarray | int) -> None:
        """To one length, or to one for each row."""
        length = min(int(np.max(lengths)), self.length)
        self.cuts = None if np.all(np.greater_equal(lengths, length)) else np.minimum(lengths, length)
        self.tokens, self.confidence = self.tokens[:, :length], self.confidence[:, :length] if length else None
        del self.probs[length:]


def overrule(tokens: Tensor, decided: Tensor) -> Tensor:
    return torch.where(decided == UNDECIDED, tokens, decided)
