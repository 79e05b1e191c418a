"""The kinds of step in a pass, and how a worker finds what a step reads.

    Step            other, extra         groups     width        Also
    ADD             the addend                                   `number` scales it, as for SCALE
    NORMALISE                                                    `weights`, and `number` is the epsilon
    ROTATE          cosines, sines
    STORE           the values                                   `cache`
    ACTIVATE        the gates                       of a gate
    DOTS, MULTIPLY                       matrices   of a result  `weights`, `storage`
    ATTEND                               KV heads                `cache`, `window`, `cap`, and `number` is the scale
    RECUR           betas, decays        key heads  of a value   `cache`, `weights`, and `window` counts the taps

The steps for experts have their number in `groups`, and that of each token's in `count`.
"""

from typing import Any

from .compiling import helper
from .intrinsics import record_at
from .jobs import CACHE, INTEGER, PLACE, STEP

# Those before MULTIPLY take each token by itself.
COPY, ADD, SCALE, CLIP, NORMALISE, ROTATE, STORE, ACTIVATE, DOTS, ROUTE, COMBINE = range(11)
MULTIPLY, ATTEND, RECUR, SORT, MULTIPLY_EACH = range(11, 16)

# How a norm applies its weight: to rounded values, in float32, or added to one. The last also subtracts the mean.
AFTER_ROUNDING, IN_FLOAT32, PLUS_ONE, CENTRED = range(4)
SILU, GELU, SIGMOID, UNROUNDED_SILU = range(4)  # the GELU is that by tanh

STEP_BYTES = STEP.itemsize
_CACHE_BYTES, _PLACE_BYTES, _INTEGER_BYTES = CACHE.itemsize, PLACE.itemsize, INTEGER.itemsize


@helper
def integer(address: int, index: int) -> int:
    return record_at(INTEGER, address + index * _INTEGER_BYTES).value


@helper
def at(whole: Any, operand: Any, token: int, part: int) -> int:
    return integer(whole.buffers, operand.buffer) + token * operand.stride + operand.offset + part * operand.gap


@helper
def cache_of(whole: Any, step: Any) -> Any:
    return record_at(CACHE, whole.caches + step.cache * _CACHE_BYTES)


@helper
def place_of(whole: Any, token: int) -> Any:
    return record_at(PLACE, whole.places + token * _PLACE_BYTES)


@helper
def row_and_slot(whole: Any, cache: Any, token: int) -> tuple[int, int]:
    where = place_of(whole, token)
    return where.row, where.position - integer(cache.firsts, where.row)
