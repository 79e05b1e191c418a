"""A view of a model whose matrices are those of a copy that the CPU kernels multiply."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels import int4
from ...kernels.linear import PACKED, Matrix, product
from .. import compat
from ..projections import Projection
from ..replaced import Replaced, bias_of
from .swap import is_long_prompt

_EXACT_LOGITS = 32  # the likeliest tokens of a row decide the guess, so they come from the layer's own weight


class RoundedLayer:
    """The `forward` of a layer in the view."""

    def __init__(self, matrix: Matrix, bias: Tensor | None) -> None:
        self.matrix = matrix._replace(bias=bias)
        self.exact: Tensor | None = None  # an output layer's own weight, for its largest logits
        self.before: Callable[[Tensor | None], None] | None = None  # is shown the inputs

    def __call__(self, inputs: Tensor) -> Tensor:
        if self.before is not None:
            self.before(inputs)
        # The dtype must be the one that the layer itself gives, or the target's cache would be converted.
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else inputs.dtype
        bias = None if self.matrix.bias is None else self.matrix.bias.to(dtype)
        read = int4.padded(inputs.to(dtype)) if self.matrix.weight.dtype == PACKED else inputs.to(dtype)
        output = product(read, self.matrix._replace(bias=bias), is_prompt=is_long_prompt(read[..., 0].numel()))
        if self.exact is None:
            return output
        best = output.topk(min(_EXACT_LOGITS, output.shape[-1]), sorted=False).indices
        logits = (nn.functional.embedding(best, self.exact).float() * inputs.float()[..., None, :]).sum(-1)
        return output.scatter_(-1, best, (logits if bias is None else logits + bias[best]).to(dtype))


class RoundedExperts:
    """The `forward` of a stack of experts in the view."""

    def __init__(self, gate: Callable[[Tensor], Tensor], *layers: RoundedLayer) -> None:
        self.matrices = [layer.matrix for layer in layers]
        self._gate, self._layers = gate, layers

    def __call__(self, inputs: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        for layer, seen in zip(self._layers, (inputs, None), strict=True):  # each expert has channels of its own
            if layer.before is not None:
                layer.before(seen)
        output = torch.zeros_like(inputs)
        for expert in chosen.unique().tolist():
            first, second = (RoundedLayer(matrix.of_expert(expert), None) for matrix in self.matrices)
            tokens, ranks = (chosen == expert).nonzero(as_tuple=True)
            own = second(self._gate(first(inputs[tokens]))) * shares[tokens, ranks, None]
            output.index_add_(0, tokens, own.to(output.dtype))
        return output


class RoundedModel(Replaced):
    def __init__(self, model: nn.Module, projections: Sequence[Projection], matrices: Sequence[Matrix]) -> None:
        pairs = zip(projections, matrices, strict=True)
        self.layers = [RoundedLayer(matrix, bias_of(projection.module)) for projection, matrix in pairs]
        products: list[Any] = list(self.layers)
        for index, projection in enumerate(projections):
            if projection.name == compat.EXPERTS_WEIGHTS[1]:  # the second of the two stands for the module
                gate = compat.gate_of_experts(projection.module)
                products[index] = RoundedExperts(gate, *self.layers[index - 1 : index + 1])
        super().__init__(model, projections, products)
        self._outputs = [
            (projection, layer)
            for projection, layer in zip(projections, self.layers, strict=True)
            if projection.is_output and layer.matrix.weight.dtype == PACKED
            if not projection.updates and not projection.is_transposed
        ]

    @contextlib.contextmanager
    def with_tables(self) -> Iterator[None]:
        """The steps also read a few rows of a coarse output layer's own weight."""
        try:
            for projection, rounded in self._outputs:
                rounded.exact = projection.weight()
            with super().with_tables():
                yield
        finally:
            for _, rounded in self._outputs:
                rounded.exact = None
