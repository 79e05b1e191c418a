"""Attention on tensors, and its plain reference."""

import torch
from torch import Tensor

from . import threads
from .tensors import NO_VIEW, NUMBERS, fits_view, view
from .workers import jobs
from .workers.attention import SIZE_UNIT, SMALLEST_SIZE, attention_worker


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
    length = keys.shape[2]
    reach = 1 if causal else length  # as in torch, a causal query counts its own index from the first key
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
        sight=(length, reach, 0, NO_VIEW if mask is None else view(mask)),
    )
    threads.run(attention_worker(), job)
    return output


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
    )
