"""Sharing a pass among threads where torch's OpenMP cannot be borrowed: on Windows, and after a fork.

The leader offers each job in a team's record, and helpers spin on that for as long as the pass lasts.
Workers share their job out by tickets, so the leader never waits for a helper that has not come.
"""

import functools
from typing import Any

from numba import types

from .compiling import compiled, helper
from .emitter import I64, Emitter
from .intrinsics import INT, launch, operation, record_at
from .jobs import TEAM

_OFFER, _INSIDE, _IS_OVER = (TEAM.fields[name][1] for name in ("offer", "inside", "is_over"))  # type: ignore[index]


@functools.cache
def helping_worker() -> Any:
    return compiled(_help)


@helper
def lead(address: int, worker: int, job: int) -> None:
    team = record_at(TEAM, address)
    team.worker, team.job = worker, job
    team.offers += 1
    _add(address + _OFFER, team.offers)
    launch(0, worker, job, 1)
    _add(address + _OFFER, -team.offers)
    while _read(address + _INSIDE):
        pass


def _help(address: int) -> None:
    team, taken = record_at(TEAM, address), 0
    while not _read(address + _IS_OVER):
        offer = _read(address + _OFFER)
        if offer and offer != taken:
            _add(address + _INSIDE, 1)
            if _read(address + _OFFER) == offer:  # or the leader has moved on without seeing us
                launch(0, team.worker, team.job, 1)
            _add(address + _INSIDE, -1)
            taken = offer


@operation(types.void, INT, INT)
def _add(emit: Emitter, address: Any, amount: Any) -> None:
    emit.builder.atomic_rmw("add", emit.builder.inttoptr(address, I64.as_pointer()), amount, "seq_cst")


@operation(INT, INT)
def _read(emit: Emitter, address: Any) -> Any:
    return emit.builder.load_atomic(emit.builder.inttoptr(address, I64.as_pointer()), "seq_cst", 8)
