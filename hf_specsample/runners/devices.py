"""Moving small tensors between the host and a device without waiting for it, and how much room a device has."""

import contextlib
from pathlib import Path

import psutil
import torch
from torch import Tensor

_CONTAINER = Path("/sys/fs/cgroup")


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    # Only CUDA reads the host's memory before it returns. Apple GPUs read it later, when it may have been freed.
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type == "cuda")


def download(tensor: Tensor) -> Tensor:
    """A copy on the host, which may be read once the round's verdict has been fetched."""
    return tensor.to("cpu", non_blocking=tensor.is_cuda)


def free_bytes(device: torch.device) -> int:
    """What could be allocated there now. On a CPU, within a container's limit."""
    if device.type in ("cuda", "xpu"):
        module = torch.get_device_module(device)
        return module.mem_get_info(device)[0] + module.memory_reserved(device) - module.memory_allocated(device)
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # there is no container, or it has no limit
        used = dict(map(str.split, (_CONTAINER / "memory.stat").read_text().splitlines()))["anon"]
        free = min(free, int((_CONTAINER / "memory.max").read_text()) - int(used))
    return free
