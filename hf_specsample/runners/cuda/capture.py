"""Capturing a function over fixed buffers as a graph. Only `record` needs a GPU."""

import contextlib
import os
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ...memory import lock
from .. import compat

SWITCH = "HF_SPECSAMPLE_GRAPHS"
DEVICE_TYPES = {"cuda"}

# It reads tensors that never move, and may run again on the same values. A replay returns the same tensors each time.
Step = Callable[[], tuple[Tensor, ...]]

_WARM_UPS = 2


class Unfit(Exception):
    """A step cannot be captured, or its graph is no use."""


def is_for(device_type: str) -> bool:
    return device_type in DEVICE_TYPES


def is_on(device: torch.device) -> bool:
    return is_for(device.type) and os.environ.get(SWITCH) != "0"


def captured(step: Step, device: torch.device) -> Step:
    """`step` as a graph. The caller checks its results."""
    # A capture that fails halfway can leave CUDA's generator unusable, so the known causes are looked for first.
    with compat.watching_operations(_refuse_the_host):
        step()
    return record(step, device)


def record(step: Step, device: torch.device) -> Step:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with lock(), torch.cuda.stream(stream):  # our other threads may not draw random numbers meanwhile
        for _ in range(_WARM_UPS):
            step()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            outputs = step()
    torch.cuda.current_stream(device).wait_stream(stream)

    def replay() -> tuple[Tensor, ...]:
        graph.replay()
        return outputs

    return replay


def queue(device: torch.device) -> object:
    """The stream on which this thread's work for `device` runs in order."""
    return torch.cuda.current_stream(device) if device.type == "cuda" else device


@contextlib.contextmanager
def plain_modes(device: torch.device) -> Iterator[None]:
    """Buffers and graphs outlast the call, so they must not depend on the caller's autocast or inference mode."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


def _refuse_the_host(operation: Callable[..., object], tensors: list[Tensor]) -> None:
    if compat.involves_the_host(operation, tensors):
        raise Unfit(f"a step passes values between the host and the device ({operation})")
