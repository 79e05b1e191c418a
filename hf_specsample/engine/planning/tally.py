"""How often each drafter has run for a model, and the warning for a head that is almost never accepted."""

from collections import defaultdict
from dataclasses import dataclass

from torch import nn

from ...drafters.base import Drafter
from ...memory import lock, memory_of
from ...notices import warn_once

_KEY = "tallies"
_ENOUGH_DRAFTS = 48
_HOPELESS = 0.05  # accepted tokens a draft; a head that fits its target has one or more


@dataclass
class Tally:
    drafts: int = 0
    accepted: float = 0.0  # for each row


def add_call(target: nn.Module, draft: nn.Module | None, tallies: dict[Drafter, Tally], *, warns: bool = True) -> None:
    """Move a call's `tallies` into the totals. A tuned length drops a bad head in silence, so the user is told."""
    for drafter, tally in tallies.items():
        with lock():
            known = memory_of(target).experience.setdefault(target if draft is None else draft, {})
            total = known.setdefault(_KEY, defaultdict(Tally))[drafter.name]
            total.drafts += tally.drafts
            total.accepted += tally.accepted
            tally.drafts, tally.accepted = 0, 0.0
        is_head = bool(drafter.taps)
        if warns and is_head and total.drafts >= _ENOUGH_DRAFTS and total.accepted < _HOPELESS * total.drafts:
            warn_once(
                target,
                f"hf_specsample: {drafter.name} is almost never accepted, so it saves no time. "
                "It may have been trained for another target, revision or chat template, "
                "an adapter or quantisation may have changed the hidden states that it reads, "
                "or its config may name the wrong layers.",
            )


def drafts_so_far(target: nn.Module) -> int:
    """By all of its drafters that are not free."""
    with lock():
        by_draft = [known.get(_KEY, {}) for known in memory_of(target).experience.values()]
        return sum(tally.drafts for tallies in by_draft for tally in tallies.values())
