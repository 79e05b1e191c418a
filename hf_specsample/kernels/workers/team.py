"""Sharing a pass among threads. The leader offers each job in a team's record, which helpers watch until the pass ends.

Workers share their job out by tickets, so the leader never waits for a helper that has not come. A barrier after each
job would, and for a whole time slice if another program had that helper's core.
"""

import functools
from typing import Any

from numba import types

from .compiling import compiled, helper
from .emitter import I64, Emitter
from .intrinsics import INT, call, operation, record_at, take_ticket
from .jobs import TEAM

_OFFER, _INSIDE, _IS_OVER = (TEAM.fields[name][1] for name in ("offer", "inside", "is_over"))  # type: ignore[index]
_PATIENCE = 1 << 15  # looks, of about a nanosecond, before a thread lets another have its core


@functools.cache
def team_worker() -> Any:
    return compiled(_join)


@helper
def lead(address: int, worker: int, job: int) -> None:
    team = record_at(TEAM, address)
    team.worker, team.job = worker, job
    team.offers += 1
    _add(address + _OFFER, team.offers)
    call(worker, job)
    _add(address + _OFFER, -team.offers)
    looks = 0
    while _read(address + _INSIDE):
        looks = _wait(team, looks)


def _join(address: int) -> None:
    """The first thread to come leads."""
    team, taken, looks = record_at(TEAM, address), 0, 0
    if not take_ticket(address):
        call(team.leader, team.whole)
        _add(address + _IS_OVER, 1)
    while not _read(address + _IS_OVER):
        offer, looks = _read(address + _OFFER), _wait(team, looks)
        if offer and offer != taken:
            _add(address + _INSIDE, 1)
            if _read(address + _OFFER) == offer:  # or the leader has moved on without seeing us
                call(team.worker, team.job)
            _add(address + _INSIDE, -1)
            taken, looks = offer, 0


@helper
def _wait(team: Any, looks: int) -> int:
    if looks >= _PATIENCE:
        call(team.give_way, 0)
    return looks + 1


@operation(types.void, INT, INT)
def _add(emit: Emitter, address: Any, amount: Any) -> None:
    emit.builder.atomic_rmw("add", emit.builder.inttoptr(address, I64.as_pointer()), amount, "seq_cst")


@operation(INT, INT)
def _read(emit: Emitter, address: Any) -> Any:
    return emit.builder.load_atomic(emit.builder.inttoptr(address, I64.as_pointer()), "seq_cst", 8)
