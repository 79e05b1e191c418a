"""A Llama-family model's weights as the fused step reads them, and that step on tensors."""

import torch
import transformers as tf
from torch import Tensor, nn

from . import llama

_PROMPT_PART = 256  # tokens read at once, which bounds the scratch memory
_ROWS_AT_ONCE = 2048  # while quantising, so that no float32 copy of a large matrix is made


class Int8Llama:
    """Holds no reference to the model, so that it can be freed with it."""

    def __init__(self, model: tf.PreTrainedModel) -> None:
        config, decoder = model.config, model.model
        attention, rotary = decoder.layers[0].self_attn, decoder.rotary_emb
        self._arrays: list[Tensor] = []  # the kernel knows these by address alone
        self._embeddings = decoder.embed_tokens.weight.detach()
        self._vocab = model.lm_head.out_features
        self._cache_shape = (len(decoder.layers), config.num_key_value_heads, attention.head_dim)
        scalars = torch.tensor([config.rms_norm_eps, attention.scaling, rotary.attention_scaling], device="cpu").float()
        frequencies = getattr(rotary, "original_inv_freq", rotary.inv_freq)
        if type(self._embeddings) is not Tensor or self._embeddings.shape[1] != config.hidden_size:
            raise ValueError("the fused step needs plain embeddings")
        if 2 * len(frequencies) != attention.head_dim:
            raise ValueError("the fused step rotates whole heads")
        self._model = (
            *(len(decoder.layers), config.hidden_size, config.intermediate_size),
            *(config.num_attention_heads, config.num_key_value_heads, attention.head_dim, self._vocab),
            self._keep(torch.tensor([self._layer(layer, config) for layer in decoder.layers], device="cpu")),
            self._keep(torch.cat([scalars, frequencies.float()])),
            self._floats(decoder.norm.weight, config.hidden_size),
            self._keep(torch.tensor(self._matrix([model.lm_head], self._vocab, config.hidden_size), device="cpu")),
        )

    @property
    def embedding_rows(self) -> int:
        return len(self._embeddings)

    def text(self) -> "Text":
        return Text(self)

    def empty_cache(self, batch: int, capacity: int) -> Tensor:
        layers, heads, size = self._cache_shape
        return torch.empty((layers, 2, batch, heads, capacity, size), dtype=torch.float32, device="cpu")

    def step(self, ids: Tensor, positions: Tensor, mask: Tensor, cache: Tensor, past: int) -> Tensor:
        """Logits after `ids`, [batch, count], which go into `cache` after `past` slots. `mask` is [batch, capacity]."""
        batch, count = ids.shape
        assert count > 0 and mask.shape == (batch, cache.shape[4]) and past + count <= cache.shape[4]
        states = torch.embedding(self._embeddings, ids).float()
        logits, positions = states.new_empty((batch, self._vocab)), positions.contiguous()
        addresses = tuple(tensor.data_ptr() for tensor in (states, positions, mask, cache, logits))
        llama.step(self._model, (batch, count, past, cache.shape[4]), addresses, torch.get_num_threads())
        return logits

    def _layer(self, layer: nn.Module, config: tf.PreTrainedConfig) -> list[int]:
        attention, mlp = layer.get_submodule("self_attn"), layer.get_submodule("mlp")
        hidden, inner, size = config.hidden_size, config.intermediate_size, self._cache_shape[2]
        queries, keys = config.num_attention_heads * size, config.num_key_value_heads * size

        def matrix(parent: nn.Module, names: str, width: int, depth: int) -> list[int]:
            return self._matrix([parent.get_submodule(f"{name}_proj") for name in names.split()], width, depth)

        def norm(parent: nn.Module, name: str, size: int) -> int:
            return self._floats(parent.get_parameter(f"{name}.weight"), size) if hasattr(parent, name) else 0

        return [
            *matrix(attention, "q k v", queries + 2 * keys, hidden),
            *matrix(attention, "o", hidden, queries),
            *matrix(mlp, "gate up", 2 * inner, hidden),
            *matrix(mlp, "down", hidden, inner),
            *(norm(layer, name, hidden) for name in ("input_layernorm", "post_attention_layernorm")),
            *(norm(attention, name, size) for name in ("q_norm", "k_norm")),
            getattr(attention, "sliding_window", getattr(config, "sliding_window", None)) or 0,
            int(getattr(attention, "use_rope", True)),
        ]

    def _matrix(self, layers: list[nn.Module], width: int, depth: int) -> list[int]:
        """Addresses of the stacked layers' int8 weight, bias and scale for each row."""
        weights, biases = zip(*(_affine_map(layer, depth, self._embeddings.dtype) for layer in layers), strict=True)
        codes, scales = torch.empty((width, depth), dtype=torch.int8, device="cpu"), []
        if sum(map(len, weights)) != width or min(width, depth) < 16:
            raise ValueError("a layer's shape does not suit the fused step")
        done = 0
        for part in (part for weight in weights for part in weight.split(_ROWS_AT_ONCE)):
            part = part.to(torch.float32, copy=True)
            scales.append(torch.maximum(part.amax(1), -part.amin(1)).clamp(min=1e-20) / 127)
            codes[done : done + len(part)] = part.div_(scales[-1][:, None]).round_()
            done += len(part)
        bias = torch.cat(biases)
        return [self._keep(codes), self._floats(bias, width) if bias.any() else 0, self._keep(torch.cat(scales))]

    def _floats(self, vector: Tensor, size: int) -> int:
        return self._keep(vector.detach().to(torch.float32, copy=True).reshape(size))

    def _keep(self, array: Tensor) -> int:
        self._arrays.append(array.contiguous())
        return self._arrays[-1].data_ptr()


class Text:
    """A text that the fused step has read, with its cache."""

    def __init__(self, weights: Int8Llama) -> None:
        self.weights = weights
        self.length = 0
        self._cache = weights.empty_cache(0, 0)

    def read(self, ids: Tensor, mask: Tensor | None) -> Tensor:
        """[batch, vocab] logits after `ids`, the whole text so far. Columns past the end of `mask` count as ones."""
        batch, length = ids.shape
        old = self._cache
        if batch != old.shape[2] or length > old.shape[4]:
            self._cache = self.weights.empty_cache(batch, length + length // 2 + 64)
            if self.length:
                self._cache[..., : self.length, :] = old[..., : self.length, :]
        visible = torch.ones((batch, self._cache.shape[4]), dtype=torch.bool, device="cpu")
        if mask is not None:
            visible[:, : mask.shape[1]] = mask
        positions = (visible.cumsum(1) - 1).clamp(min=0)
        for part in ids[:, self.length :].cpu().split(_PROMPT_PART, 1):
            end = self.length + part.shape[1]
            logits = self.weights.step(part, positions[:, self.length : end], visible, self._cache, self.length)
            self.length = end
        return logits

    def keep(self, length: int) -> None:
        self.length = min(self.length, length)


def _affine_map(layer: nn.Module, depth: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A layer's weight and bias. Adapters and quantised layers reveal theirs by what they make of unit vectors."""
    if type(layer) is nn.Linear and type(layer.weight) is nn.Parameter and layer.weight.is_floating_point():
        return layer.weight.detach(), layer.weight.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias
    outputs = layer(torch.eye(depth + 1, depth, dtype=dtype, device="cpu")[None])[0]
    return (outputs[:-1] - outputs[-1]).T, outputs[-1]
