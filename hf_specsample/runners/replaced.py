"""A view of a model whose matrices are replaced by those of a copy. The model's own modules are never changed."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from . import compat
from .projections import Projection
from .views import without_hooks

Product = Callable[..., Tensor]


class Replaced:
    """Made for one call, so all that the copy does not hold, such as norms and biases, is the model's of that time."""

    def __init__(self, model: nn.Module, projections: Sequence[Projection], products: Sequence[Product]) -> None:
        self.view = without_hooks(model)
        self._tables: list[tuple[Any, nn.Module]] = []  # offloaded embeddings, each with its view
        for path, module in model.named_modules(remove_duplicate=False):
            self._detach(module, self.view.get_submodule(path))
        for projection, product in zip(projections, products, strict=True):
            self._replace(projection, product)
        for view in list(self.view.modules()):  # `torch.compile`'s wrappers would run the model's own modules
            compat.set_children(view, {name: compat.original(child) for name, child in compat.children(view).items()})

    @contextlib.contextmanager
    def with_tables(self) -> Iterator[None]:
        """Around a round's steps. Offloaded embeddings are brought in while no pass of the target needs the room."""
        try:
            for module, view in self._tables:
                compat.set_weights(view, weight=brought_in(module, "weight"))
            yield
        finally:
            for module, view in self._tables:
                compat.set_weights(view, weight=module.weight)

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
                compat.set_weights(view, **{name: brought_in(module, name) for name in own})
        for name in compat.FORWARD_NAMES:
            vars(view).pop(name, None)

    def _replace(self, projection: Projection, product: Product) -> None:
        view = self.view.get_submodule(projection.path)
        view = compat.adapted_layer(view) or view
        vars(view)["forward"] = product
        parent_path, _, name = projection.path.rpartition(".")
        parent = self.view.get_submodule(parent_path)
        compat.set_children(parent, compat.children(parent) | {name: view})


def brought_in(module: nn.Module, name: str) -> Tensor:
    """One of its weights, where it computes."""
    return compat.stored_weight(module, name).to(compat.compute_device(module))


def bias_of(module: Any) -> Tensor | None:
    return None if getattr(module, "bias", None) is None else brought_in(module, "bias").contiguous()
