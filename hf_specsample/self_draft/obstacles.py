"""Why a target cannot be its own draft."""

from collections.abc import Sequence

import psutil
import transformers as tf

from .. import compat, notices
from ..config import SpeculativeConfig
from ..kernels.faults import kernel_module
from ..memory import memory_of
from ..models import caches
from ..models.ranks import Ranks
from ..models.target import Target
from .layers import Layer, share_of_step

NAME = "the 4-bit copy"
_LEAST_SHARE = 0.5  # of a step's weights; with less, a draft step would cost nearly a pass


def size_of(layers: Sequence[Layer]) -> int:
    """The bytes of a copy that `in_model` allows."""
    return kernel_module("int4").size_of([layer.shape for layer in layers])


def in_model(model: tf.PreTrainedModel, layers: list[Layer]) -> str | None:
    """Wherever it is placed. It may have no weights yet."""
    try:
        dtypes = kernel_module("tensors").NUMBERS
    except ImportError:
        return f"{NAME} needs the CPU kernels; install the `cpu` extra, or `pip install numba`"
    except Exception as error:
        return notices.survived(f"{NAME}'s kernels", error)
    if getattr(model.config, "quantization_config", None):
        return f"{NAME} is made from unquantised weights, and the target's are quantised already"
    if Ranks(model).sharded:
        return f"{NAME} needs whole weights, and the target's are sharded over ranks"
    if model.dtype not in dtypes:
        return f"{NAME} has no kernel for {model.dtype} on this CPU"
    if share_of_step(model, layers) < _LEAST_SHARE:
        return f"{NAME} holds only plain Linear and Conv1D layers, and most of the target's weights are in others"
    return None


def in_placement(model: tf.PreTrainedModel, layers: list[Layer]) -> str | None:
    """For a model that `in_model` allows."""
    if devices := {compat.compute_device(layer.module).type for layer in layers} - {"cpu"}:
        return f"{NAME} runs only on a CPU, and the target computes on {min(devices)}"
    kept = memory_of(model).self_draft
    if kept.get("copy") is None and (size := size_of(layers)) > psutil.virtual_memory().available:
        return f"{NAME} needs {size / 1e6:,.0f} MB, which is more than the memory that is free"
    return kept.get("refusal")


def refuse(model: tf.PreTrainedModel, reason: str) -> None:
    """For good, as a memory plan has no room for it."""
    memory_of(model).self_draft["refusal"] = f"{NAME} {reason}"


def in_call(target: Target, config: SpeculativeConfig) -> str | None:
    if not config.fast_kernels:
        return f"{NAME} needs the CPU kernels, and fast_kernels is False"
    if not target.prompt_kwargs.get("use_cache", True):
        return f"{NAME} drafts on the target's KV cache, and use_cache is False"
    return in_cache(target.cache)


def in_cache(cache: object) -> str | None:
    if others := sorted(kind.__name__ for kind in caches.kinds(cache) - compat.APPENDING_CACHE_LAYERS):
        return f"{NAME} could not take its tokens back out of a cache with a {others[0]}"
    return None
