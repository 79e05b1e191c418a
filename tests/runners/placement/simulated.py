"""Make-believe CUDA devices, to follow the device path without one.

Every tensor stays on the CPU, and carries a note of the device that it would be on. Mixing devices and float64 raise,
and each call that would make the host wait for a real device is recorded.
"""

import sys
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
# These need a tensor's values on the host, or return one whose shape depends on them.
READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__contains__", "is_nonzero", "equal"}
READS |= {"allclose", "nonzero", "argwhere", "masked_select", "unique", "bincount", "arange"}
INDEXING = {"__getitem__", "__setitem__"}
PROPERTIES = {"device": lambda at: at, "is_cpu": lambda at: at == CPU, "is_cuda": lambda at: at != CPU}


def home(tensor):
    return getattr(tensor, "simulated_device", CPU)


def place(model, device="cuda:0"):
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.simulated_device = torch.device(device)
    return model


def before(kind, name, action):
    """A context in which `action()` precedes each call of that method."""
    method = getattr(kind, name)
    return mock.patch.object(kind, name, lambda *args, **kwargs: action() or method(*args, **kwargs))


class SimulatedCuda(TorchFunctionMode):
    def __init__(self, monkeypatch):
        super().__init__()
        self.waits = []  # the call, and the file and line that made it
        self.events = 0
        monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: _Event(self))
        monkeypatch.setattr(torch, "Generator", _HostGenerator)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2**34, 2**34))
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
        monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: torch.get_rng_state())
        monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, device: torch.set_rng_state(state))

    def wait(self, name):
        frame = sys._getframe()
        while frame.f_code.co_filename == __file__ or "torch" in Path(frame.f_code.co_filename).parts[-4:-1]:
            frame = frame.f_back
        self.waits.append(f"{name} at {frame.f_code.co_filename}:{frame.f_lineno}")

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        if name == "__get__" and (answer := PROPERTIES.get(getattr(func.__self__, "__name__", None))):
            return answer(home(args[0]))
        if name in ("to", "cpu"):
            return self._move(args[0], *(args[1:] if name == "to" else [CPU]), **kwargs)
        tensors = _tensors((args, kwargs))
        device = next((home(tensor) for tensor in tensors if home(tensor) != CPU), CPU)
        if device != CPU:
            self._check(name, args, tensors, device, kwargs.get("non_blocking") and home(args[0]) == device)
        if kwargs.get("device") is not None:
            wanted, kwargs["device"] = _device(kwargs["device"]), CPU
            if name in ("tensor", "as_tensor") and wanted != device:
                self.wait(name)
            device = wanted
        result = func(*args, **kwargs)
        return result if name == "copy_" else _noted(result, device)

    def _check(self, name, args, tensors, device, is_queued):
        if name in ("numpy", "__array__"):
            raise TypeError(f"a tensor on {device} cannot be converted to numpy")
        elsewhere = [tensor for tensor in tensors if home(tensor) != device and (tensor.ndim or home(tensor) != CPU)]
        if name in INDEXING and home(args[0]) == device:
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            bounds = [(part.start, part.stop) for part in index if isinstance(part, slice)]
            masks = [part for part in _tensors(index) if part.dtype == torch.bool]
            lists = [part for part in index if isinstance(part, list)]
            if elsewhere or masks or lists or any(home(bound) != CPU for bound in _tensors(bounds)):
                self.wait(name)
        elif name in READS or name == "new_tensor" or (name == "copy_" and elsewhere and not is_queued):
            self.wait(name)
        elif elsewhere and name != "copy_":
            raise RuntimeError(f"{name} was given tensors on {device} and on {home(elsewhere[0])}")

    def _move(self, tensor, *args, device=None, dtype=None, non_blocking=False, copy=False):
        for value in args:
            if isinstance(value, Tensor):
                device, dtype = home(value), value.dtype
            elif isinstance(value, torch.dtype):
                dtype = value
            elif value is not None:
                device = value
        source = home(tensor)
        device = source if device is None else _device(device)
        # A blocking copy to the device waits for the work queued before it, just as one from the device does.
        if source != device and CPU in (source, device) and not non_blocking:
            self.wait("to")
        return _noted(tensor.to(dtype or tensor.dtype, copy=copy or source != device), device)


class _HostGenerator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)


class _Event:
    """It has passed once the host has waited for the device after recording it."""

    def __init__(self, cuda):
        self._cuda = cuda

    def record(self, stream):
        self._cuda.events += 1
        self._number, self._waits = self._cuda.events, len(self._cuda.waits)

    def query(self):
        return len(self._cuda.waits) > self._waits

    def synchronize(self):
        self._cuda.wait("Event.synchronize")

    def elapsed_time(self, end):
        assert end.query()
        return (end._number - self._number) * 1e-3


def _device(name):
    return torch.device("cuda", name) if isinstance(name, int) else torch.device(name)


def _tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def _noted(result, device):
    for tensor in _tensors(result) if device != CPU else ():
        if tensor.dtype == torch.float64:
            raise TypeError(f"float64 on {device}")
        tensor.simulated_device = device
    return result
