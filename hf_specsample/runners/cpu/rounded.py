"""A view of a model whose matrices are those of a rounded copy. The model's own modules are never changed."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels import int4
from ...kernels.linear import PACKED, Matrix, product
from .. import compat
from ..views import without_hooks
from .projections import Projection
from .swap import is_long_prompt

_EXACT_LOGITS = 32  # the likeliest tokens of a row


class RoundedLayer:
    """The `forward` of a layer in the view."""

    def __init__(self, matrix: Matrix, bias: Tensor | None) -> None:
        self.matrix = matrix._replace(bias=bias)
        self.exact: Tensor | None = None  # an output layer's own weight, for its largest logits
        self.before: Callable[[Tensor], None] | None = None  # is shown the inputs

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


class RoundedModel:
    """Made for one call, so all that the copy does not hold, such as norms and biases, is the model's of that time."""

    def __init__(self, model: nn.Module, projections: Sequence[Projection], matrices: Sequence[Matrix]) -> None:
        self.view = without_hooks(model)
        self.layers: list[RoundedLayer] = []
        self._tables: list[tuple[Any, nn.Module]] = []  # offloaded embeddings, each with its view
        self._outputs: list[tuple[Projection, RoundedLayer]] = []
        for path, module in model.named_modules(remove_duplicate=False):
            self._detach(module, self.view.get_submodule(path))
        for projection, matrix in zip(projections, matrices, strict=True):
            module = projection.module
            bias = None if module.bias is None else compat.stored_weight(module, "bias").contiguous()
            self.layers.append(rounded := RoundedLayer(matrix, bias))
            self._replace(projection, rounded)
            is_coarse = projection.is_output and matrix.weight.dtype == PACKED
            if is_coarse and not projection.updates and not projection.is_transposed:
                self._outputs.append((projection, rounded))
        for view in list(self.view.modules()):  # `torch.compile`'s wrappers would run the model's own modules
            compat.set_children(view, {name: compat.original(child) for name, child in compat.children(view).items()})

    @contextlib.contextmanager
    def with_tables(self) -> Iterator[None]:
        """Around a round's steps, which read a few rows of the embeddings and of the output layer.

        Offloaded ones are mapped in for this long, while no pass of the target needs the room.
        """
        try:
            for module, view in self._tables:
                compat.set_weights(view, weight=compat.stored_weight(module, "weight"))
            for projection, rounded in self._outputs:
                rounded.exact = projection.weight()
            yield
        finally:
            for module, view in self._tables:
                compat.set_weights(view, weight=module.weight)
            for _, rounded in self._outputs:
                rounded.exact = None

    def _detach(self, module: nn.Module, view: nn.Module) -> None:
        """Keep a pass of `view` from changing `module`, and from reading small weights from disk."""
        vars(view)["training"] = False
        compat.separate_tensors(view)
        if compat.offloads_children(module):
            return
        if compat.has_offloaded_weights(module):
            own = dict(module.named_parameters(recurse=False))
            if isinstance(module, nn.Embedding):
                self._tables.append((module, view))
            elif any(weight.ndim > 1 for weight in own.values()) or any(b.is_meta for b in module.buffers(False)):
                return  # accelerate brings it in for each pass, unless the copy takes its place
            else:
                compat.set_weights(view, **{name: compat.stored_weight(module, name) for name in own})
        vars(view).pop("forward", None)

    def _replace(self, projection: Projection, rounded: RoundedLayer) -> None:
        view = self.view.get_submodule(projection.path)
        view = compat.adapted_layer(view) or view
        vars(view)["forward"] = rounded
        parent_path, _, name = projection.path.rpartition(".")
        parent = self.view.get_submodule(parent_path)
        compat.set_children(parent, compat.children(parent) | {name: view})
