"""Reading a DFlash head, in transformers' layout or z-lab's, into transformers' class."""

from collections.abc import Mapping
from typing import Any, TypeVar

import torch

from ...runners import compat
from .files import Saved, layer_ids, require_weights

_Value = TypeVar("_Value")

_NEW_NAMES = {"fc.weight": "encoder.fc.weight", "hidden_norm.weight": "encoder.output_norm_enc.weight"}
_REQUIRED = ("hidden_size", "intermediate_size", "num_attention_heads", "block_size", "mask_token_id")
_OPTIONAL = ("hidden_act", "max_position_embeddings", "rope_scaling", "rope_parameters", "sliding_window")
_QWEN3_DEFAULTS = dict(head_dim=128, rms_norm_eps=1e-6, rope_theta=10_000.0)
_KEPT = ("vocab_size", "num_target_layers", "is_causal", "final_logit_softcapping", "output_multiplier")


def is_dflash(saved: Saved) -> bool:
    return set(_NEW_NAMES.values()) <= _renamed(saved.shapes).keys()


def skeleton(saved: Saved) -> Any:
    """The head with no memory behind its weights, checked against the saved ones."""
    kind, shapes = compat.head_class(compat.DFLASH_CLASS), _renamed(saved.shapes)
    is_native = saved.config.get("model_type") == kind.config_class.model_type
    config = kind.config_class(**saved.config if is_native else _settings(saved))
    with torch.device("meta"):
        head = kind(config)
        for name, module in head.named_modules():
            if isinstance(module, torch.nn.Linear) and f"{name}.bias" in shapes:  # the class has no setting for these
                module.bias = torch.nn.Parameter(torch.empty(module.out_features))
    require_weights(saved.name, head, shapes)
    return head


def load(saved: Saved, dtype: torch.dtype | None = None) -> Any:
    """On the CPU. With no `dtype` it has the saved one."""
    head, tensors = skeleton(saved), _renamed(saved.tensors())
    dtype = dtype or saved.dtype
    head.load_state_dict({name: tensor.to(dtype) for name, tensor in tensors.items()}, assign=True)
    head.rotary_emb = type(head.rotary_emb)(head.config)  # its frequencies are not saved
    return head.eval()


def _renamed(tensors: Mapping[str, _Value]) -> dict[str, _Value]:
    return {_NEW_NAMES.get(name, name): value for name, value in tensors.items()}


def _settings(saved: Saved) -> dict[str, Any]:
    """From z-lab's config, which is Qwen3's with more in `dflash_config`."""
    own = saved.config.get("dflash_config") or {}
    given = {name: value for name, value in (saved.config | own).items() if value is not None}
    if missing := [name for name in _REQUIRED if not isinstance(given.get(name), int)]:
        where = "which must be at its top level or in dflash_config"
        raise ValueError(f"the config of the DFlash head {saved.name!r} gives no {missing[0]}, {where}")
    layers = len({name.split(".")[1] for name in saved.shapes if name.startswith("layers.")})
    values = _QWEN3_DEFAULTS | {
        name: given[name] for name in (*_REQUIRED, *_OPTIONAL, *_QWEN3_DEFAULTS) if name in given
    }
    return values | dict(
        num_hidden_layers=layers,
        num_key_value_heads=given.get("num_key_value_heads", given["num_attention_heads"]),
        layer_types=given.get("layer_types", ["full_attention"] * layers),
        target_layer_ids=list(layer_ids(saved, given, "target_layer_ids")) or _spread(saved, layers),
        dflash_config={name: given[name] for name in (*_KEPT, "mask_token_id", *own) if name in given},
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    )


def _spread(saved: Saved, count: int) -> list[int]:
    """z-lab's default: a target layer for each of the head's, evenly from the second to the third from last."""
    if not (layers := saved.config.get("num_target_layers")):
        raise ValueError(f"the config of the DFlash head {saved.name!r} gives no target_layer_ids")
    return [layers // 2] if count == 1 else [round(1 + index * (layers - 4) / (count - 1)) for index in range(count)]
