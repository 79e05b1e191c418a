"""What a drafter is given and what it returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

UNDECIDED = -1


class Guess(NamedTuple):
    """One drafted column."""

    token: Tensor  # [batch]
    confidence: Tensor  # [batch], from 0 to 1; it only steers the length of the draft
    probs: Tensor | None = None  # [batch, vocab], what `token` was drawn from; None for a one-hot draft
    broken: Tensor | None = None  # [], whether the draft's logits were not numbers


# The sampler's draw: (ids, logits) to a guess.
Draw = Callable[[Tensor, Tensor], Guess]


@dataclass
class Proposal:
    """A round's draft as it grows.

    Rows move in lock-step. One that is ahead has tokens decided beyond `start`, which take the place of guesses.
    """

    ids: Tensor  # [batch, start + length]: the committed tokens, then the drafted ones
    start: int
    rows: Sequence[Sequence[int]]  # each row's committed and decided tokens
    ahead: list[int]  # how many columns from `start` on each row needs no guess for
    decided: Tensor | None = None  # [batch, columns]: those tokens, then UNDECIDED; None if no row is ahead
    guesses: list[Guess] = field(default_factory=list)
    alarms: list[Tensor] = field(default_factory=list)  # each `Guess.broken`, those of guesses cut away too

    @property
    def length(self) -> int:
        return len(self.guesses)

    @property
    def tokens(self) -> Tensor:
        return self.ids[:, self.start :]

    def add(self, guess: Guess) -> None:
        token = guess.token.to(self.ids.device, non_blocking=guess.token.is_cpu)
        if self.decided is not None:
            token = overrule(token, self.decided[:, self.length])
        self.ids = torch.cat([self.ids, token[:, None].to(self.ids.dtype)], 1)
        self.guesses.append(guess)
        self.alarms += [] if guess.broken is None else [guess.broken]

    def cut(self, length: int) -> None:
        self.ids = self.ids[:, : self.start + length]
        del self.guesses[length:]


def overrule(tokens: Tensor, decided: Tensor) -> Tensor:
    return torch.where(decided == UNDECIDED, tokens, decided)


class Drafter(Protocol):
    """A source of guesses, made for one call.

    Whatever it guesses, the output is exact, provided that `Guess.probs` is what the token was drawn from.
    """

    def start(self, ids: Tensor) -> None:
        """Read the prompt. This is skipped when drafting is unlikely to pay, and `propose` may still follow."""

    def propose(self, proposal: Proposal) -> Guess | None:
        """The column after `proposal.ids`, or None to end this round's draft."""

    def rewind(self, length: int) -> None:
        """The round is over: only the first `length` columns of its `proposal.ids` stand."""
