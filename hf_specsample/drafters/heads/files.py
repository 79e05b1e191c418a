"""A saved head's config and tensors, read as data. No code that comes with it is ever run."""

import functools
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers as tf
from torch import Tensor, nn

from ...config import is_count
from ...runners import compat

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_NAMED = 4  # tensors in an error message


class Saved:
    """A folder or Hub repository. Tensors are named without the `model.` that some trainers put first."""

    def __init__(self, name: str) -> None:
        self.name = name

    def path(self, file: str) -> str | None:
        try:
            return tf.utils.cached_file(self.name, file)
        except OSError:
            return None

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        if (path := self.path("config.json")) is None:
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

    def has_weights(self) -> bool:
        return any(self.path(file) or self.path(f"{file}.index.json") for file in _WEIGHTS)

    @functools.cached_property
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
        for file in _WEIGHTS:
            if path := self.path(file):
                return [path]
            if index := self.path(f"{file}.index.json"):
                shards = sorted(set(self._json(index).get("weight_map", {}).values()))
                return [self.path(shard) or f"{self.name}/{shard}" for shard in shards]  # a missing one fails by name
        return []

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
