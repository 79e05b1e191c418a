"""The one interface to a source of draft tokens."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from ..runners.base import Scored
from ..runners.texts import Text
from .draft import Draft


class Draw(Protocol):
    def __call__(self, draft: Draft, logits: Tensor, graphs: Any = None) -> None:
        """Add a column to `draft`, from `logits` of [rows, vocab]. `graphs` are those of the pass that gave them."""


# Is told, after a round on a runner that is not graphed, which runner that is.
OnEager = Callable[[str], None]


class Outlay(NamedTuple):
    """What it takes to make a drafter."""

    passes: float  # plain ones of the target
    seconds: float  # besides
    written: float  # the tokens of earlier replies that it could have drafted for


class Drafter(Protocol):
    """Made before the target reads the prompt. Leave slow work until `propose`, which may never come.

    Whatever it guesses, the output is exact, provided that tokens chosen at random come from a `Draw`.
    Rows come and go between rounds, so keep whatever you know of one by its `Text`. A subclass gets the defaults below.
    """

    name: str  # in warnings, as in "the draft failed", and as the key of its measured cost and acceptance
    taps: tuple[int, ...] = ()  # the target's hidden states that it reads, as indices into `hidden_states`
    tap_arguments: Mapping[str, Any] = {}  # what else the target's `forward` needs for those
    is_free: bool = False  # it takes no time, so it is asked every round, and may then be passed over
    is_standby: bool = False  # a free one that is asked only while no costly one can draft

    def propose(self, draft: Draft) -> None:
        """Fill the empty `draft`: a column at a time while `draft.wants_more()`, or `draft.planned` columns at once."""

    def observe(self, draft: Draft, scored: Scored) -> None:
        """Follows every pass of the target, whoever drafted. A text's columns before its `settled` hold."""
        return None

    def leave(self, text: Text) -> None:
        """The row has ended."""
        return None

    def backlog(self, texts: Sequence[Text]) -> float:
        """The reading that must come before its next draft, in tokens that the target reads in the same time."""
        return 0.0

    def needs_lock_step(self) -> bool:
        """Whether it drafts only for all rows at once, from one column. It is asked before a batch's first draft."""
        return False

    def is_ready(self, repays: Callable[[Outlay], bool]) -> bool:
        """Asked before each round. One that is dear to make waits until that `repays`."""
        return True

    def continues(self) -> bool:
        """Whether it can also add to a draft that another has begun, and so guess all through a cascade."""
        return False

    def checks_guesses(self) -> bool:
        """Whether it reads `draft.guesses`, and so can lead a cascade."""
        return False
