"""Llama-like layers as the workers read them, whatever form their weights are in, and a pass through them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import threads
from .linear import STORAGE, Matrix, stored_shape, worker_for
from .tensors import NUMBERS, address, is_dense, view
from .workers import jobs
from .workers.attention import attention_worker
from .workers.llama import HEAD_UNIT, pass_worker, token_worker
from .workers.many_rows import DEPTH_UNIT

_TOKENS_AT_ONCE = 1024  # which bounds the scratch memory


class Norm(NamedTuple):
    weight: Tensor
    epsilon: float


class Layer(NamedTuple):
    """As `jobs.LAYER`."""

    matrices: Sequence[Matrix]  # query, key, value, output, gate, up and down
    size: int  # of a head
    scale: float
    input_norm: Norm
    mlp_norm: Norm
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    embedding_norm: Norm | None = None
    keeps_normed: bool = False
    window: int = 0  # 0 for none
    rotates: bool = True


class Tokens(NamedTuple):
    """Those of a pass, row after row."""

    places: np.ndarray  # [tokens, 2] int64, each one's row of the caches and its position there
    cosines: Tensor  # [tokens, size]
    sines: Tensor
    embeddings: Tensor | None = None  # [tokens, hidden], for a layer with an `embedding_norm`


def takes(size: int, depths: Sequence[int]) -> bool:
    """Whether the workers know layers with heads of `size`, whose matrices read that many values."""
    return size % HEAD_UNIT == 0 and all(depth % DEPTH_UNIT == 0 for depth in depths)


def compile_workers(weights: torch.dtype) -> None:
    """Call it while a fault can still be survived."""
    for load in (pass_worker, token_worker, attention_worker):
        load()
    for is_prompt in (False, True):
        worker_for(weights, is_prompt)


def cache_records(layers: Sequence[tuple[Tensor, Tensor]]) -> np.ndarray:
    """Of each layer's keys and values, [rows, heads, slots, size]. The caller keeps them alive, and sets `firsts`."""
    return np.array([(0, view(keys), view(values)) for keys, values in layers], jobs.CACHE)


class Stack:
    """It keeps the layers' tensors alive, which the workers know by address alone."""

    def __init__(self, layers: Sequence[Layer], dtype: torch.dtype) -> None:
        """`dtype` is that of the activations."""
        self.layers, self.dtype = layers, dtype
        self._weights = layers[0].matrices[0].weight.dtype  # the same for all
        self._matrices = np.array([self._matrix_fields(layer) for layer in layers], jobs.MATRIX)
        pairs = zip(layers, self._matrices, strict=True)
        self._records = np.array([self._layer_fields(*pair) for pair in pairs], jobs.LAYER)
        self._products = [worker_for(self._weights, is_prompt).address for is_prompt in (False, True)]
        self._worker = pass_worker()
        self._job = jobs.record(
            jobs.PASS,
            attention_worker=attention_worker().address,
            token_worker=token_worker().address,
            storage=STORAGE[self._weights],
            numbers=NUMBERS[dtype],
        ).tobytes()

    def run(self, inputs: Tensor, tokens: Tokens, caches: np.ndarray, layers: range, *, is_prompt: bool) -> Tensor:
        """The states after `layers`, from `inputs` of [tokens, hidden]. Keys and values go into `caches`.

        A prompt's products are faster on many tokens, and sum in another order than those of a single token.
        """
        count, first = len(tokens.places), self.layers[0]
        shapes = [(count, len(first.input_norm.weight))] * 2 + [(count, first.size)] * 2
        parts = inputs, inputs if first.embedding_norm is None else tokens.embeddings, tokens.cosines, tokens.sines
        if not all(is_dense(part, self.dtype, shape) for part, shape in zip(parts, shapes, strict=True)):
            raise ValueError("the inputs of a pass do not fit its layers")
        states = torch.empty_like(inputs)
        for start in range(0, count, _TOKENS_AT_ONCE):
            job = np.frombuffer(bytearray(self._job), jobs.PASS)  # `copy` is slow: it goes field by field
            jobs.fill(
                job,
                product_worker=self._products[is_prompt],
                layers=self._records[layers.start :].ctypes.data,
                caches=caches[layers.start :].ctypes.data,
                count=len(layers),
                tokens=min(count - start, _TOKENS_AT_ONCE),
                places=tokens.places[start:].ctypes.data,
                inputs=_from(inputs, start),
                embeddings=_from(tokens.embeddings, start),
                states=_from(states, start),
                cosines=_from(tokens.cosines, start),
                sines=_from(tokens.sines, start),
            )
            threads.run_leading(self._worker, job)
        return states

    def _matrix_fields(self, layer: Layer) -> list[tuple[int, ...]]:
        hidden = len(layer.input_norm.weight)
        read = hidden if layer.embedding_norm is None else 2 * hidden
        queries, keys, inner = (layer.matrices[index].width for index in (0, 1, 4))
        shapes = [(queries, read), (keys, read), (keys, read), (hidden, queries)]
        shapes += [(inner, hidden), (inner, hidden), (hidden, inner)]
        if not takes(layer.size, [hidden, queries, inner]) or queries % keys or keys % layer.size:
            raise ValueError("the workers do not know a layer of these sizes")
        for matrix, (width, depth) in zip(layer.matrices, shapes, strict=True):
            _require(matrix.weight, self._weights, stored_shape(self._weights, width, depth))
            _require(matrix.bias, self.dtype, (width,))
        return [matrix.fields() for matrix in layer.matrices]

    def _layer_fields(self, layer: Layer, matrices: np.ndarray) -> tuple[object, ...]:
        hidden, size = len(layer.input_norm.weight), layer.size
        queries, keys, inner = (layer.matrices[index].width for index in (0, 1, 4))
        wide = [self._norm_fields(norm, hidden) for norm in (layer.input_norm, layer.embedding_norm, layer.mlp_norm)]
        narrow = [self._norm_fields(norm, size) for norm in (layer.query_norm, layer.key_norm)]
        sizes = hidden, inner, queries // size, keys // size, size, layer.window
        return matrices.ctypes.data, *sizes, layer.rotates, layer.keeps_normed, layer.scale, *wide, *narrow

    def _norm_fields(self, norm: Norm | None, size: int) -> tuple[int, float]:
        if norm is None:
            return 0, 0.0
        _require(norm.weight, self.dtype, (size,))
        return norm.weight.data_ptr(), norm.epsilon


def _require(weight: Tensor | None, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
    if weight is not None and not is_dense(weight, dtype, shape):
        raise ValueError(f"expected a contiguous weight of {dtype} and {shape}, not {weight.dtype} and {weight.shape}")


def _from(values: Tensor | None, token: int) -> int:
    return 0 if values is None else address(values) + token * values.stride(0) * values.itemsize
