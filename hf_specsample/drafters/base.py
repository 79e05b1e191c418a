"""The one interface to a source of draft tokens."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from torch import Tensor

from ..runners.base import Scored
from .draft import Draft
from .rows import Rows

# The sampler's draw: it adds a column to the draft, from logits of [batch, vocab].
Draw = Callable[[Draft, Tensor], None]


class Drafter(Protocol):
    """Made for one call, before the target reads the prompt. Leave slow work until `propose`, which may never come.

    Whatever it guesses, the output is exact, provided that tokens chosen at random come from a `Draw`.
    A subclass gets the defaults below.
    """

    name: str  # in warnings, as in "the draft failed", and as the key of its measured cost and acceptance
    taps: tuple[int, ...] = ()  # the target's hidden states that it reads, as indices into `hidden_states`
    tap_arguments: Mapping[str, Any] = {}  # what else the target's `forward` needs for those
    is_free: bool = False  # it takes no time, so it is asked every round, and may then be passed over

    def propose(self, rows: Rows, draft: Draft) -> None:
        """Fill the empty `draft`: a column at a time while `draft.wants_more()`, or `draft.planned` columns at once."""

    def observe(self, rows: Rows, scored: Scored) -> None:
        """Follows every pass of the target, whoever drafted. Its columns before `rows.length - 1` stand."""
        return None

    def backlog(self, rows: Rows) -> float:
        """The reading that must come before its next draft, in tokens that the target reads in the same time."""
        return 0.0
