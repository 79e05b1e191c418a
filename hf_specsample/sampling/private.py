"""A private generator for code that takes none, such as stock `generate`."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# torch's functions and methods that take a `generator`.
_DRAWS = {"multinomial", "bernoulli", "normal", "rand", "randn", "randint", "randperm"}
_FILLS = {"bernoulli_", "exponential_", "normal_", "uniform_", "kaiming_uniform_"}
# Older releases of torch give these none.
_AS_FILL = {"rand_like": "uniform_", "randn_like": "normal_"}


class PrivateDraws(TorchFunctionMode):
    """Inside it, this thread draws what it would after `torch.manual_seed(seed)`.

    The global generator is left to the other threads, so they need not wait.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seed = seed
        self._generators: dict[torch.device, torch.Generator] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", None)
        if kwargs.get("generator") is not None:
            return function(*args, **kwargs)
        if name in _AS_FILL:
            empty = torch.empty_like(*args, **kwargs)
            return getattr(empty, _AS_FILL[name])(generator=self._generator(empty.device))
        if name in _DRAWS or name in _FILLS:
            kwargs = kwargs | {"generator": self._generator(_device_of(args, kwargs))}
        return function(*args, **kwargs)

    def _generator(self, device: torch.device) -> torch.Generator | None:
        if device.type == "meta":
            return None
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(self._seed)
        return self._generators[device]


def _device_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.device:
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    return tensors[0].device if tensors else torch.empty(0, device=kwargs.get("device")).device
