"""Why a target cannot be its own draft."""

from collections.abc import Sequence

import psutil
import transformers as tf

from .. import notices
from ..config import SpeculativeConfig
from ..kernels.faults import loading
from ..memory import memory_of
from ..runners import caches, compat
from ..runners.base import Prepared
from ..runners.cpu.projections import Projection, projections_of, share_of_step
from ..runners.ranks import Ranks

NAME = "the 4-bit copy"
_LEAST_SHARE = 0.5  # of a step's weights; with less, a draft step would cost nearly a pass


def size_of(layers: Sequence[Projection]) -> int:
    """The bytes of a copy that `in_model` allows."""
    with loading():
        from ..kernels import int4

    return int4.size_of([layer.shape for layer in layers])


def in_model(model: tf.PreTrainedModel, layers: list[Projection]) -> str | None:
    """Wherever it is placed. It may have no weights yet."""
    try:
        with loading():
            from ..kernels.tensors import NUMBERS
    except ImportError:
        return f"{NAME} needs the CPU kernels; install the `cpu` extra, or `pip install numba`"
    except Exception as error:
        return notices.survived(f"{NAME}'s kernels", error)
    if getattr(model.config, "quantization_config", None):
        return f"{NAME} is made from unquantised weights, and the target's are quantised already"
    if Ranks(model).sharded:
        return f"{NAME} needs whole weights, and the target's are sharded over ranks"
    if model.dtype not in NUMBERS:
        return f"{NAME} has no kernel for {model.dtype} on this CPU"
    if share_of_step(model, layers) < _LEAST_SHARE:
        return f"{NAME} holds only plain Linear and Conv1D layers, and most of the target's weights are in others"
    return None


def in_placement(model: tf.PreTrainedModel, layers: list[Projection]) -> str | None:
    """For a model that `in_model` allows."""
    if devices := {compat.compute_device(layer.module).type for layer in layers} - {"cpu"}:
        return f"{NAME} runs only on a CPU, and the target computes on {min(devices)}"
    memory = memory_of(model)
    if 4 not in memory.copies and (size := size_of(layers)) > psutil.virtual_memory().available:
        return f"{NAME} needs {size / 1e6:,.0f} MB, which is more than the memory that is free"
    return memory.no_room


def refuse(model: tf.PreTrainedModel, reason: str) -> None:
    """For good, as a memory plan has no room for it."""
    memory_of(model).no_room = f"{NAME} {reason}"


def why_not(call: Prepared, config: SpeculativeConfig) -> str | None:
    if not config.fast_kernels:
        return f"{NAME} needs the CPU kernels, and fast_kernels is False"
    if not call.kwargs.get("use_cache", True):
        return f"{NAME} drafts on the target's KV cache, and use_cache is False"
    model, layers = call.model, projections_of(call.model)
    return in_cache(compat.cache_in(call.kwargs)) or in_model(model, layers) or in_placement(model, layers)


def in_cache(cache: object) -> str | None:
    if others := sorted(kind.__name__ for kind in caches.kinds(cache) - compat.APPENDING_CACHE_LAYERS):
        return f"{NAME} could not take its tokens back out of a cache with a {others[0]}"
    return None
