"""Llama-family layers as the workers read them, whatever form their weights are in, and a pass through them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from . import threads
from .attention import Sight
from .linear import STORAGE, Matrix, stored_shape, worker_for
from .tensors import NUMBERS, address, is_dense, view
from .workers import jobs
from .workers.attention import attention_worker
from .workers.llama import HEAD_UNIT, pass_worker, token_worker
from .workers.many_rows import DEPTH_UNIT

_MANY_ROWS = 32  # from here on, turning the weights into panels pays


class Unsuitable(Exception):
    """A layer has parts or sizes that the workers do not know."""


def compile_workers(weights: torch.dtype) -> None:
    for load in (pass_worker, token_worker, attention_worker):
        load()
    for is_prompt in (False, True):
        worker_for(weights, is_prompt)


def cache_records(layers: Sequence[tuple[Tensor, Tensor]]) -> np.ndarray:
    """Of each layer's keys and values, [batch, heads, slots, size]. The caller keeps them alive."""
    return np.array([(view(keys), view(values)) for keys, values in layers], jobs.CACHE)


def sliding_window(attention: Any) -> int:
    """0 for none."""
    return getattr(attention, "sliding_window", getattr(attention.config, "sliding_window", None)) or 0


class Pass(NamedTuple):
    """A pass that is ready to run, once. `states` is empty until then."""

    job: np.ndarray
    inputs: Tensor
    caches: np.ndarray
    states: Tensor

    def run(self) -> Tensor:
        threads.run_leading(pass_worker(), self.job)
        return self.states


class Stack:
    """Layers of one shape. It keeps their tensors alive, but no module."""

    def __init__(
        self,
        layers: Sequence[Any],
        dtype: torch.dtype,
        matrix_of: Callable[[nn.Module], Matrix],
        window_of: Callable[[Any], int] = lambda attention: 0,
    ) -> None:
        """`dtype` is that of the activations. `matrix_of` gives a projection's weights, as they are or rounded."""
        attention, mlp = layers[0].self_attn, layers[0].mlp
        self.dtype, self.hidden, self.size = dtype, mlp.hidden_size, attention.head_dim
        self.heads, self.kv_heads = attention.config.num_attention_heads, attention.config.num_key_value_heads
        self._inner = mlp.intermediate_size
        if self.size % HEAD_UNIT or self.heads % self.kv_heads:
            raise Unsuitable
        if any(depth % DEPTH_UNIT for depth in (self.hidden, self._inner, self.heads * self.size)):
            raise Unsuitable
        self._weights = matrix_of(attention.k_proj).weight.dtype  # the same for all
        self._kept: list[Any] = []  # the workers know these by address alone
        self._layers = np.concatenate([self._layer(layer, matrix_of, window_of) for layer in layers])
        self._products = [worker_for(self._weights, is_prompt).address for is_prompt in (False, True)]
        self._job = jobs.record(
            jobs.PASS,
            attention_worker=attention_worker().address,
            token_worker=token_worker().address,
            layers=self._layers.ctypes.data,
            count=len(layers),
            storage=STORAGE[self._weights],
            numbers=NUMBERS[dtype],
        )

    def run(
        self, inputs: Tensor, turns: Sequence[Tensor], caches: np.ndarray, sight: Sight, *, is_prompt: bool
    ) -> Tensor:
        """The states after contiguous `inputs`, [batch, tokens, hidden], whose keys and values go into `caches`.

        `turns` are the rotary cosines and sines, [batch or 1, tokens, size].
        """
        return self.prepare(inputs, turns, caches, sight, is_prompt=is_prompt).run()

    def prepare(
        self,
        inputs: Tensor,
        turns: Sequence[Tensor],
        caches: np.ndarray,
        sight: Sight,
        *,
        is_prompt: bool,
        embeddings: Tensor | None = None,
    ) -> Pass:
        """As `run`, but nothing is read yet. The caller keeps `turns`, the mask and `embeddings` alive.

        A layer with an `embedding_norm` needs `embeddings`, which are shaped as `inputs` are.
        """
        batch, tokens, _ = inputs.shape
        states = torch.empty_like(inputs)
        job = np.frombuffer(bytearray(self._job.tobytes()), jobs.PASS)  # `copy` is slow: it goes field by field
        jobs.fill(
            job,
            product_worker=self._products[is_prompt and batch * tokens >= _MANY_ROWS],
            caches=caches.ctypes.data,
            batch=batch,
            tokens=tokens,
            inputs=inputs.data_ptr(),
            embeddings=address(embeddings),
            states=states.data_ptr(),
            cosines=view(turns[0].unsqueeze(1)),
            sines=view(turns[1].unsqueeze(1)),
            sight=sight,
        )
        return Pass(job, inputs, caches, states)

    def _layer(self, layer: Any, matrix_of: Callable[..., Matrix], window_of: Callable[..., int]) -> np.ndarray:
        attention, mlp = layer.self_attn, layer.mlp
        hidden, inner, queries, keys = self.hidden, self._inner, self.heads * self.size, self.kv_heads * self.size
        embedding_norm = getattr(layer, "embedding_norm", None)
        read = hidden if embedding_norm is None else 2 * hidden
        projections = [
            (attention.q_proj, queries, read),
            (attention.k_proj, keys, read),
            (attention.v_proj, keys, read),
            (attention.o_proj, hidden, queries),
            (mlp.gate_proj, inner, hidden),
            (mlp.up_proj, inner, hidden),
            (mlp.down_proj, hidden, inner),
        ]
        matrices = np.array([self._matrix(matrix_of(module), *shape) for module, *shape in projections], jobs.MATRIX)
        self._kept.append(matrices)
        return jobs.record(
            jobs.LAYER,
            matrices=matrices.ctypes.data,
            hidden=hidden,
            inner=inner,
            heads=self.heads,
            kv_heads=self.kv_heads,
            size=self.size,
            window=window_of(attention),
            rotates=bool(getattr(attention, "use_rope", True)),
            scale=attention.scaling,
            input_norm=self._norm(layer.input_layernorm, hidden),
            embedding_norm=self._norm(embedding_norm, hidden),
            keeps_normed=getattr(layer, "keeps_normed", False),
            mlp_norm=self._norm(layer.post_attention_layernorm, hidden),
            query_norm=self._norm(getattr(attention, "q_norm", None), self.size),
            key_norm=self._norm(getattr(attention, "k_norm", None), self.size),
        )

    def _matrix(self, matrix: Matrix, width: int, depth: int) -> tuple[int, ...]:
        if not is_dense(matrix.weight, self._weights, stored_shape(self._weights, width, depth)):
            raise Unsuitable
        if matrix.bias is not None and not is_dense(matrix.bias, self.dtype, (width,)):
            raise Unsuitable
        self._kept.append(matrix)
        return matrix.fields()

    def _norm(self, norm: Any, size: int) -> tuple[int, float]:
        if norm is None:
            return 0, 0.0
        weight = norm.weight.detach().to(self.dtype)
        if not is_dense(weight, self.dtype, (size,)):
            raise Unsuitable
        self._kept.append(weight)
        return weight.data_ptr(), norm.variance_epsilon
