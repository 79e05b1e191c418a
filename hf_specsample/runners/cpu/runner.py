"""The cpu runner: all layers of a pass as one call of the kernels, over weights of 32, 16, 8 or 4 bits."""

import itertools
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
import transformers as tf
from torch import Tensor

from ...kernels.linear import Matrix
from ...kernels.stack import Layer, Norm, Stack, Tokens, cache_records
from ...kernels.tensors import is_dense
from .. import compat
from ..base import Feed, Runner, Scored
from ..store import KVStore
from .rounded import RoundedLayer
from .swap import is_long_prompt, scoring

_FEW_TOKENS = 31  # for more, it pays to turn the weights into panels


class Fused(Protocol):
    """A network whose layers the kernels know, with what comes before and after them."""

    stack: Stack

    def begin(self, ids: Tensor, states: Tensor | None, positions: Tensor) -> tuple[Tensor, ...]:
        """For tokens in a line: the first layer's inputs, then the tensors of `Tokens`."""

    def finish(self, last: Tensor) -> tuple[Tensor, dict[int, Tensor]]:
        """From the last layer's states, [1, tokens, hidden], to their logits and any states that go with those."""

    def normed(self, last: Tensor) -> Tensor:
        """The last of transformers' hidden states."""
        return last


class CpuRunner(Runner):
    name = "cpu"
    skips_padding = True

    def __init__(self, network: Fused, store: KVStore) -> None:
        self.store = store
        self._network = network
        self._stack = network.stack
        self._records: tuple[int, Any] = -1, None  # the store's count of moves, and its buffers as of then

    def run(self, feed: Feed) -> Scored:
        counts = feed.real.sum(1).tolist()
        self.store.reserve(feed.rows, counts)
        rows, columns = np.nonzero(feed.real)
        starts = np.array([(row.index, row.length) for row in feed.rows], np.int64)  # type: ignore[attr-defined]
        places = starts[rows]
        places[:, 1] += feed.real.cumsum(1)[rows, columns] - 1
        is_whole = len(places) == feed.real.size

        def packed(values: Tensor) -> Tensor:
            values = values.cpu()
            return values.flatten(0, 1) if is_whole else values[rows, columns]

        def unpacked(values: Tensor, width: int) -> Tensor:
            """From the tokens in the last `width` columns."""
            if is_whole:
                return values.reshape(len(counts), width, -1)
            grid = values.new_zeros(len(counts), width, values.shape[-1])
            grid[torch.from_numpy(feed.real[:, -width:].copy())] = values
            return grid

        given = None if feed.states is None else packed(feed.states)
        states, *parts = self._network.begin(packed(feed.ids), given, torch.from_numpy(places[:, 1]))
        tokens, caches, depth = Tokens(places, *parts), self._caches(), len(self._stack.layers)
        is_prompt = is_long_prompt(len(places), _FEW_TOKENS)
        kept = {0: states}
        for first, end in itertools.pairwise(sorted({0, *(tap % (depth + 1) for tap in feed.taps.layers), depth})):
            states = kept[end] = self._stack.run(states, tokens, caches, range(first, end), is_prompt=is_prompt)
        last = states if feed.logits == feed.width else states[torch.from_numpy(columns >= feed.width - feed.logits)]
        logits, carried = self._network.finish(last[None])
        if feed.taps.layers and not compat.BEFORE_THE_NORM.items() <= feed.taps.arguments.items():
            kept[depth] = self._network.normed(states)
        tapped = {tap: unpacked(kept[tap % (depth + 1)], feed.width) for tap in feed.taps.layers}
        tapped |= {name: unpacked(part[0], feed.logits) for name, part in carried.items()}
        for row, count in zip(feed.rows, counts, strict=True):
            row.length += count
        return Scored(unpacked(logits[0], feed.logits), tapped, feed.real, len(places))

    def _caches(self) -> np.ndarray:
        store, layers = self.store, self._stack.layers
        if self._records[0] != store.moves:
            buffers = [self._buffers(index, layer) for index, layer in enumerate(layers)]
            self._records = store.moves, cache_records(buffers)
        firsts = {window: layout.firsts.ctypes.data for window, layout in store.layouts.items()}
        self._records[1]["firsts"] = [firsts[store.window_of(index)] for index in range(len(layers))]
        return self._records[1]

    def _buffers(self, index: int, layer: Layer) -> tuple[Tensor, Tensor]:
        heads, dtype = layer.matrices[1].width // layer.size, self._stack.dtype
        like = torch.empty((0, heads, 0, layer.size), dtype=dtype, device="cpu")
        keys, values, layout = self.store.buffers(index, like, like)
        if not all(
            is_dense(part, dtype, (len(layout.firsts), heads, layout.slots, layer.size)) for part in (keys, values)
        ):
            raise ValueError(f"the KV cache, of {keys.dtype} and {keys.shape[1]} heads, was made by another model")
        return keys, values


class FusedDecoder(Fused):
    """For a model, or a rounded view of one, that `obstacles.in_architecture` allows.

    The embedding, the rotary angles, the last norm and the output layer are the model's own modules.
    """

    def __init__(self, model: tf.PreTrainedModel) -> None:
        decoder = model.get_decoder()
        windows = compat.attention_layers(model.config) or ()
        layers = [
            _described(layer, window, model.dtype) for layer, (_, window) in zip(decoder.layers, windows, strict=True)
        ]
        self.stack = Stack(layers, model.dtype)
        self._decoder, self._output = decoder, model.get_output_embeddings()

    def begin(self, ids: Tensor, states: Tensor | None, positions: Tensor) -> tuple[Tensor, ...]:
        inputs = self._decoder.embed_tokens(ids[None]).to(self.stack.dtype).contiguous()
        return inputs[0], *(turn[0] for turn in self._decoder.rotary_emb(inputs, positions[None]))

    def finish(self, last: Tensor) -> tuple[Tensor, dict[int, Tensor]]:
        with scoring():  # however many rows there are
            return self._output(self.normed(last)), {}

    def normed(self, last: Tensor) -> Tensor:
        return self._decoder.norm(last)


def matrices_of(attention: Any, mlp: Any, dtype: torch.dtype) -> Sequence[Matrix]:
    projections = attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj
    return [_matrix_of(projection, dtype) for projection in (*projections, mlp.gate_proj, mlp.up_proj, mlp.down_proj)]


def norm_of(module: Any, dtype: torch.dtype) -> Any:
    return None if module is None else Norm(module.weight.detach().to(dtype), module.variance_epsilon)


def _described(layer: Any, window: int, dtype: torch.dtype) -> Layer:
    attention = layer.self_attn
    return Layer(
        matrices_of(attention, layer.mlp, dtype),
        size=attention.head_dim,
        scale=attention.scaling,
        input_norm=norm_of(layer.input_layernorm, dtype),
        mlp_norm=norm_of(layer.post_attention_layernorm, dtype),
        query_norm=norm_of(getattr(attention, "q_norm", None), dtype),
        key_norm=norm_of(getattr(attention, "k_norm", None), dtype),
        window=window,
        rotates=bool(getattr(attention, "use_rope", True)),
    )


def _matrix_of(projection: Any, dtype: torch.dtype) -> Matrix:
    rounded = vars(projection).get("forward")
    matrix = (
        rounded.matrix if isinstance(rounded, RoundedLayer) else Matrix(projection.weight.detach(), projection.bias)
    )
    return matrix if matrix.bias is None else matrix._replace(bias=matrix.bias.detach().to(dtype))
