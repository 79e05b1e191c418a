"""The worker that leads a pass: it goes through the steps, and starts the other workers for each."""

import functools
from typing import Any

import numpy as np

from . import steps
from .attention import place
from .compiling import compiled, helper
from .emitter import ITEM_BYTES
from .experts import count_tokens, sort_tokens
from .intrinsics import call, keep_alive, record_at, take_ticket
from .jobs import ATTENTION, PART, PASS, PRODUCT, SERIES, STEP
from .shares import MATRIX_BYTES
from .steps import STEP_BYTES, at, cache_of, place_of, row_and_slot
from .team import lead

_TOKENS_A_THREAD = 4  # fewer are done sooner than a thread is woken
_PRODUCT_BYTES = PRODUCT.itemsize


@functools.cache
def pass_worker() -> Any:
    """For the leader of a team."""
    return compiled(_run_steps)


@functools.cache
def series_worker() -> Any:
    return compiled(_run_series)


def _run_steps(address: int) -> None:
    whole = record_at(PASS, address)
    own, end = whole.steps, whole.steps + whole.count * STEP_BYTES
    while own < end:
        step, count = record_at(STEP, own), 1
        if step.kind == steps.MULTIPLY:
            jobs = np.zeros(1, PRODUCT)
            _fill_product(whole, step, jobs[0], 0, whole.tokens)
            _run(whole, _product_worker(whole, step), jobs, whole.threads)
        elif step.kind == steps.MULTIPLY_EACH:
            _multiply_each(whole, step)
        elif step.kind == steps.SORT:
            sort_tokens(whole, step)
        elif step.kind in (steps.ATTEND, steps.RECUR):
            _for_each_row(address, own)
        else:
            while own + count * STEP_BYTES < end and record_at(STEP, own + count * STEP_BYTES).kind < steps.MULTIPLY:
                count += 1
            is_long = whole.tokens >= _TOKENS_A_THREAD * whole.threads
            _run(whole, whole.token_worker, _part(address, own, 0, count), whole.threads if is_long else 1)
        own += count * STEP_BYTES
    take_ticket(address)


@helper
def _run(whole: Any, worker: int, jobs: Any, threads: int) -> None:
    jobs[0].threads = threads
    if threads > 1:
        lead(whole.team, worker, np.int64(jobs.ctypes.data))
    else:
        call(worker, np.int64(jobs.ctypes.data))
    if not jobs[0].ticket:
        raise MemoryError


@helper
def _part(whole: int, step: int, first: int, count: int) -> Any:
    jobs = np.zeros(1, PART)
    job = jobs[0]
    job.whole, job.step, job.first, job.count = whole, step, first, count
    return jobs


@helper
def _product_worker(whole: Any, step: Any) -> int:
    return step.prompt_worker if whole.is_prompt else step.worker


@helper
def _fill_product(whole: Any, step: Any, job: Any, first: int, rows: int) -> None:
    item = ITEM_BYTES[step.source.numbers]
    job.matrices, job.count, job.storage, job.numbers = step.weights, step.groups, step.storage, step.source.numbers
    job.inputs, job.depth, job.rows = at(whole, step.source, 0, 0) + first * step.size * item, step.size, rows
    job.output, job.width = at(whole, step.result, 0, 0) + first * step.width * item, step.width


@helper
def _multiply_each(whole: Any, step: Any) -> None:
    """A product for each chosen expert, over all its tokens, which `sort_tokens` has put side by side."""
    counts = count_tokens(whole, step)
    jobs, count, first = np.zeros(min(step.groups, whole.tokens * step.count), PRODUCT), 0, 0
    for expert in range(step.groups):
        if counts[expert]:
            job = jobs[count]
            _fill_product(whole, step, job, first, counts[expert])
            job.matrices, job.count, job.threads = step.weights + expert * MATRIX_BYTES, 1, whole.threads
            count, first = count + 1, first + counts[expert]
    series = np.zeros(1, SERIES)
    own = series[0]
    own.worker, own.jobs, own.count = _product_worker(whole, step), np.int64(jobs.ctypes.data), count
    _run(whole, whole.series_worker, series, whole.threads)
    for index in range(count):
        if not jobs[index].ticket:
            raise MemoryError
    keep_alive(jobs)


def _run_series(address: int) -> None:
    """A thread goes on to the next job without waiting for the others."""
    series = record_at(SERIES, address)
    for index in range(series.count):
        call(series.worker, series.jobs + index * _PRODUCT_BYTES)
    take_ticket(address)


@helper
def _for_each_row(address: int, own: int) -> None:
    """A job for each, as rows have their own lengths."""
    whole, step, first = record_at(PASS, address), record_at(STEP, own), 0
    while first < whole.tokens:
        end = first + 1
        while end < whole.tokens and place_of(whole, end).row == place_of(whole, first).row:
            end += 1
        if step.kind == steps.ATTEND:
            _attend(whole, step, first, end - first)
        else:
            _run(whole, step.worker, _part(address, own, first, end - first), whole.threads)
        first = end


@helper
def _attend(whole: Any, step: Any, first: int, tokens: int) -> None:
    jobs, cache = np.zeros(1, ATTENTION), cache_of(whole, step)
    job, (row, slot) = jobs[0], row_and_slot(whole, cache, first)
    job.numbers, job.batch, job.tokens = step.source.numbers, 1, tokens
    job.scale, job.cap, job.is_eager = step.number, step.cap, step.mode
    job.heads, job.kv_heads, job.size, job.value_size = step.count, step.groups, step.size, step.size
    job.queries.address = at(whole, step.source, first, 0)
    job.queries.head, job.queries.token = step.source.gap, step.source.stride
    job.keys, job.values = cache.keys, cache.values
    job.keys.address, job.values.address = place(cache.keys, row, 0, 0), place(cache.values, row, 0, 0)
    job.output = at(whole, step.result, first, 0)
    job.sight.length, job.sight.reach, job.sight.window = slot + tokens, slot + 1, step.window
    _run(whole, step.worker, jobs, whole.threads)
