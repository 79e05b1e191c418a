"""Names for models and settings. Cached answers and stopped runs are found by them, so they must not change."""

import hashlib
import json
from typing import Any

import torch
from accelerate.utils import align_module_device

from ..runners import compat

_INCIDENTAL = ("use_cache", "architectures", "dtype")
_SEED_DIGITS = 15  # hexadecimal: 60 bits
_NAME_DIGITS = 32


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()


def file_name(*values: Any) -> str:
    return f"{digest(*values)[:_NAME_DIGITS]}.safetensors"


def seed_from(*values: Any) -> int:
    return int(digest(*values)[:_SEED_DIGITS], 16)


def fingerprint(model: Any) -> str:
    """A hash of what a model computes: a name would stay the same after further tuning."""
    base = compat.base_model(model)
    hasher = hashlib.sha256()
    for config in (base.config, base.generation_config):
        settings = {name: value for name, value in compat.saved_settings(config).items() if name not in _INCIDENTAL}
        hasher.update(digest(settings).encode())
    for module in model.modules():
        if hasattr(type(module), "get_base_layer"):  # a PEFT layer's switches are not among its weights
            state = (module.active_adapters, module.disable_adapters, getattr(module, "scaling", None))
            hasher.update(digest(state).encode())
        with align_module_device(module):
            for weight in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                data = weight.detach() if type(weight.detach()) is torch.Tensor else weight.dequantize()
                hasher.update(data.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return hasher.hexdigest()
