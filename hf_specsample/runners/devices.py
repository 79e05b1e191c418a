"""Moving small tensors between the host and a device without waiting for it."""

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    # Only CUDA reads the host's memory before it returns. Apple GPUs read it later, when it may have been freed.
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type == "cuda")


def download(tensor: Tensor) -> Tensor:
    """A copy on the host, which may be read once the round's verdict has been fetched."""
    return tensor.to("cpu", non_blocking=tensor.is_cuda)
