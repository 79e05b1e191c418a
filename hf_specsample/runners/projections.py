"""Which of a model's matrices a rounded copy holds, and their weights as they are now."""

import math
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import transformers as tf
from torch import Tensor, nn

from . import compat
from .changes import mark

_FEWEST_LINES = 32  # that the kernels take in any product


class Projection(NamedTuple):
    """A `Linear` or `Conv1D`, with the LoRA around it if that can be added to its weight; or a stack of experts."""

    path: str  # of the outer of the two
    module: Any
    updates: list[compat.LowRank]
    is_output: bool
    name: str = "weight"

    @property
    def is_transposed(self) -> bool:
        return type(self.module) is not nn.Linear and self.name == "weight"

    @property
    def shape(self) -> tuple[int, ...]:
        """The numbers of outputs and inputs, after that of any experts."""
        return tuple(getattr(self.module, self.name).shape)[:: -1 if self.is_transposed else 1]

    def weight(self) -> Tensor:
        """[outputs, inputs], with the LoRA merged, and read from disk if it is offloaded."""
        weight = compat.stored_weight(self.module, self.name)
        weight = weight.T if self.is_transposed else weight
        for up, down, scale in self.updates:
            weight = weight.to(up.device).float().addmm(up.float(), down.float(), alpha=scale)
        return weight

    def mark(self) -> Hashable:
        """It changes when `weight` does."""
        is_offloaded = compat.has_offloaded_weights(self.module)
        own = id(compat.weight_store(self.module)) if is_offloaded else mark(getattr(self.module, self.name))
        return own, *((mark(up), mark(down), scale) for up, down, scale in self.updates)


def projections_of(model: nn.Module, *, on_card: bool = False) -> list[Projection]:
    """The plain matrices that take part in a decoding step. An encoder or a vision tower does not.

    A router is left out, as a small error there picks other experts. So are experts `on_card`, where
    bitsandbytes multiplies.
    """
    in_step, in_output = _step_modules(model), _output_modules(model)
    found = [
        Projection(path, module, updates, module in in_output, name) for path, module, updates, name in _walk("", model)
    ]
    found = [one for one in found if len(one.shape) == 2 or not on_card]
    return [one for one in found if one.module in in_step and one.shape[-2] >= _FEWEST_LINES]


def plain_layer(module: nn.Module) -> Any:
    """`module` if it is a plain matrix, or the one inside it if it adds a plain LoRA. Otherwise None."""
    inner = module if compat.lora_updates(module) is None else compat.adapted_layer(module)
    weight = inner.weight if type(inner) in compat.MATRIX_LAYERS else None
    return inner if type(weight) is nn.Parameter and weight.is_floating_point() else None  # quantised ones are not


def share_of_step(model: tf.PreTrainedModel, projections: list[Projection]) -> float:
    """How much of the weights that a decoding step reads is in `projections`."""
    read = [module for module in _step_modules(model) if not isinstance(module, nn.Embedding)]
    total = sum(weight.numel() for module in read for weight in compat.own_weights(module))
    return sum(math.prod(projection.shape) for projection in projections) / max(total, 1)


def _walk(path: str, module: nn.Module) -> Iterator[tuple[str, nn.Module, list[compat.LowRank], str]]:
    if (inner := plain_layer(module)) is not None:
        yield path, inner, compat.lora_updates(module) or [], "weight"
        return
    if compat.is_plain_experts(module):
        yield from ((path, module, [], name) for name in compat.EXPERTS_WEIGHTS)
    wrapped = compat.adapted_layer(module)
    for name, child in module.named_children():
        if (wrapped is None or child is wrapped) and name != "router":  # an adapter's own matrices are small
            yield from _walk(f"{path}.{name}" if path else name, child)


def _step_modules(model: Any) -> set[nn.Module]:
    decoder = model.get_decoder() if isinstance(model, tf.PreTrainedModel) else model
    return {*decoder.modules(), *_output_modules(model)}


def _output_modules(model: Any) -> set[nn.Module]:
    output = model.get_output_embeddings() if isinstance(model, tf.PreTrainedModel) else None
    return set() if output is None else set(output.modules())
