"""An EAGLE-3 head with its matrices rounded to int8, whose layers run as one call of the workers."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import transformers as tf
from torch import Tensor, nn

from .growth import Growth, commit, growing_layer
from .int8_llama import rounded_matrix
from .linear import Matrix, product
from .stack import Stack, Unsuitable, cache_records
from .tensors import LONGEST_BLOCK, NO_VIEW, NUMBERS, fits_view, is_dense, is_plain, view
from .workers.tiles import PANEL


class Int8Eagle3:
    """It stands in for the head, and holds no reference to it. Raises `Unsuitable` for sizes that the workers lack."""

    def __init__(self, head: Any, turns: Callable[[Tensor], tuple[Tensor, Tensor]]) -> None:
        self.config, self._turns, self._dtype = head.config, turns, head.dtype
        if head.dtype not in NUMBERS or head.config.hidden_act != "silu":
            raise Unsuitable
        if not all(is_plain(weight, head.dtype) for weight in head.parameters()):
            raise Unsuitable
        if turns(torch.zeros(1, 1, device=head.device))[0].shape[-1] != head.config.head_dim:  # the workers turn it all
            raise Unsuitable
        layers = [_as_llama(layer, head) for layer in head.layers]
        self._stack = Stack(layers, head.dtype, _rounded, lambda attention: attention.window)
        self._growth = Growth()
        self._fc = _projection(head.fc)
        self.lm_head = None if head.lm_head is None else _projection(head.lm_head)
        self._norm, self._carries_normed = head.norm.weight.detach(), head.settings.norm_output
        norms = [head.input_norm] if head.input_norm is not None else list(head.fc_norm or ())
        self._tap_norms = torch.stack([norm.weight.detach() for norm in norms]) if norms else None

    def fuse(self, tapped: Tensor) -> Tensor:
        if (weights := self._tap_norms) is not None:
            parts = tapped.unflatten(-1, weights.shape)
            tapped = (weights * torch.rms_norm(parts, parts.shape[-1:], None, self.config.rms_norm_eps)).flatten(-2)
        return self._fc(tapped)

    def __call__(
        self, embeddings: Tensor, states: Tensor, positions: Tensor, mask: Tensor | None, cache: tf.DynamicCache
    ) -> tuple[Tensor, Tensor]:
        stack, (batch, tokens, _) = self._stack, states.shape
        embeddings, states, turns = embeddings.contiguous(), states.contiguous(), self._turns(positions)
        layers = [growing_layer(cache, index) for index in range(self.config.num_hidden_layers)]
        new = states.as_strided((batch, stack.kv_heads, tokens, stack.size), (0, 0, 0, 0))  # only a shape
        rooms: list[Any] = [self._growth.make_room(layer, new, new) for layer in layers]
        length, seen = rooms[0][0].shape[2], None if mask is None else mask == 0
        if not (
            all(is_dense(part, self._dtype, (batch, tokens, stack.hidden)) for part in (embeddings, states))
            and all(keys.shape[2] == length for keys, _ in rooms)
            and fits_view(turns[0], self._dtype, (batch, 1, tokens, stack.size))
            and (seen is None or fits_view(seen, torch.bool, (batch, 1, tokens, length)))
        ):
            raise ValueError("the head's inputs do not fit it or its cache")
        sight = (length, length - tokens + 1, 0, NO_VIEW if seen is None else view(seen))
        rotary = [turn[:, 0] for turn in turns]
        ready = stack.prepare(states, rotary, cache_records(rooms), sight, is_prompt=True, embeddings=embeddings)
        last = ready.run()[:, -1:]
        for layer, (keys, values) in zip(layers, rooms, strict=True):
            commit(layer, keys, values, tokens)
        normed = torch.rms_norm(last, self._norm.shape, self._norm, self.config.rms_norm_eps)
        return normed, normed if self._carries_normed else last


def _rounded(linear: Any) -> Matrix:
    if type(linear) is not nn.Linear:
        raise Unsuitable
    return rounded_matrix(linear.weight.detach(), linear.bias, linear.weight.dtype)


def _projection(linear: nn.Linear) -> Callable[[Tensor], Tensor]:
    if linear.out_features < PANEL:
        raise Unsuitable
    return functools.partial(_project, _rounded(linear), linear.weight.dtype)


def _project(matrix: Matrix, dtype: torch.dtype, inputs: Tensor) -> Tensor:
    depth = matrix.weight.shape[1]
    if not is_plain(inputs, dtype) or inputs.shape[-1] != depth:
        raise ValueError(f"expected {depth} values of {dtype} a row, on the CPU")
    return product(inputs, matrix, is_prompt=inputs.numel() > LONGEST_BLOCK * depth)


def _as_llama(layer: Any, head: Any) -> SimpleNamespace:
    """With the names that `Stack` reads."""
    config, is_first = head.config, layer.hidden_norm is not None
    attention = dict(config=config, head_dim=layer.size, scaling=layer.size**-0.5, window=layer.window or 0)
    return SimpleNamespace(
        self_attn=SimpleNamespace(**layer.self_attn, **attention),
        mlp=SimpleNamespace(**layer.mlp, hidden_size=config.hidden_size, intermediate_size=config.intermediate_size),
        input_layernorm=layer.hidden_norm if is_first else layer.input_layernorm,
        post_attention_layernorm=layer.post_attention_layernorm,
        embedding_norm=layer.input_layernorm if is_first else None,
        keeps_normed=is_first and head.settings.norm_before_residual,
    )
