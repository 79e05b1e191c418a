"""Which of a model's matrices the copy holds, and their weights as they are now."""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import transformers as tf
from torch import Tensor, nn

from .. import compat

_FEWEST_LINES = 16  # that fill the widest vector
_SAMPLES = 5  # along each side of a weight, in its mark


class Layer(NamedTuple):
    """A `Linear` or `Conv1D`, with the LoRA around it if that can be added to its weight."""

    path: str  # of the outer of the two
    module: Any
    updates: list[compat.LowRank]
    is_head: bool

    @property
    def is_transposed(self) -> bool:
        return type(self.module) is not nn.Linear

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of outputs and inputs."""
        first, second = self.module.weight.shape
        return (second, first) if self.is_transposed else (first, second)

    def weight(self) -> Tensor:
        """[outputs, inputs], read from disk if it is offloaded."""
        weight = compat.stored_weight(self.module, "weight")
        weight = weight.T if self.is_transposed else weight
        for up, down, scale in self.updates:
            weight = weight.float().addmm(up.float(), down.float(), alpha=scale)
        return weight

    def mark(self) -> Hashable:
        """It changes when `weight` does."""
        own = compat.weight_store(self.module) if compat.has_offloaded_weights(self.module) else self.module.weight
        return _mark(own), *((_mark(up), _mark(down), scale) for up, down, scale in self.updates)


def layers_of(model: tf.PreTrainedModel) -> list[Layer]:
    """The plain matrices that take part in a decoding step. An encoder or a vision tower does not."""
    in_step, in_head = _step_modules(model), set(_head(model).modules())
    layers = [Layer(path, module, updates, module in in_head) for path, module, updates in _plain_layers("", model)]
    return [layer for layer in layers if layer.module in in_step and layer.shape[0] >= _FEWEST_LINES]


def _plain_layers(path: str, module: nn.Module) -> Iterator[tuple[str, nn.Module, list[compat.LowRank]]]:
    wrapped, updates = compat.adapted_layer(module), compat.lora_updates(module)
    if _is_plain(inner := module if updates is None else wrapped):
        yield path, inner, updates or []
        return
    for name, child in module.named_children():
        if wrapped is None or child is wrapped:  # an adapter's own matrices are small
            yield from _plain_layers(f"{path}.{name}" if path else name, child)


def share_of_step(model: tf.PreTrainedModel, layers: list[Layer]) -> float:
    """How much of the weights that a decoding step reads is in `layers`."""
    read = [module for module in _step_modules(model) if not isinstance(module, nn.Embedding)]
    total = sum(weight.numel() for module in read for weight in compat.own_weights(module))
    return sum(layer.module.weight.numel() for layer in layers) / max(total, 1)


def _step_modules(model: tf.PreTrainedModel) -> set[nn.Module]:
    return {*model.get_decoder().modules(), *_head(model).modules()}


def _head(model: tf.PreTrainedModel) -> nn.Module:
    return model.get_output_embeddings() or nn.Identity()


def _is_plain(module: Any) -> bool:
    """Quantised and sharded weights are subclasses."""
    weight = module.weight if type(module) in compat.MATRIX_LAYERS else None
    return type(weight) is nn.Parameter and weight.is_floating_point()


def _mark(weight: Any) -> Hashable:
    """Writes through `.data` leave no version, so some values are read too."""
    if not isinstance(weight, Tensor):
        return id(weight)
    samples = weight.detach()[tuple(slice(None, None, side // _SAMPLES + 1) for side in weight.shape)]
    return id(weight), compat.version_of(weight), samples.float().numpy().tobytes()
