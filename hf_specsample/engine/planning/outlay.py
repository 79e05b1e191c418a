"""How much is still to be written, and whether that repays making the 4-bit copy."""

import statistics
from typing import Any

import numpy as np

from ...drafters.base import Outlay
from ...drafters.draft import Draft
from .appraisal import Appraisal

USUAL_REPLY = 128  # tokens; a reply that can end at any time is expected to go on for this, and its length so far
_TRUST = 3  # for a long wait, no more than so many times its length so far

# What is expected of a copy that has yet to be measured.
_CHANCE = 0.93
_STEP = 0.3  # plain passes
_SHARE_ADDED = 0.3  # of the lesser gain, the copy's or the other drafters', which a cascade adds to the greater
_LEAST_GAIN = 1.1


def tokens_to_come(draft: Draft, *, is_wary: bool = False) -> float:
    """For a row, on average."""
    return statistics.fmean(_to_come(text, is_wary) for text in draft.texts)


def repays_outlay(outlay: Outlay, draft: Draft, appraisal: Appraisal) -> bool:
    """A first reply must repay the copy by itself, out of what it adds to the other drafters.

    After that more replies are likely, so it is enough that it would have been repaid by all of them so far.
    """
    plain = appraisal.plain
    alone = plain / (plain - appraisal.seconds_saved(np.full(draft.wanted.shape, _CHANCE), _STEP * plain))
    speed = appraisal.rate * plain  # like the others, in tokens for each plain pass
    with_copy = max(speed, alone) + _SHARE_ADDED * (min(speed, alone) - 1)
    tokens = tokens_to_come(draft, is_wary=True)
    if outlay.written:
        tokens += outlay.written + statistics.fmean(len(text.tokens) - text.prompt for text in draft.texts)
    saved = tokens * (1 / speed - 1 / with_copy)
    return with_copy > _LEAST_GAIN * speed and saved >= outlay.passes + outlay.seconds / plain


def _to_come(reply: Any, is_wary: bool) -> int:
    ending, written = reply.rows.ending, len(reply.tokens) - reply.prompt
    left = ending.max_length - len(reply.tokens)
    if ending.padding is None:  # only its length ends it
        return left
    return min(left, USUAL_REPLY + written, _TRUST * written if is_wary else left)
