"""Capturing a function over fixed buffers as a graph. Only `record` needs a GPU."""

import contextlib
import gc
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ...memory import lock
from ...notices import Unfit
from .. import compat

SWITCH = "HF_SPECSAMPLE_GRAPHS"
DEVICE_TYPES = {"cuda"}

# It reads tensors that never move, and may run again on the same values. A replay returns the same tensors each time.
Step = Callable[[], tuple[Tensor, ...]]

count = 0  # of captures so far. A round in which it goes up says nothing of what rounds cost.


class MemoryPool:
    """For graphs that never run at the same time."""

    handle: Any = None
    stream: Any = None  # memory is only used again on the stream that it was first taken on


def is_for(device_type: str) -> bool:
    return device_type in DEVICE_TYPES


def is_on(device: torch.device) -> bool:
    return is_for(device.type) and os.environ.get(SWITCH) != "0"


def require_no_host(step: Step) -> None:
    """A graph would freeze what the host reads or supplies."""

    def refuse(operation: Callable[..., object], tensors: list[Tensor]) -> None:
        if compat.involves_the_host(operation, tensors):
            raise Unfit(f"a pass moves values between the host and the device ({operation})")

    with compat.watching_operations(refuse):
        step()


def captured(step: Step, device: torch.device, pool: MemoryPool) -> Step:
    """`step` as a graph. The caller checks its results."""
    global count
    count += 1

    def afresh() -> tuple[Tensor, ...]:
        torch.clear_autocast_cache()  # or the graph would read weights that were cast before it
        return step()

    return record(afresh, device, pool)


def record(step: Step, device: torch.device, pool: MemoryPool) -> Step:
    graph = torch.cuda.CUDAGraph()
    with lock(), torch.cuda.device(device):  # a process captures one graph at a time
        if pool.handle is None:
            torch.cuda.empty_cache()  # a capture can neither use cached blocks nor free them
            pool.handle, pool.stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        pool.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(pool.stream):
            step()  # libraries set themselves up for a stream on first use
            pool.stream.synchronize()
            with _own_workspace(), _no_collection():
                with _other_generator():
                    graph.capture_begin(pool.handle, capture_error_mode="thread_local")
                try:
                    outputs = step()
                finally:
                    _end(graph, pool)
        torch.cuda.current_stream().wait_stream(pool.stream)

    def replay() -> tuple[Tensor, ...]:
        graph.replay()
        return outputs

    return replay


def _end(graph: torch.cuda.CUDAGraph, pool: MemoryPool) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        compat.leave_graph_pool(pool.handle)
        raise


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """To free another graph meanwhile would spoil the capture."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextlib.contextmanager
def _own_workspace() -> Iterator[None]:
    """cuBLAS's goes into the graph's pool. One that belongs to the stream is freed with any graph of that stream."""
    compat.clear_cublas_workspaces()
    try:
        yield
    finally:
        compat.clear_cublas_workspaces()


@contextlib.contextmanager
def _other_generator() -> Iterator[None]:
    """A capture claims the default generator's state, and would make other threads' draws raise. Ours draw nothing."""
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    own, spare = generator.graphsafe_get_state(), generator.clone_state()
    spare.seed()
    generator.graphsafe_set_state(spare)
    try:
        yield
    finally:
        generator.graphsafe_set_state(own)
