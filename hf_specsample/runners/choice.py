"""The one choice of a runner: the fastest that is exact for a model and a call."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import transformers as tf
from torch import nn

from ..kernels.faults import loading
from ..notices import Unfit, reason_of
from . import compat, obstacles
from .base import NO_TAPS, Prepared, Runner, Taps
from .check import SelfCheck
from .cpu import obstacles as cpu_obstacles
from .cuda import capture
from .cuda.runner import CudaRunner, why_not_captured
from .decoder import Decoder
from .modules import ModulesRunner, Network
from .probe import Open
from .store import KVStore


def on_cpu(model: tf.PreTrainedModel, store: KVStore) -> Runner:
    """`model` may be a view with rounded matrices."""

    def fuse() -> Runner:
        with loading():
            from .cpu.decoder import FusedDecoder
            from .cpu.runner import CpuRunner

        return CpuRunner(FusedDecoder(model), store)

    if reason := cpu_obstacles.in_family(model):
        raise Unfit(reason)
    return cpu_obstacles.fusing(fuse)


def int8_view(model: nn.Module) -> Any:
    """A draft or a head with rounded matrices, for the cpu runner."""

    def round_it() -> Any:
        with loading():
            from .cpu.rounding import rounded_model

        return rounded_model(model, bits=8).view

    return cpu_obstacles.fusing(round_it)


def on_modules(model: tf.PreTrainedModel, store: KVStore) -> Runner:
    return ModulesRunner(Decoder(model), store, compat.input_device(model))


def on_cuda(model: tf.PreTrainedModel, store: KVStore) -> Runner:
    return CudaRunner(Decoder(model), store, model)


class BackEnd(NamedTuple):
    name: str
    open: Open  # it raises `Unfit` for what only shows then
    is_for: Callable[[str], bool]  # a type of device
    obstacle: Callable[[Any], str | None]  # in a model
    checked_as: Open  # what the self-check runs


CUDA = BackEnd("cuda", on_cuda, capture.is_for, why_not_captured, on_modules)  # it checks each graph against that
CPU = BackEnd("cpu", on_cpu, "cpu".__eq__, cpu_obstacles.in_model, on_cpu)
MODULES = BackEnd("modules", on_modules, bool, lambda _: None, on_modules)
BACK_ENDS = CUDA, CPU, MODULES  # the fastest first


class Choice(NamedTuple):
    runner: Runner | None  # None for stock
    passed_over: str  # each faster one, and why, to follow the runner's name


def choose(
    call: Prepared,
    check: SelfCheck,
    inputs: Callable[[], tuple[Mapping[str, Any], np.ndarray]],
    store: Callable[[], KVStore],
    *,
    taps: Taps = NO_TAPS,
    length: int = 0,
    trust_hooks: bool = False,
    ruled_out: Mapping[str, str] = {},
) -> Choice:
    """`inputs` gives those of the next pass, and the mask up to its end. The text may reach `length`.

    `ruled_out` has the caller's own reasons, by a back end's name.
    """
    model = compat.base_model(call.model)
    candidates = [back_end for back_end in BACK_ENDS if back_end.is_for(compat.input_device(model).type)]
    reason = None if trust_hooks else obstacles.in_hooks(model)
    if reason := reason or obstacles.to_a_store(call, taps, length) or obstacles.in_inputs(model, *inputs()):
        return Choice(None, f"; not {' or '.join(back_end.name for back_end in candidates)}: {reason}")
    passed_over = ""
    for back_end in candidates:
        try:
            if reason := ruled_out.get(back_end.name) or back_end.obstacle(model):
                raise Unfit(reason)
            runner = back_end.open(model, store())
            if reason := check.of_back_end(back_end.checked_as, length):
                raise Unfit(reason)
            return Choice(runner, passed_over)
        except Exception as error:
            passed_over += f"; not {back_end.name}: {reason_of('opening it', error)}"
    return Choice(None, passed_over)


def for_a_head(network: Network, store: KVStore, head: nn.Module, *borrowed: nn.Module) -> tuple[Runner, str]:
    """A head's runner and those passed over. It needs no self-check, as our own code calls its layers."""
    device = compat.input_device(head)
    if not CUDA.is_for(device.type):
        return ModulesRunner(network, store, device), ""
    if reason := why_not_captured(head, *borrowed):
        return ModulesRunner(network, store, device), f"; not cuda: {reason}"
    return CudaRunner(network, store, head, *borrowed), ""
