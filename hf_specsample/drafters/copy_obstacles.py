"""Why a target cannot be its own draft."""

import importlib.util
from collections.abc import Sequence
from typing import Any

import torch
import transformers as tf

from .. import notices
from ..config import SpeculativeConfig
from ..kernels.faults import loading
from ..memory import memory_of
from ..runners import caches, compat
from ..runners.base import Prepared
from ..runners.cuda import capture, four_bits
from ..runners.devices import free_bytes
from ..runners.projections import Projection, projections_of, share_of_step
from ..runners.ranks import Ranks

NAME = "the 4-bit copy"
_LEAST_SHARE = 0.5  # of a step's weights; with less, a draft step would cost nearly a pass


def is_on_card(model: tf.PreTrainedModel) -> bool:
    return capture.is_for(compat.input_device(model).type)


def is_made(model: Any, device: torch.device | None = None) -> bool:
    """Anywhere, or on that `device`."""
    copy = memory_of(model).copies.get(4)
    return copy is not None and device in (None, copy.device)


def layers_of(model: tf.PreTrainedModel) -> list[Projection]:
    """Those that its copy holds."""
    return projections_of(model, on_card=is_on_card(model))


def size_of(layers: Sequence[Projection], *, on_card: bool = False) -> int:
    """The bytes of a copy that `in_model` allows."""
    if on_card:
        return four_bits.size_of(layers)
    with loading():
        from ..kernels import int4

    return int4.size_of([layer.shape for layer in layers])


def in_model(model: tf.PreTrainedModel, layers: list[Projection], *, on_card: bool = False) -> str | None:
    """Wherever its weights are kept. It may have none yet."""
    if on_card and not importlib.util.find_spec("bitsandbytes"):
        return f"{NAME} needs bitsandbytes on a GPU; `pip install bitsandbytes`"
    if getattr(model.config, "quantization_config", None):
        return f"{NAME} is made from unquantised weights, and the target's are quantised already"
    if Ranks(model).sharded:
        return f"{NAME} needs whole weights, and the target's are sharded over ranks"
    if share_of_step(model, layers) < _LEAST_SHARE:
        return f"{NAME} holds only Linear, Conv1D and expert layers, and most of the target's weights are in others"
    return None if on_card else _in_kernels(model)


def _in_kernels(model: tf.PreTrainedModel) -> str | None:
    try:
        with loading():
            from ..kernels.tensors import NUMBERS
    except ImportError:
        return f"{NAME} needs the CPU kernels; install the `cpu` extra, or `pip install numba`"
    except Exception as error:
        return notices.survived(f"{NAME}'s kernels", error)
    return None if model.dtype in NUMBERS else f"{NAME} has no kernel for {model.dtype} on this CPU"


def in_target(model: tf.PreTrainedModel) -> str | None:
    layers, on_card = layers_of(model), is_on_card(model)
    if reason := in_model(model, layers, on_card=on_card):
        return reason
    device, *others = {compat.compute_device(layer.module) for layer in layers}
    if others or not (on_card or device.type == "cpu"):
        return f"{NAME} runs only on a CPU or on one CUDA GPU, and the target computes on {device}"
    if on_card and not any(compat.has_offloaded_weights(layer.module) for layer in layers):
        return f"{NAME} pays on a GPU only for a target that is offloaded from it; use a smaller model or a head"
    if not is_made(model, device) and (size := size_of(layers, on_card=on_card)) > free_bytes(device):
        return f"{NAME} needs {size / 1e6:,.0f} MB, which is more than the memory that is free"
    return (reason := memory_of(model).no_room) and f"{NAME} {reason}"


def in_call(call: Prepared, config: SpeculativeConfig) -> str | None:
    if not config.fast_kernels and not is_on_card(call.model):
        return f"{NAME} needs the CPU kernels, and fast_kernels is False"
    if not call.kwargs.get("use_cache", True):
        return f"{NAME} drafts on the target's KV cache, and use_cache is False"
    return in_cache(compat.cache_in(call.kwargs))


def in_cache(cache: object) -> str | None:
    if others := sorted(kind.__name__ for kind in caches.kinds(cache) - compat.APPENDING_CACHE_LAYERS):
        return f"{NAME} could not take its tokens back out of a cache with a {others[0]}"
    return None
