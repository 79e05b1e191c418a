"""A saved head's config and tensors, read as data. No code that comes with it is ever run."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor, nn

from ...config import is_count
from ...lazy import lazy
from ...location import Location
from ...runners import compat

_NAMED = 4  # tensors in an error message


class Saved(Location):
    """Tensors are named without the `model.` that some trainers put first."""

    @classmethod
    def at(cls, location: Location) -> "Saved":
        return cls(location.name, location.trust_remote_code, location.options)

    @lazy
    def config(self) -> dict[str, Any]:
        if (path := self.file("config.json")) is None:
            raise OSError(f"{self.name!r} has no config.json, so it holds no head")
        return self._json(path)

    @property
    def shapes(self) -> dict[str, torch.Size]:
        """Empty if it has no file of weights."""
        return {name: tensor.shape for name, tensor in self._headers.items()}

    @property
    def dtype(self) -> torch.dtype:
        """That of its largest tensor."""
        return max(self._headers.values(), key=Tensor.numel).dtype

    @lazy
    def _headers(self) -> dict[str, Tensor]:
        return self.tensors("meta")

    def tensors(self, device: str = "cpu") -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for path in self._weight_files():
            try:
                tensors |= compat.read_tensors(path, device)
            except Exception as error:  # safetensors, pickle and zip each have errors of their own
                raise OSError(f"could not read the weights in {path} ({error})") from error
        return {name.removeprefix("model."): tensor for name, tensor in tensors.items()}

    def matching(self, pattern: str) -> dict[str, Tensor]:
        """A few tensors of a large safetensors checkpoint, under their full names."""
        tensors: dict[str, Tensor] = {}
        for path in self._weight_files():
            with safetensors.safe_open(path, "pt") as file:
                tensors |= {name: file.get_tensor(name) for name in filter(re.compile(pattern).search, file.keys())}
        return tensors

    def _weight_files(self) -> list[str]:
        if (path := self.weights_file()) is None:
            return []
        if not path.endswith(".index.json"):
            return [path]
        shards = sorted(set(self._json(path).get("weight_map", {}).values()))
        return [self.file(shard) or f"{self.name}/{shard}" for shard in shards]  # a missing one fails by name

    @staticmethod
    def _json(path: str) -> dict[str, Any]:
        try:
            value = json.loads(Path(path).read_bytes())
        except ValueError as error:
            raise OSError(f"{path} is not valid JSON ({error})") from None
        if not isinstance(value, dict):
            raise OSError(f"{path} holds no JSON object")
        return value


def layer_ids(saved: Saved, settings: Mapping[str, Any], key: str) -> tuple[int, ...]:
    """From a part of its config. Empty if that gives none."""
    ids = settings.get(key) or []
    if not isinstance(ids, list) or not all(map(is_count, ids)):
        raise ValueError(f"{key} in the config of the head {saved.name!r} must be a list of layer numbers, not {ids!r}")
    return tuple(ids)


def require_weights(name: str, skeleton: nn.Module, shapes: Mapping[str, torch.Size]) -> None:
    """Raises unless `shapes` are exactly those of the `skeleton`'s tensors."""
    expected = {key: tensor.shape for key, tensor in skeleton.state_dict().items()}
    if missing := expected.keys() - shapes.keys():
        raise ValueError(f"the head {name!r} lacks weights: {listed(missing)}")
    if unknown := shapes.keys() - expected.keys():
        raise ValueError(f"the head {name!r} has an unknown layout: nothing here computes with {listed(unknown)}")
    for key, shape in expected.items():
        if shapes[key] != shape:
            sizes = f"{key} is {list(shapes[key])}, where {list(shape)} is expected"
            raise ValueError(f"the weights of the head {name!r} do not fit its config: {sizes}")


def listed(names: Any) -> str:
    names = sorted(names)
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if len(names) > _NAMED else "")
