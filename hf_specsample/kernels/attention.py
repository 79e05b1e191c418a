"""Attention on tensors, its plain reference, and the fast path of any module on transformers' attention interface."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .. import compat
from ..memory import lock
from . import threads
from .growth import Growth, growing_layer
from .tensors import NO_VIEW, NUMBERS, View, fits_view, is_inference, leaves_to_torch, view
from .workers import jobs
from .workers.attention import SIZE_UNIT, SMALLEST_SIZE, attention_worker

Sight = tuple[int, int, int, View]  # as `jobs.SIGHT`

_IGNORED_TENSORS = ("position_ids", "cache_position")  # that reach the attention function

_inside: list[int] = []  # the threads that are in a module with this fast path


def reference(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    """In float64. Inputs are [batch, heads, tokens, size], and the result [batch, tokens, heads, size]."""
    group = queries.shape[1] // keys.shape[1]
    keys, values = (tensor.double().repeat_interleave(group, 1) for tensor in (keys, values))
    scores = queries.double() @ keys.mT * scale
    seen = torch.ones_like(scores, dtype=torch.bool)
    seen = seen.tril() if causal else seen
    seen = seen if mask is None else seen & mask
    weights = scores.masked_fill(~seen, -torch.inf).softmax(-1).masked_fill(~seen, 0)
    return (weights @ values).transpose(1, 2)


def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    """`reference`, summed in float32, for what `takes` allows."""
    batch, heads, tokens, size = queries.shape
    output = queries.new_empty((batch, tokens, heads, values.shape[3]))
    job = jobs.record(
        jobs.ATTENTION,
        output=output.data_ptr(),
        numbers=NUMBERS[queries.dtype],
        batch=batch,
        tokens=tokens,
        heads=heads,
        kv_heads=keys.shape[1],
        size=size,
        value_size=values.shape[3],
        scale=scale,
        queries=view(queries),
        keys=view(keys),
        values=view(values),
        sight=sight(keys.shape[2], mask, causal),
    )
    threads.run(attention_worker(), job)
    return output


def sight(length: int, mask: Tensor | None, causal: bool) -> Sight:
    """As in torch, a causal query sees the keys up to its own index, counted from the first key."""
    return length, 1 if causal else length, 0, NO_VIEW if mask is None else view(mask)


def takes(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> bool:
    if queries.dtype not in NUMBERS or any(part.ndim != 4 or not part.numel() for part in (queries, keys, values)):
        return False
    (batch, heads, tokens, size), (_, kv_heads, length, value_size) = queries.shape, values.shape
    if heads % kv_heads or any(side % SIZE_UNIT or side < SMALLEST_SIZE for side in (size, value_size)):
        return False
    return (
        fits_view(queries, queries.dtype, queries.shape)
        and keys.shape[1:3] == values.shape[1:3]
        and fits_view(keys, queries.dtype, (batch, kv_heads, length, size))
        and fits_view(values, queries.dtype, (batch, kv_heads, length, value_size))
        and (mask is None or fits_view(mask, torch.bool, (batch, heads, tokens, length)))
        and not leaves_to_torch(queries.dtype, tokens)
    )


def is_sdpa(module: Any) -> bool:
    """Whether the attention module is set to use transformers' own function for torch's attention."""
    return compat.attention_kind(module) == "sdpa" and compat.sdpa_function() in (compat.STOCK_SDPA, _sdpa)


class FastAttention:
    """Runs a module's own code, with the worker as its attention function and a cache that grows in place."""

    def __init__(self, growth: Growth) -> None:
        self._growth = growth
        attention_worker()  # now, while a fault can still be survived

    def __call__(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not is_inference() or not is_sdpa(module):
            return None
        layers = (growing_layer(value, getattr(module, "layer_idx", None)) for value in (*args, *kwargs.values()))
        layer = next((layer for layer in layers if layer is not None), None)
        with _as_sdpa(), contextlib.nullcontext() if layer is None else self._growth.in_place(layer):
            return type(module).forward(module, *args, **kwargs)


@contextlib.contextmanager
def _as_sdpa() -> Iterator[None]:
    """The model's config is not touched, so its masks are made as ever. Other threads are passed through."""
    thread = threading.get_ident()
    try:
        with lock():
            _inside.append(thread)
            if compat.sdpa_function() is compat.STOCK_SDPA:
                compat.override_sdpa(_sdpa)
        yield
    finally:
        with lock():
            _inside.remove(thread)
            if not _inside and compat.sdpa_function() is _sdpa:
                compat.override_sdpa(None)


def _sdpa(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling() and threading.get_ident() in _inside:
        output = _attend_if_plain(module, query, key, value, *args, **kwargs)
        if output is not None:
            return output, None
    return compat.STOCK_SDPA(module, query, key, value, *args, **kwargs)


def _attend_if_plain(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    *others: Any,
    **options: Any,
) -> Tensor | None:
    if dropout or others or options.get("softcap") is not None or options.get("output_attentions"):
        return None
    if any(isinstance(option, Tensor) and name not in _IGNORED_TENSORS for name, option in options.items()):
        return None  # such as a position bias
    if not is_inference() or not takes(query, key, value, attention_mask):
        return None
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    causal = bool(is_causal) and attention_mask is None and query.shape[2] > 1
    return attend(query, key, value, attention_mask, causal, query.shape[3] ** -0.5 if scaling is None else scaling)
