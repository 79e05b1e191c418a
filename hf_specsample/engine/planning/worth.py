"""What a draft is worth, in tokens.

Over many rounds, tokens per second are highest if each round maximises its expected tokens less its seconds priced
at that best rate. So a token is drafted if it is expected to yield more than its time would yield elsewhere.
Arrays "by length" have an entry for each draft length from 0.
"""

from typing import NamedTuple

import numpy as np

_SAFE_LEAD = 4.0  # tokens; a row that is so far ahead is seldom the last to end
_LEAST_URGENCY = 0.2  # its tokens still save their own arithmetic, and the rows behind it may end early


class Options(NamedTuple):
    """The passes that could score a draft. Axis 0 is the number of columns drafted, and axis 1 a way to cut those."""

    gains: np.ndarray  # the tokens that a row is expected to gain, on average
    tokens: np.ndarray  # in the pass


def reach(chances: np.ndarray, wanted: np.ndarray, *, rows_run_ahead: bool) -> np.ndarray:
    """For each column, the chance that a batch in lock-step gets past it, from each row's `chances`, [rows, room]."""
    by_row = np.where(wanted, chances, 1.0).cumprod(1)
    return by_row.min(0) if rows_run_ahead else by_row.prod(0)


def whole_columns(gains: np.ndarray, tokens: np.ndarray) -> Options:
    """Where all rows have one length. `gains` is by column, and `tokens` by length."""
    return Options(np.append(0.0, gains.cumsum())[:, None], tokens[:, None])


def surest_first(reaches: np.ndarray) -> tuple[Options, np.ndarray]:
    """Where each row has its own length. `reaches`, [rows, room], is the chance that a row gets past a column.

    Cut n keeps what has been drafted of the n surest guesses. Also returns the row of each of those.
    """
    rows, room = reaches.shape
    order = np.argsort(-reaches, axis=None, kind="stable")
    order = order[reaches.flat[order] > 0]
    is_drafted = np.pad(order % room < np.arange(room + 1)[:, None], ((0, 0), (1, 0)))
    gains = (is_drafted * np.append(0.0, reaches.flat[order])).cumsum(1) / rows
    return Options(gains, rows + is_drafted.cumsum(1)), order // room


def urgency(lengths: np.ndarray) -> np.ndarray:
    """[rows, 1], what a token is worth to each row of those `lengths`, where all wait for the last. Its mean is 1."""
    weights = _LEAST_URGENCY + np.exp((lengths.min() - lengths) / _SAFE_LEAD)
    return (weights / weights.mean())[:, None]


def left_for_next(gains: np.ndarray, pass_price: float, width_prices: np.ndarray) -> np.ndarray:
    """By length, the worth to the next round of what a free draft leaves over.

    That round pays for its wide pass only if the draft has held, so a doubtful one is tried in part first.
    """
    totals = gains.cumsum()
    lengths = np.arange(len(gains))
    # Axis 0 is this round's length, and so the column of its bonus token; axis 1 is the next round's length.
    gained = totals[np.minimum(lengths[:, None] + lengths, lengths[-1])] - totals[:, None]
    worth = gained + gains[:, None] * (1 - pass_price - width_prices[lengths])
    return np.append(worth.max(1).clip(0), 0.0)


def seconds_saved(gains: np.ndarray, step_seconds: float, pass_seconds: np.ndarray) -> float:
    """For each token written, at the best of some `Options` with those `gains`, against plain passes."""
    seconds = pass_seconds + step_seconds * np.arange(len(pass_seconds))[:, None]
    return float(pass_seconds[0, 0] - (seconds / (1 + gains)).min())
