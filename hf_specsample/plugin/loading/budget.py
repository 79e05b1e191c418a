"""Sharing out memory: each draft whole on the fastest device that holds it, the caches, and the rest to the target."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
import transformers as tf
from accelerate.utils import calculate_maximum_sizes, get_max_memory

from ...runners import caches

Device = int | str  # accelerate's names: a GPU's number, "mps" or "cpu"
_USABLE = 0.9  # of a device's free memory; activations need the rest


@dataclass(frozen=True)
class Footprint:
    """In bytes."""

    weights: int
    largest_layer: int
    cache: int

    @classmethod
    def of(cls, model: tf.PreTrainedModel, tokens: int) -> "Footprint":
        weights, (largest_layer, _) = calculate_maximum_sizes(model)
        bits = _bits(getattr(model.config, "quantization_config", None) or {})
        scale = bits / (8 * model.dtype.itemsize) if bits else 1
        return cls(int(weights * scale), int(largest_layer * scale), caches.bytes_for(model, tokens))


class Budget:
    """The bytes left on each device, fastest first."""

    def __init__(self, max_memory: Mapping[Device, int | str] | None) -> None:
        if max_memory is None:
            self._left = {device: int(size * _USABLE) for device, size in get_max_memory().items()}
        else:
            self._left = {device: size for device, size in get_max_memory(dict(max_memory)).items() if device != "disk"}
        self._least_layers = 2  # accelerate keeps room for one layer to be read in beside those that stay
        if not self._left:
            raise ValueError('max_memory must name a device to compute on: a GPU\'s number, "mps" or "cpu"')

    def place_draft(self, name: str, draft: Footprint, chosen: Device | torch.device | None) -> Device | torch.device:
        needed = draft.weights + draft.cache
        if chosen is not None and _key(chosen) not in self._left:
            return chosen
        candidates = self._left if chosen is None else {_key(chosen): self._left[_key(chosen)]}
        for device, size in candidates.items():
            if size >= needed:
                self._left[device] -= needed
                return device
        raise _shortage(f"the draft {name!r} and its cache need {readable(needed)} on one device", needed, candidates)

    def for_a_copy(self, target: Footprint) -> Device | None:
        """Where the target's 4-bit copy would run: on the CPU, or on the one GPU that it is offloaded from."""
        device, *others = [device for device, size in self._left.items() if device != "cpu" and size] or ["cpu"]
        is_offloaded = isinstance(device, int) and not others and self._left[device] < target.weights + target.cache
        return device if is_offloaded or device == "cpu" else None

    def beside(self, device: Device, target: Footprint) -> int:
        """The bytes that the whole `target` would leave on `device`; negative if it must be offloaded."""
        return self._left.get(device, 0) - target.weights - target.cache

    def place_copy(self, device: Device, size: int, target: Footprint) -> str | None:
        """Keep `size` bytes for the target's 4-bit copy, or else say why not. The target may go to disk."""
        needed, left = size + target.cache + target.largest_layer, self._left.get(device, 0)
        if needed > left:
            need = f"needs {readable(needed)} with the target's cache and largest layer"
            return f"{need}, and {readable(left)} were left; raise max_memory or lower cache_tokens"
        self._left[device] -= size
        self._least_layers = 1
        return None

    def for_target(self, name: str, target: Footprint) -> dict[Device, int]:
        """What the target's weights may take on each device. Whatever does not fit stays on disk."""
        # A layer's cache lies where the layer computes, and offloaded layers compute on an accelerator if there is one.
        computing = {device: size for device, size in self._left.items() if device != "cpu" and size} or self._left
        total = max(sum(computing.values()), 1)
        room = {device: size - target.cache * computing.get(device, 0) // total for device, size in self._left.items()}
        least = min(target.weights, self._least_layers * target.largest_layer)
        if sum(room.values()) < target.weights and max(room.values()) < least:
            needed = least + target.cache
            need = f"even offloaded, the target {name!r} and its cache need {readable(needed)}"
            raise _shortage(need, needed, self._left)
        return {device: max(size, 0) for device, size in room.items()}


def readable(size: float) -> str:
    for unit, name in ((1e9, "GB"), (1e6, "MB")):
        if size >= unit:
            return f"{size / unit:.1f} {name}"
    return f"{size / 1e3:.1f} kB"


def label(device: Device | torch.device) -> str:
    return f"GPU {device}" if isinstance(device, int) else str(device)


def _bits(quantization: Mapping[str, int]) -> int | None:
    """A quantised checkpoint's bits for each weight; the skeleton has the shapes of the unquantised model."""
    return quantization.get("bits") or next((bits for bits in (4, 8) if quantization.get(f"load_in_{bits}bit")), None)


def _key(device: Device | torch.device) -> Device:
    if isinstance(device, int):
        return device
    device = torch.device(device)
    return device.type if device.type in ("cpu", "mps") else device.index or 0


def _shortage(need: str, needed: int, left: Mapping[Device, int]) -> MemoryError:
    device, size = max(left.items(), key=lambda item: item[1])
    return MemoryError(
        f"{need}, but the most left is {readable(size)} on {label(device)}: {readable(needed - size)} short. "
        "Raise max_memory, lower cache_tokens, or use a smaller draft or dtype"
    )
