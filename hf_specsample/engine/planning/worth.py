"""What a draft is worth, in tokens.

Over many rounds, tokens per second are highest if each round maximises its expected tokens less its seconds priced
at that best rate. So a token is drafted if it is expected to yield more than its time would yield elsewhere.
Arrays "by length" have an entry for each draft length from 0.
"""

import numpy as np


def reach(chances: np.ndarray, needs_guess: np.ndarray, *, rows_run_ahead: bool) -> np.ndarray:
    """For each column, the chance that the whole batch gets past it, from each row's `chances`, [batch, room]."""
    by_row = np.where(needs_guess, chances, 1.0).cumprod(1)
    return by_row.min(0) if rows_run_ahead else by_row.prod(0)


def by_length(gains: np.ndarray, step_price: float, width_prices: np.ndarray) -> np.ndarray:
    """The tokens that the columns are expected to add, `gains`, less the price of drafting and of scoring them."""
    return np.append(0.0, (gains - step_price).cumsum()) - width_prices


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
    """For each token written, at the best length, against plain passes. `pass_seconds` is by length."""
    tokens = 1 + np.append(0.0, gains.cumsum())
    seconds = pass_seconds + step_seconds * np.arange(len(pass_seconds))
    return float(pass_seconds[0] - (seconds / tokens).min())
