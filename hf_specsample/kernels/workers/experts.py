"""A mixture of experts around its products: choosing experts, grouping the tokens by them, and adding up the results.

The experts' numbers and the tokens' places are kept as float32, which holds them exactly.
"""

from typing import Any

import numpy as np

from .compiling import helper
from .emitter import FLOAT32, LANES
from .intrinsics import read, write
from .steps import at
from .vectors import copy, load, rounded, spread, store


@helper
def route(whole: Any, step: Any, token: int) -> None:
    """From the logits in `source` to the likeliest experts in `other`, and their shares in `result`."""
    numbers, logits = step.source.numbers, at(whole, step.source, token, 0)
    chosen, shares = at(whole, step.other, token, 0), at(whole, step.result, token, 0)
    scores, best = np.empty(step.groups, np.float32), np.empty(step.count, np.float32)
    for expert in range(step.groups):
        scores[expert] = read(numbers, logits, expert)
    largest = scores.max()
    mass = np.float32(0) if step.mode else np.exp(scores - largest).sum()
    for rank in range(step.count):
        expert = int(scores.argmax())
        best[rank], scores[expert] = np.exp(scores[expert] - largest), -np.inf
        write(FLOAT32, chosen, rank, expert)
    for rank in range(step.count):
        scale = read(numbers, step.weights, int(read(FLOAT32, chosen, rank))) if step.weights else np.float32(1)
        write(step.result.numbers, shares, rank, best[rank] / (best.sum() if step.mode else mass) * scale)


@helper
def count_tokens(whole: Any, step: Any) -> Any:
    """For each expert, from the choices in `other`."""
    counts = np.zeros(step.groups, np.int64)
    for token in range(whole.tokens):
        for rank in range(step.count):
            counts[int(read(FLOAT32, at(whole, step.other, token, 0), rank))] += 1
    return counts


@helper
def sort_tokens(whole: Any, step: Any) -> None:
    """Copy each token once for each of its experts, in the experts' order. `extra` gets the places."""
    counts = count_tokens(whole, step)
    free = counts.cumsum() - counts
    for token in range(whole.tokens):
        for rank in range(step.count):
            expert = int(read(FLOAT32, at(whole, step.other, token, 0), rank))
            home = at(whole, step.result, 0, free[expert])
            copy(step.source.numbers, at(whole, step.source, token, 0), home, step.size)
            write(FLOAT32, at(whole, step.extra, token, 0), rank, free[expert])
            free[expert] += 1


@helper
def combine(whole: Any, step: Any, token: int) -> None:
    """The sum of a token's results, which lie at the places in `extra`, times their shares in `other`."""
    numbers, share_numbers = step.source.numbers, step.other.numbers
    shares, places = at(whole, step.other, token, 0), at(whole, step.extra, token, 0)
    for index in range(0, step.size, LANES):
        total = spread(0)
        for rank in range(step.count):
            value = load(numbers, at(whole, step.source, 0, int(read(FLOAT32, places, rank))), index)
            total = total + rounded(share_numbers, value * spread(read(share_numbers, shares, rank)))
        store(numbers, at(whole, step.result, token, 0), index, total)
