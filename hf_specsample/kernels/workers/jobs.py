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
# With `is_eager` it rounds as transformers' eager attention does, and keeps the scores within `cap` unless that is 0.
ATTENTION = _job_layout(
    "output numbers batch tokens heads kv_heads size value_size is_eager",
    scale=np.float64,
    cap=np.float64,
    queries=VIEW,
    keys=VIEW,
    values=VIEW,
    sight=SIGHT,
)

# What a step reads or writes for each token: parts of `numbers`, `gap` bytes apart, in one of a pass's buffers.
OPERAND = _layout("buffer stride offset gap numbers")

# One step of a pass, over `count` parts of `size` numbers each. steps.py says what the other fields hold.
STEP = _layout(
    "kind mode size count weights storage width groups window cache worker prompt_worker",
    number=np.float64,
    cap=np.float64,
    result=OPERAND,
    source=OPERAND,
    other=OPERAND,
    extra=OPERAND,
)

# A layer's keys and values. `firsts` has an INTEGER for each row: the position of the token in its first slot.
# A delta-net layer has the tensors of runners/recurrence.py in `keys`, `values` and `states`, with rings of `slots`.
CACHE = _layout("firsts slots", keys=VIEW, values=VIEW, states=VIEW)
INTEGER = _layout("value")

# Where a token of a pass belongs. The tokens of a row lie together, in order.
PLACE = _layout("row position")

# There are `count` `steps`, `tokens` `places`, and an INTEGER in `buffers` for the address of each.
# The two workers are C functions.
PASS = _job_layout("team token_worker series_worker steps count caches buffers tokens places is_prompt")

# Of a `whole` pass: `count` steps from the one at `step` for each token, or that one for `count` tokens from `first`.
PART = _job_layout("whole step first count")

# `count` PRODUCT `jobs` for one `worker`.
SERIES = _job_layout("worker jobs count")

# `offer` is the number of the job on offer, or 0. `offers` counts them, and `inside` the helpers that are at work.
# `leader` is the worker for the `whole` pass, and `give_way` a C function that yields the core.
TEAM = _job_layout("leader whole give_way offer offers worker job is_over", apart=(np.uint8, LINE), inside=np.int64)
