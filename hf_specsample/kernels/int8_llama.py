"""A Llama-family model with its matrices rounded to int8, run as one call of the workers."""

from typing import Any

import torch
import transformers as tf
from torch import Tensor, nn

from .linear import Matrix, product
from .stack import Stack, Unsuitable, cache_records, sliding_window
from .tensors import NO_VIEW, NUMBERS, view
from .workers.tiles import PANEL

_LARGEST_CODE = 127
_WEIGHTS_AT_ONCE = 1 << 18  # while rounding, so that their float32 copy stays in the CPU's cache
_ROWS_AT_ONCE = 1024  # of a prompt, which bounds the scratch memory
_SPARE_SLOTS = 64  # in a new cache, besides half the text's length


class Int8Llama:
    """Holds no reference to the model, so that it can be freed with it. Raises `Unsuitable` for an unknown variant."""

    def __init__(self, model: tf.PreTrainedModel) -> None:
        decoder, rotary = model.model, model.model.rotary_emb
        self._embeddings = decoder.embed_tokens.weight.detach()
        own_dtype = self._embeddings.dtype
        dtype = own_dtype if own_dtype in NUMBERS else torch.float32

        def rounded(projection: nn.Module) -> Matrix:
            return rounded_matrix(*_affine_map(projection, own_dtype), dtype)

        self.stack = Stack(decoder.layers, dtype, rounded, sliding_window)
        self.layers = len(decoder.layers)
        self._norm, self._epsilon = decoder.norm.weight.detach().to(dtype), decoder.norm.variance_epsilon
        self._output = rounded(model.lm_head)
        self._frequencies = getattr(rotary, "original_inv_freq", rotary.inv_freq).float().repeat(2)
        self._rotary_scale = rotary.attention_scaling
        if type(self._embeddings) is not Tensor or len(self._frequencies) != self.stack.size:
            raise Unsuitable
        if {self._embeddings.shape[1], self._output.weight.shape[1]} != {
            self.stack.hidden
        } or self._output.width < PANEL:
            raise Unsuitable

    @property
    def embedding_rows(self) -> int:
        return len(self._embeddings)

    def text(self) -> "Text":
        return Text(self)

    def embed(self, ids: Tensor) -> Tensor:
        return torch.embedding(self._embeddings, ids).to(self.stack.dtype)

    def turns(self, positions: Tensor) -> list[Tensor]:
        angles = positions[..., None] * self._frequencies
        return [(turn * self._rotary_scale).to(self.stack.dtype) for turn in (angles.cos(), angles.sin())]

    def logits(self, states: Tensor) -> Tensor:
        normalised = nn.functional.rms_norm(states, self._norm.shape, self._norm, self._epsilon)
        return product(normalised, self._output).float()


class Text:
    """A text that the model has read, with its cache."""

    def __init__(self, weights: Int8Llama) -> None:
        self.weights = weights
        self.length = 0
        self._cache = self._empty_cache(0, 0)
        self._records = cache_records([])

    def read(self, ids: Tensor, mask: Tensor | None) -> Tensor:
        """[batch, vocab] logits after `ids`, the whole text so far. Columns past the end of `mask` count as ones."""
        batch, length = ids.shape
        self.keep(length - 1 if batch == self._cache.shape[2] else 0)
        self._reserve(batch, length)
        if mask is None:
            allowed, positions = NO_VIEW, torch.arange(length, device="cpu")[None]
        else:
            mask = nn.functional.pad(mask.to("cpu", torch.bool), (0, length - mask.shape[1]), value=True)
            mask = mask.expand(batch, length).contiguous()
            allowed, positions = view(mask[:, None, None]), (mask.cumsum(1) - 1).clamp(min=0)
        for part in ids[:, self.length :].cpu().split(max(_ROWS_AT_ONCE // batch, 1), 1):
            past, end = self.length, self.length + part.shape[1]
            inputs, turns = self.weights.embed(part), self.weights.turns(positions[:, past:end])
            # A draft's bits need not be the same at every length, so any pass may take the prompt's product.
            states = self.weights.stack.run(inputs, turns, self._records, (end, past + 1, 0, allowed), is_prompt=True)
            self.length = end
        return self.weights.logits(states[:, -1])

    def keep(self, length: int) -> None:
        self.length = min(self.length, length)

    def _reserve(self, batch: int, length: int) -> None:
        if batch == self._cache.shape[2] and length <= self._cache.shape[4]:
            return
        cache = self._empty_cache(batch, length + length // 2 + _SPARE_SLOTS)
        if self.length:
            cache[..., : self.length, :] = self._cache[..., : self.length, :]
        self._cache, self._records = cache, cache_records([(keys, values) for keys, values in cache])

    def _empty_cache(self, batch: int, slots: int) -> Tensor:
        stack = self.weights.stack
        shape = (self.weights.layers, 2, batch, stack.kv_heads, slots, stack.size)
        return torch.empty(shape, dtype=stack.dtype, device="cpu")


def _affine_map(layer: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """A layer's weight and bias. Adapters and quantised layers reveal theirs by what they make of unit vectors."""
    if type(layer) is nn.Linear and type(layer.weight) is nn.Parameter and layer.weight.is_floating_point():
        return layer.weight.detach(), layer.bias
    depth = layer.in_features
    outputs = layer(torch.eye(depth + 1, depth, dtype=dtype, device="cpu")[None])[0]
    return (outputs[:-1] - outputs[-1]).T, outputs[-1]


def rounded_matrix(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Matrix:
    """With one scale for each line."""
    codes = torch.empty(weight.shape, dtype=torch.int8, device="cpu")
    scales = torch.empty(len(weight), dtype=torch.float32, device="cpu")
    lines = max(_WEIGHTS_AT_ONCE // weight.shape[1], 1)
    for part, code, scale in zip(weight.split(lines), codes.split(lines), scales.split(lines), strict=True):
        part = part.to(torch.float32, copy=True)
        scale.copy_(torch.maximum(part.amax(1), -part.amin(1)).clamp(min=1e-20) / _LARGEST_CODE)
        code.copy_(part.div_(scale[:, None]).round_())
    return Matrix(codes, None if bias is None else bias.detach().to(dtype, copy=True), scales)
