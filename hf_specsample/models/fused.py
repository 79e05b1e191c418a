"""The fast path for Llama-family drafts on a CPU. An approximate draft costs acceptance, never exactness."""

import threading
import weakref
from collections.abc import Hashable
from typing import Any

import torch
import transformers as tf
from torch import Tensor, nn

from .. import compat
from ..kernels.swap import kernel_module
from ..sampling.vocabulary import embeddable
from .checks import distance
from .draft import DraftInputs, Runner
from .int8_llama import Int8Llama

_FAMILY = {"llama", "mistral", "qwen2", "qwen3", "smollm3"}
SMALLEST = 8_000_000  # weights; a smaller draft is not held back by memory
_TOLERANCE = 0.2  # of the logits' relative distance from the module's own
_PROMPT_PART = 256  # tokens read at once, which bounds the scratch memory
_ADAPTER_STATE = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")

_copies: "weakref.WeakKeyDictionary[nn.Module, tuple[Hashable, Int8Llama | None]]" = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def fused_runner(draft: nn.Module, previous: Runner | None) -> "FusedRunner | None":
    """A runner over the draft's current weights (`previous`, if it is one), or None if the draft does not suit."""
    model = compat.base_model(draft)
    if not _suits(draft, model):
        return None
    with _lock, torch.no_grad():
        fingerprint = _fingerprint(model)
        if _copies.get(model, (None,))[0] != fingerprint:
            _copies.pop(model, None)  # so that two copies never exist together
            _copies[model] = fingerprint, _checked_copy(model)
        weights = _copies[model][1]
    if isinstance(previous, FusedRunner) and previous.weights is weights:
        return previous
    return None if weights is None else FusedRunner(weights)


class FusedRunner:
    def __init__(self, weights: Int8Llama) -> None:
        self.weights = weights
        self._length = 0
        self._cache = weights.empty_cache(0, 0)
        self._mask = self._positions = torch.zeros((0, 0), dtype=torch.bool, device="cpu")  # [batch, capacity]

    def open(self, ids: Tensor, inputs: DraftInputs, known: int) -> Tensor:
        self._length = min(self._length, known)
        self._resize(torch.ones_like(ids) if inputs.mask is None else inputs.mask)
        return self.logits(ids)

    def logits(self, ids: Tensor) -> Tensor:
        if ids.shape[1] > self._mask.shape[1]:
            self._resize(nn.functional.pad(self._mask, (0, ids.shape[1] - self._mask.shape[1]), value=True))
        for part in embeddable(ids[:, self._length :].cpu(), self.weights.embedding_rows).split(_PROMPT_PART, 1):
            past, self._length = self._length, self._length + part.shape[1]
            logits = self.weights.step(part, self._positions[:, past : self._length], self._mask, self._cache, past)
        return logits

    def rewind(self, length: int) -> bool:
        self._length = min(self._length, length)
        return True

    def _resize(self, mask: Tensor) -> None:
        """Make room for the columns of `mask` and half as many again."""
        self._mask = nn.functional.pad(
            mask.to("cpu", torch.bool), (0, mask.shape[1] // 2 + 64), value=True
        ).contiguous()
        self._positions = (self._mask.cumsum(1) - 1).clamp(min=0)
        old, self._cache = self._cache, self.weights.empty_cache(*self._mask.shape)
        if self._length:
            self._cache[..., : self._length, :] = old[..., : self._length, :]


def _suits(draft: nn.Module, model: tf.PreTrainedModel) -> bool:
    if model.config.model_type not in _FAMILY or model.config.hidden_act != "silu" or compat.learns_prompts(draft):
        return False
    weights = list(model.parameters())
    if not all(weight.is_cpu for weight in weights) or sum(weight.numel() for weight in weights) < SMALLEST:
        return False
    # The fused step would skip a user's hooks.
    hooks = (
        hook for part in model.modules() for hook in (*part._forward_hooks.values(), *part._forward_pre_hooks.values())
    )
    return all(getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks)


def _fingerprint(model: nn.Module) -> Hashable:
    """Changes with the weights or adapters. Writes through `.data` leave no version, so some values are read too."""
    weights = list(model.parameters())
    versions = tuple((id(weight), 0 if weight.is_inference() else weight._version) for weight in weights)
    plain = [weight.reshape(-1) for weight in weights if type(weight) is nn.Parameter]  # not the quantised ones
    samples = torch.cat([values[:: len(values) // 16 + 1].float() for values in plain]).numpy().tobytes()
    adapted = [module for module in model.modules() if hasattr(module, "merged_adapters")]
    return versions, samples, repr([[getattr(module, name, None) for name in _ADAPTER_STATE] for module in adapted])


def _checked_copy(model: tf.PreTrainedModel) -> Int8Llama | None:
    """None unless the fused step agrees with the module, over a prompt and over a further step."""
    kernel: Any = kernel_module("llama")
    if kernel is None:
        return None
    try:
        runner = FusedRunner(Int8Llama(model, kernel))
        ids = (torch.arange(1, 7, device="cpu")[None] * 97 + 166) % runner.weights.embedding_rows
        actual = torch.cat([runner.open(ids[:, :-1], DraftInputs(), 0), runner.logits(ids)])
    except (AttributeError, ValueError, RuntimeError):  # a variant with other parts
        return None
    expected = model(ids, use_cache=False).logits[0, -2:].float()
    return runner.weights if distance(actual, expected) < _TOLERANCE else None
