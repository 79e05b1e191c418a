"""Where weights are and how they are multiplied: accelerate's hooks, sharding and precision."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
import transformers as tf
from accelerate.utils import has_offloaded_params
from torch import Tensor


def is_pipelined(model: tf.PreTrainedModel) -> bool:
    return hasattr(model, "_pp_stage")


def sharing_group(model: tf.PreTrainedModel) -> "torch.distributed.ProcessGroup | None":
    """The processes over which the model's weights are sharded, if they are."""
    mesh = getattr(model, "_device_mesh", None)
    if mesh is None:
        return None
    if "tp" in (mesh.mesh_dim_names or ()):
        mesh = mesh["tp"]
    return mesh.get_group() if mesh.ndim == 1 and mesh.size() > 1 else None


def input_device(model: tf.PreTrainedModel) -> torch.device:
    """Where the model computes first. Offloaded weights report "meta", so accelerate's hook is asked."""
    for module in model.modules():
        if (device := execution_device(module)) is not None:
            return torch.device(device)
    return model.device


def has_offloaded_weights(module: torch.nn.Module) -> bool:
    """Of its own. PEFT's wrappers pass attributes through, so `hasattr` would find their child's hook."""
    return "_hf_hook" in vars(module) and has_offloaded_params(module)


def rounds_float32(device: torch.device) -> bool:
    """Whether products in float32 run at a lower precision: under autocast, or in TF32."""
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return True
    backend = torch.backends.mkldnn if device.type == "cpu" else torch.backends.cuda
    # The old getter raises once the new switch has been used, and torch before 2.9 lacks the new one.
    precision = getattr(getattr(backend, "matmul", None), "fp32_precision", None)
    return (precision or torch.get_float32_matmul_precision()) not in ("ieee", "none", "highest")


def cpu_multiplies_bfloat16() -> bool:
    """Whether it has instructions for that. Without them, bfloat16 is several times slower than float32."""
    return bool(torch.cpu._is_avx512_bf16_supported())


def weight_store(module: Any) -> Mapping[str, Tensor]:
    """Where accelerate keeps an offloaded module's weights."""
    return module._hf_hook.weights_map


def stored_weight(module: torch.nn.Module, name: str) -> Tensor:
    """One of its own, wherever it is kept. The module is left as it is."""
    return (weight_store(module)[name] if has_offloaded_weights(module) else getattr(module, name)).detach()


def offloads_children(module: Any) -> bool:
    """Whether accelerate brings in the weights of all that is inside `module` before its `forward`."""
    return has_offloaded_weights(module) and module._hf_hook.place_submodules


def compute_device(module: Any) -> torch.device:
    """Of a module with weights of its own."""
    device = module._hf_hook.execution_device if has_offloaded_weights(module) else next(module.parameters()).device
    return torch.device("cpu" if device is None else device)


def execution_device(module: torch.nn.Module) -> Any:
    """Where accelerate runs `module`; None if it has no say."""
    return getattr(vars(module).get("_hf_hook"), "execution_device", None)


def clear_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def leave_graph_pool(handle: Any) -> None:
    """After a capture has failed, some releases of torch would go on allocating as for a graph."""
    end = getattr(torch._C, "_cuda_endAllocateToPool", None) or vars(torch._C)["_cuda_endAllocateCurrentStreamToPool"]
    with contextlib.suppress(RuntimeError):  # it has left already
        end(torch.cuda.current_device(), handle)
