"""Standing in for transformers' `sdpa` attention function in one thread. No config is touched, so masks are as ever."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from . import compat
from .switches import Switch

# From queries, keys, values, a mask, whether it is causal, and the scale, to [batch, tokens, heads, size].
# It returns None to leave them to torch.
Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None, bool, float], Tensor | None]

_IGNORED_TENSORS = ("position_ids", "cache_position")  # that reach the attention function

_attend: ContextVar[Attend | None] = ContextVar("hf_specsample_attention", default=None)
_in_place = Switch(lambda: compat.sdpa_replaced(_sdpa))


@contextlib.contextmanager
def attention_as(attend: Attend) -> Iterator[None]:
    mark = _attend.set(attend)
    try:
        with _in_place.on():
            yield
    finally:
        _attend.reset(mark)


def folding_groups() -> Attend:
    """For one pass. Given a mask, transformers copies the whole cache for each head of a group, in every layer."""
    masks: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}

    def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, _: bool, scale: float) -> Tensor | None:
        if mask is None or mask.dtype != torch.bool or mask.shape[1] != 1:
            return None
        (batch, heads, tokens, size), group = query.shape, query.shape[1] // key.shape[1]
        if (id(mask), group) not in masks:  # torch would make it additive anew for each layer
            masks[id(mask), group] = mask, additive(mask.repeat(1, 1, group, 1), query.dtype)
        folded = query.reshape(batch, key.shape[1], group * tokens, size)
        output = nn.functional.scaled_dot_product_attention(folded, key, value, masks[id(mask), group][1], scale=scale)
        return output.reshape(batch, heads, tokens, -1).transpose(1, 2).contiguous()

    return attend


def additive(seen: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(seen, dtype=dtype).masked_fill_(~seen, torch.finfo(dtype).min)


def _sdpa(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    registered = compat.registered_sdpa()
    if not torch.compiler.is_compiling() and registered is compat.STOCK_SDPA and (attend := _attend.get()):
        plain = _if_plain(module, query, *args, **kwargs)
        if plain is not None and (output := attend(query, key, value, *plain)) is not None:
            return output, None
    return registered(module, query, key, value, *args, **kwargs)


def _if_plain(
    module: nn.Module,
    query: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    *others: Any,
    **options: Any,
) -> tuple[Tensor | None, bool, float] | None:
    if dropout or others or options.get("softcap") is not None or options.get("output_attentions"):
        return None
    if any(isinstance(option, Tensor) and name not in _IGNORED_TENSORS for name, option in options.items()):
        return None  # such as a position bias
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    causal = bool(is_causal) and attention_mask is None and query.shape[2] > 1
    return attention_mask, causal, query.shape[3] ** -0.5 if scaling is None else scaling
