"""Which fast path each module of a model gets."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from torch import nn

from .. import compat
from .attention import FastAttention
from .faults import attempt
from .fused_layer import FusedLayer
from .growth import Growth, current_growth
from .linear import FastProduct
from .run_ahead import RunAhead
from .swap import FastPath, is_large_matrix
from .tensors import NUMBERS


def fast_paths(models: dict[nn.Module, list[nn.Module]], ending: contextlib.ExitStack) -> dict[nn.Module, FastPath]:
    """For one call, which closes `ending`. `models` has the modules of each that may be swapped."""
    growth = Growth()
    ending.callback(attempt, growth.close)
    ending.callback(current_growth.reset, current_growth.set(growth))
    paths: dict[nn.Module, FastPath] = {}

    def add_all() -> None:
        for model, modules in models.items():
            paths.update(_paths_of(model, modules, growth))

    attempt(add_all)  # a fault keeps the paths that came before it
    return paths


def _paths_of(model: nn.Module, modules: list[Any], growth: Growth) -> Iterator[tuple[nn.Module, FastPath]]:
    kinds: set[type[nn.Module]] = {type(module) for module in modules}
    stock = {kind for kind in kinds if compat.is_stock(kind.forward)}
    matrices = [module for module in modules if type(module) in stock and is_large_matrix(module)]
    matrices = [module for module in matrices if module.weight.dtype in NUMBERS]
    if not matrices:
        return
    for module in matrices:
        yield module, FastProduct(module)
    attending = {kind for kind in stock if compat.uses_attention_interface(kind)}
    for module in modules:
        if type(module) in attending and hasattr(module, "config"):
            yield module, FastAttention(growth)
    layers = [module for module in modules if type(module) in stock and compat.is_llama_layer(module)]
    ahead = RunAhead()
    fused = [(layer, FusedLayer(model, matrices[0].weight.dtype, growth, ahead)) for layer in layers]
    for (_, path), follower in itertools.pairwise(fused):
        path.follower = follower
    yield from fused
