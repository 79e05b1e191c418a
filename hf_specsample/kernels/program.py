"""The steps of a pass, written down one by one, with the buffers that they read and write."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..notices import Unfit
from .layers import Attention, DeltaNet, Experts, Given, Linear, Norm
from .linear import PACKED, STORAGE, Matrix, stored_shape, worker_for
from .tensors import NUMBERS, address, is_plain
from .workers import jobs, steps
from .workers.attention import attention_worker
from .workers.delta import delta_worker
from .workers.emitter import LANES
from .workers.intrinsics import parts
from .workers.many_rows import DEPTH_UNIT
from .workers.panels import STRIP

_FIELDS = jobs.STEP.names or ()
_BLANK_STEP = {name: (0,) * 5 if jobs.STEP[name] == jobs.OPERAND else 0 for name in _FIELDS}


class Values(NamedTuple):
    """Of each token: some `parts` of `size` numbers, `gap` apart, from `start` in a buffer of [tokens, `stride`]."""

    buffer: int
    dtype: torch.dtype
    stride: int
    size: int
    start: int = 0
    parts: int = 1
    gap: int = 0

    def cut(self, start: int, size: int) -> "Values":
        """Out of each part."""
        return self._replace(start=self.start + start, size=size)

    def split(self, *sizes: int) -> list["Values"]:
        return [self.cut(sum(sizes[:index]), size) for index, size in enumerate(sizes)]

    def in_parts(self, size: int) -> "Values":
        """Its parts must lie side by side."""
        return self._replace(size=size, parts=self.parts * self.size // size, gap=size)

    def whole(self) -> "Values":
        return self.in_parts(self.parts * self.size)

    def fields(self) -> tuple[int, ...]:
        """As `jobs.OPERAND`."""
        item = self.dtype.itemsize
        _need(self.start + (self.parts - 1) * self.gap + self.size <= self.stride, "matrices that fit together")
        return self.buffer, self.stride * item, self.start * item, self.gap * item, NUMBERS[self.dtype]


class Program:
    """It keeps alive the tensors that its steps know by address alone."""

    def __init__(self, dtype: torch.dtype, given: Mapping[str, Tensor]) -> None:
        """`dtype` is that of the activations. `given` are like the tensors that each pass will be given."""
        self.dtype = dtype
        self.steps: list[tuple[Any, ...]] = []
        self.buffers = dict.fromkeys(given, 0)  # the bytes of scratch memory that each needs for a token
        self._given = given
        self._alive: list[Any] = []

    def given(self, which: Given) -> Values:
        like = self._given[which.name]
        _need(like.dtype in NUMBERS, f"another dtype than {like.dtype} on this CPU")
        return Values(list(self.buffers).index(which.name), like.dtype, like.shape[1], which.size, which.start)

    def buffer(self, name: str, size: int, dtype: torch.dtype | None = None) -> Values:
        """What it held under that `name` is lost. It has whole vectors."""
        dtype, stride = dtype or self.dtype, parts(size, LANES) * LANES
        # One for each stride, or a token's part would overlap that of another, which another thread may be using.
        name = f"{name}, {stride * dtype.itemsize} bytes"
        self.buffers[name] = stride * dtype.itemsize
        return Values(list(self.buffers).index(name), dtype, stride, size)

    def step(self, kind: int, source: Values, result: Values | None = None, **fields: Any) -> Values:
        """Over the parts of `source`, and by default in place."""
        result = result or source
        fields = dict(kind=kind, size=source.size, count=source.parts, source=source, result=result) | fields
        own = {name: value.fields() if isinstance(value, Values) else value for name, value in fields.items()}
        self.steps.append(tuple((_BLANK_STEP | own).values()))
        return result

    def normalise(self, source: Values, norm: Norm | None, result: Values | None = None) -> Values:
        if norm is None:
            return source
        if source.parts > 1 and norm.weight is not None and len(norm.weight) > source.size:  # over all parts together
            return self.normalise(source.whole(), norm).in_parts(source.size)
        weights = self._address(norm.weight, self.dtype, (source.size,))
        return self.step(steps.NORMALISE, source, result, mode=norm.mode, weights=weights, number=norm.epsilon)

    def add(self, total: Values, other: Values, scale: float = 1) -> Values:
        return self.step(steps.ADD, total, other=other, number=scale)

    def activate(self, values: Values, gates: Values, activation: int, result: Values | None = None) -> Values:
        return self.step(steps.ACTIVATE, values, result, other=gates, mode=activation, width=gates.size)

    def multiply(self, source: Values, linears: Sequence[Linear], name: str) -> Values:
        """Their outputs, side by side. `source` is a whole buffer."""
        matrices, widths = [linear.matrix for linear in linears], [linear.matrix.width for linear in linears]
        _need(all(linear.depth == source.size for linear in linears), "matrices that fit together")
        result = self.buffer(name, sum(widths))
        _need(not any(width % LANES for width in widths[:-1]), f"matrices that give a multiple of {LANES} numbers")
        if min(widths) >= STRIP:
            self._product(steps.MULTIPLY, source, result, matrices, width=result.stride)
        else:
            _need(len(linears) == 1 and matrices[0].bias is None, f"at least {STRIP} lines in a matrix")
            self._dots(source, matrices[0].weight, result)
        for linear, own in zip(linears, result.split(*widths), strict=True):
            for up, down, scale in linear.updates:
                low = self._dots(source, down, self.buffer("low rank", len(down), down.dtype))
                self.add(own, self._dots(low, up, self.buffer("update", own.size, up.dtype)), scale)
        return result

    def attend(self, queries: Values, layer: Attention) -> Values:
        _need(layer.size % 32 == 0 and queries.parts % layer.kv_heads == 0, "a head size that is a multiple of 32")
        result = self.buffer("mixed", queries.parts * layer.size).in_parts(layer.size)
        own = dict(mode=layer.is_eager, groups=layer.kv_heads, window=layer.window, number=layer.scale, cap=layer.cap)
        return self.step(steps.ATTEND, queries, result, cache=layer.cache, worker=attention_worker().address, **own)

    def rotate(self, heads: Values, cosines: Given, sines: Given) -> None:
        _need(cosines.size % 32 == 0 and cosines.size <= heads.size, "a multiple of 32 numbers that RoPE turns")
        self.step(steps.ROTATE, heads.cut(0, cosines.size), other=self.given(cosines), extra=self.given(sines))

    def recur(self, channels: Values, betas: Values, decays: Values, layer: DeltaNet) -> Values:
        _need(layer.key_size % 16 == layer.value_size % 16 == 0, "delta-net heads whose size is a multiple of 16")
        table = torch.cat([part.float().flatten() for part in (layer.taps.T, layer.rates, layer.biases)])
        weights = self._address(table, torch.float32, (layer.taps.shape[1] * channels.size + 2 * betas.size,))
        result = self.buffer("mixed", betas.size * layer.value_size).in_parts(layer.value_size)
        sizes = dict(size=layer.key_size, width=layer.value_size, count=betas.size, groups=layer.key_heads)
        own = dict(other=betas, extra=decays, weights=weights, window=layer.taps.shape[1], cache=layer.cache)
        return self.step(steps.RECUR, channels, result, worker=delta_worker().address, **sizes, **own)

    def route(self, logits: Values, layer: Experts) -> tuple[Values, Values]:
        """The chosen experts, and their shares. Scaled shares stay float32."""
        _need(layer.chosen <= logits.size == len(layer.inputs.matrix.weight), "a logit for each expert")
        chosen = self.buffer("chosen", layer.chosen, torch.float32)
        shares = self.buffer("shares", layer.chosen, None if layer.scales is None else torch.float32)
        own = dict(mode=layer.normalises, weights=self._address(layer.scales, self.dtype, (logits.size,)))
        return chosen, self.step(
            steps.ROUTE, logits, shares, other=chosen, count=chosen.size, groups=logits.size, **own
        )

    def multiply_each(self, source: Values, linear: Linear, chosen: Values, name: str) -> Values:
        """A token's parts in `source` are not its own: they are in the order of their experts."""
        width = linear.matrix.width
        _need(linear.depth == source.size and width >= STRIP and width % LANES == 0, "experts that fit together")
        result = self.buffer(name, source.parts * width).in_parts(width)
        return self._product(steps.MULTIPLY_EACH, source, result, [linear.matrix], width=width, other=chosen)

    def _product(self, kind: int, source: Values, result: Values, matrices: Sequence[Matrix], **fields: Any) -> Values:
        dtype = matrices[0].weight.dtype if matrices[0].weight.dtype in (torch.int8, PACKED) else self.dtype
        _need(source.size % DEPTH_UNIT == 0, f"matrices that read a multiple of {DEPTH_UNIT} numbers")
        for matrix in matrices:
            one = matrix.weight[0] if kind == steps.MULTIPLY_EACH else matrix.weight
            self._address(one, dtype, stored_shape(dtype, matrix.width, source.size))
            self._address(matrix.bias, self.dtype, (matrix.width,))
        records = np.concatenate([matrix.records() for matrix in matrices])
        self._alive += [matrices, records]
        fields |= dict(worker=worker_for(dtype, False).address, prompt_worker=worker_for(dtype, True).address)
        own = dict(weights=records.ctypes.data, groups=len(records), storage=STORAGE[dtype])
        return self.step(kind, source, result, **own, **fields)

    def _dots(self, source: Values, weight: Tensor, result: Values) -> Values:
        _need(weight.dtype in NUMBERS, f"no weights of {weight.dtype}")
        weights = self._address(weight, weight.dtype, (result.size, source.size))
        return self.step(steps.DOTS, source, result, weights=weights, storage=NUMBERS[weight.dtype], width=result.size)

    def _address(self, weight: Tensor | None, dtype: torch.dtype, shape: tuple[int, ...]) -> int:
        fits = weight is None or (is_plain(weight, dtype) and weight.shape == shape and weight.is_contiguous())
        _need(fits, "weights that are contiguous, of one dtype and in memory")
        self._alive.append(weight)
        return address(weight)


def _need(holds: bool, what: str) -> None:
    if not holds:
        raise Unfit(f"the kernels need {what}")
