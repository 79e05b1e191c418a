"""The EAGLE-3 network (Li et al. 2025, arXiv 2503.01840), for drafting and for training.

It pairs the target's states at column t with the token at t + 1, and predicts the token at t + 2.
Its modules have the names of the speculators layout.
"""

from dataclasses import dataclass
from typing import Any

import torch
import transformers as tf
from torch import Tensor, nn

from ...runners import compat

Turns = tuple[Tensor, Tensor]  # rotary cosines and sines, [batch, 1, n, the part of the head size that turns]


@dataclass(frozen=True)
class Eagle3Settings:
    """What a head has besides the Llama or Qwen3 config of its layers."""

    draft_vocab_size: int
    target_hidden_size: int
    taps: tuple[int, ...] | None = None  # indices into the target's `hidden_states`; None for `default_taps`
    norm_before_residual: bool = False
    norm_before_fc: bool = False  # one norm over all the taps
    fc_norm: bool = False  # a norm for each tap
    norm_output: bool = False  # the next step reads the normed state
    fc_bias: bool = False
    own_embedding: bool = False  # otherwise it borrows the target's, as it does the output layer
    own_output: bool = True


def default_taps(target_layers: int) -> tuple[int, ...]:
    return 2, target_layers // 2, target_layers - 3


class Eagle3Head(nn.Module):
    def __init__(self, config: tf.PreTrainedConfig, settings: Eagle3Settings) -> None:
        super().__init__()
        self.config, self.settings = config, settings
        hidden, tapped, epsilon = config.hidden_size, settings.target_hidden_size, config.rms_norm_eps
        count = len(settings.taps or default_taps(0))
        self.input_norm = Norm(count * tapped, epsilon) if settings.norm_before_fc else None
        self.fc_norm = nn.ModuleList(Norm(tapped, epsilon) for _ in range(count)) if settings.fc_norm else None
        self.fc = nn.Linear(count * tapped, hidden, bias=settings.fc_bias)
        self.embed_tokens = nn.Embedding(config.vocab_size, hidden) if settings.own_embedding else None
        self.layers: Any = nn.ModuleList(Layer(config, settings, index) for index in range(config.num_hidden_layers))
        self.norm = Norm(hidden, epsilon)
        self.lm_head = nn.Linear(hidden, settings.draft_vocab_size, bias=False) if settings.own_output else None
        self.d2t: Tensor | None  # draft id i is the target's id i + d2t[i]
        is_reduced = settings.draft_vocab_size < config.vocab_size
        self.register_buffer("d2t", torch.zeros(settings.draft_vocab_size, dtype=torch.long) if is_reduced else None)
        frequencies, self._rotary_scale = compat.rotary_frequencies(config)
        self._frequency_bits: Tensor  # as integers, which a cast of the head to 16 bits leaves alone
        self.register_buffer("_frequency_bits", frequencies.repeat(2).view(torch.int32), persistent=False)

    @property
    def dtype(self) -> torch.dtype:
        return self.norm.weight.dtype

    @property
    def device(self) -> torch.device:
        return self.norm.weight.device

    def target_ids(self) -> Tensor:
        """[draft vocab], the target's id for each of the head's logits."""
        ids = torch.arange(self.settings.draft_vocab_size, device=self.device)
        return ids if self.d2t is None else ids + self.d2t

    def set_target_ids(self, ids: Tensor) -> None:
        """`ids` rise, as engines read the vocabulary from a mask."""
        if len(ids) != self.settings.draft_vocab_size or (ids.diff() <= 0).any():
            raise ValueError(f"expected {self.settings.draft_vocab_size} token ids in rising order")
        if self.d2t is not None:
            self.d2t.copy_(ids - torch.arange(len(ids), device=ids.device))

    def fuse(self, tapped: Tensor) -> Tensor:
        """From the target's states, joined as [batch, n, taps * target hidden], to the head's, [batch, n, hidden]."""
        if self.input_norm is not None:
            tapped = self.input_norm(tapped)
        if self.fc_norm is not None:
            parts = tapped.chunk(len(self.fc_norm), -1)
            tapped = torch.cat([norm(part) for norm, part in zip(self.fc_norm, parts, strict=True)], -1)
        return self.fc(tapped)

    def turns(self, positions: Tensor) -> Turns:
        """For `positions` of [batch, n]."""
        angles = positions[:, None, :, None] * self._frequency_bits.view(torch.float32)
        cosines, sines = angles.cos(), angles.sin()
        if self._rotary_scale != 1:
            cosines, sines = cosines * self._rotary_scale, sines * self._rotary_scale
        return cosines.to(self.dtype), sines.to(self.dtype)

    def finish(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """From the last layer's states: what `lm_head` reads, and what the next step reads in place of fused taps."""
        normed = self.norm(states)
        return normed, normed if self.settings.norm_output else states

    def forward(
        self, embeddings: Tensor, states: Tensor, positions: Tensor, mask: Tensor | None, cache: tf.Cache
    ) -> tuple[Tensor, Tensor]:
        """Read n pairs into `cache`, and `finish` the last. Nothing is read back from the device.

        `mask` is additive and causal, [batch, 1, n, slots]. None will do for a growing cache with no padding.
        """
        turns = self.turns(positions)
        layer: Any
        for index, layer in enumerate(self.layers):
            states, queries, keys, values = layer.open(embeddings, states, turns)
            keys, values = cache.update(keys, values, index)
            if index == len(self.layers) - 1:  # of the earlier columns, only the keys and values are ever read
                states, queries = states[:, -1:], queries[:, :, -1:]
            seen = _seen(mask, queries, keys, layer.window)
            states = layer.close(states, attention(queries, keys, values, seen))
        return self.finish(states)


class Layer(nn.Module):
    """A Llama layer, in two halves around its attention. The first layer also reads the token's embedding."""

    def __init__(self, config: tf.PreTrainedConfig, settings: Eagle3Settings, index: int) -> None:
        super().__init__()
        hidden, inner, epsilon = config.hidden_size, config.intermediate_size, config.rms_norm_eps
        self.size = config.head_dim
        kinds = getattr(config, "layer_types", None)
        self.window = config.sliding_window if kinds and kinds[index] == "sliding_attention" else None
        self._norm_before_residual = settings.norm_before_residual
        self.input_layernorm = Norm(hidden, epsilon)
        self.hidden_norm = None if index else Norm(hidden, epsilon)
        self.post_attention_layernorm = Norm(hidden, epsilon)

        read, bias = hidden if index else 2 * hidden, config.attention_bias
        self.self_attn = nn.ModuleDict(
            dict(
                q_proj=nn.Linear(read, config.num_attention_heads * self.size, bias),
                k_proj=nn.Linear(read, config.num_key_value_heads * self.size, bias),
                v_proj=nn.Linear(read, config.num_key_value_heads * self.size, bias),
                o_proj=nn.Linear(config.num_attention_heads * self.size, hidden, bias),
            )
        )
        if config.model_type in compat.NORM_EACH_HEAD:
            self.self_attn.update(dict(q_norm=Norm(self.size, epsilon), k_norm=Norm(self.size, epsilon)))
        bias = getattr(config, "mlp_bias", False)
        self.mlp = nn.ModuleDict(
            dict(
                gate_proj=nn.Linear(hidden, inner, bias),
                up_proj=nn.Linear(hidden, inner, bias),
                down_proj=nn.Linear(inner, hidden, bias),
                act_fn=compat.activation(config.hidden_act),
            )
        )

    def open(self, embeddings: Tensor, states: Tensor, turns: Turns) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The residual stream, then rotated queries and keys, and values, each [batch, heads, n, head size]."""
        if self.hidden_norm is None:
            inputs = self.input_layernorm(states)
        else:
            normed = self.hidden_norm(states)
            inputs = torch.cat([self.input_layernorm(embeddings), normed], -1)
            states = normed if self._norm_before_residual else states
        parts, shape = self.self_attn, (*inputs.shape[:2], -1, self.size)
        queries, keys, values = (parts[f"{name}_proj"](inputs).view(shape).transpose(1, 2) for name in "qkv")
        if "q_norm" in parts:
            queries, keys = parts["q_norm"](queries), parts["k_norm"](keys)
        return states, _rotated(queries, turns), _rotated(keys, turns), values

    def close(self, residual: Tensor, attended: Tensor) -> Tensor:
        """The layer's output, from the attention's, which is [batch, n, heads, head size]."""
        states = residual + self.self_attn["o_proj"](attended.flatten(2))
        mlp, normed = self.mlp, self.post_attention_layernorm(states)
        return states + mlp["down_proj"](mlp["act_fn"](mlp["gate_proj"](normed)) * mlp["up_proj"](normed))


class Norm(nn.Module):
    """Llama's RMS norm."""

    def __init__(self, size: int, epsilon: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.variance_epsilon = epsilon

    def forward(self, states: Tensor) -> Tensor:
        unit = torch.rms_norm(states.float(), states.shape[-1:], None, self.variance_epsilon)
        return self.weight * unit.to(states.dtype)


def attention(queries: Tensor, keys: Tensor, values: Tensor, seen: Tensor | None) -> Tensor:
    """[batch, n, heads, head size]. `seen` is a boolean mask, or None if every query sees every key."""
    return nn.functional.scaled_dot_product_attention(queries, keys, values, seen, enable_gqa=True).transpose(1, 2)


def _seen(mask: Tensor | None, queries: Tensor, keys: Tensor, window: int | None) -> Tensor | None:
    count, slots = queries.shape[2], keys.shape[2]
    if mask is not None:
        seen = mask[:, :, -count:] == 0
    elif count == 1 and window is None:
        return None
    else:
        seen = keys.new_ones((1, 1, count, slots), dtype=torch.bool).tril(slots - count)
    return seen if window is None else seen & (seen.flip(-1).cumsum(-1).flip(-1) <= window)


def _rotated(states: Tensor, turns: Turns) -> Tensor:
    if (size := turns[0].shape[-1]) < states.shape[-1]:  # under a `partial_rotary_factor`
        return torch.cat([_rotated(states[..., :size], turns), states[..., size:]], -1)
    low, high = states.chunk(2, -1)
    return torch.addcmul(states * turns[0], torch.cat([-high, low], -1), turns[1])
