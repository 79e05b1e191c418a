"""The records that workers read. Fields are integers or addresses unless they say otherwise; address 0 is "none"."""

from typing import Any

import numpy as np

from .emitter import LINE


def _layout(integers: str, **others: Any) -> np.dtype:
    return np.dtype([*((name, np.int64) for name in integers.split()), *others.items()], align=True)


def _job_layout(integers: str, **others: Any) -> np.dtype:
    """A job begins with its counter of tickets, in a cache line of its own, as all threads write to it."""
    fields = _layout(f"threads {integers}", **others)
    named = [(name, fields[name]) for name in fields.names or ()]
    return np.dtype([("ticket", np.int64), ("gap", np.uint8, LINE - 8), *named], align=True)


def record(layout: np.dtype, **fields: Any) -> np.ndarray:
    """An array of one record, with 0 in the fields that are not given."""
    array = np.zeros(1, layout)
    fill(array, **fields)
    return array


def fill(array: np.ndarray, **fields: Any) -> None:
    for name, value in fields.items():
        array[name] = value


# weight: [width, depth]. bias: [width]. scale: [width] float32, for weights of 8 or 4 bits.
MATRIX = _layout("weight bias scale width")

# inputs: [rows, depth]. output: [rows, width], the outputs of `count` `matrices` side by side.
# `storage` is the weights', and `numbers` that of the inputs, biases and output.
PRODUCT = _job_layout("matrices count storage inputs output numbers rows width depth")

# source: [width, depth] `numbers`, to be multiplied by `factors`, [depth] float32, and rounded into the 4-bit `matrix`.
ROUNDING = _job_layout("source numbers depth factors", matrix=MATRIX)

# A tensor of [batch, heads, tokens, n] whose last axis is contiguous: its address, and its strides in bytes.
VIEW = _layout("address row head token")

# Which of `length` keys a query sees. Token t sees those before t + `reach`, of these the last `window` if that is
# not 0, and of these the ones that `mask` allows.
SIGHT = _layout("length reach window", mask=VIEW)

# output: [batch, tokens, heads, value_size].
ATTENTION = _job_layout(
    "output numbers batch tokens heads kv_heads size value_size",
    scale=np.float64,
    queries=VIEW,
    keys=VIEW,
    values=VIEW,
    sight=SIGHT,
)

NORM = _layout("weight", epsilon=np.float64)

# A Llama-family layer. `matrices` has seven: query, key, value, output, gate, up and down.
# With an `embedding_norm` it is EAGLE-3's: the first three read a normed embedding and then the normed state, which
# with `keeps_normed` also replaces the residual stream.
LAYER = _layout(
    "matrices hidden inner heads kv_heads size window rotates keeps_normed",
    scale=np.float64,
    input_norm=NORM,
    embedding_norm=NORM,
    mlp_norm=NORM,
    query_norm=NORM,
    key_norm=NORM,
)

# A layer's keys and values. `firsts` has an INTEGER for each row: the position of the token in its first slot.
CACHE = _layout("firsts", keys=VIEW, values=VIEW)
INTEGER = _layout("value")

# Where a token of a pass belongs. The tokens of a row lie together, in order.
PLACE = _layout("row position")

# inputs, embeddings and states (the result): [tokens, hidden]. cosines and sines: [tokens, size].
# There are `count` `layers` and `caches`, and `tokens` `places`.
# `launcher` and the three workers are C functions. Without a launcher, `team` shares the work.
PASS = _job_layout(
    "launcher team product_worker attention_worker token_worker "
    "layers caches count storage numbers tokens places inputs embeddings states cosines sines"
)

# One `stage` of one layer of a `whole` pass, for each token. It reads `source` and writes `result`.
TOKENS = _job_layout("stage whole layer cache source result")

# `offer` is the number of the job on offer, or 0. `offers` counts them, and `inside` the helpers that are at work.
TEAM = _layout("offer offers worker job inside is_over")
