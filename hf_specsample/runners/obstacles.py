"""Known reasons why a draft cannot be scored exactly, or not over our store. The self-check could miss these."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import transformers as tf
from torch import Tensor, nn

from . import caches, compat
from .base import Prepared, Taps
from .changes import functions_behind
from .cpu.swap import own_state
from .decoder import takes_masks

_TEXT_INPUTS = ("attention_mask", "position_ids", "token_type_ids", "encoder_outputs", "decoder_attention_mask")
_OWN_INPUTS = {"input_ids", "attention_mask", "position_ids", "cache_position", "use_cache", *compat.CACHE_NAMES}
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


def in_hooks(model: nn.Module) -> str | None:
    """No probe can clear a user's hook: it may act at one token or position, or record what it sees."""
    for name, module in [("every module", None), *model.named_modules()]:
        is_hooked = not all(map(compat.is_upstream, compat.hooks(module)))
        if is_hooked or (module is not None and compat.has_users_forward(module, own_state(module))):
            return (
                f"there is {'a hook' if is_hooked else 'a replaced forward'} on {name or 'the model'}; "
                "if it treats every token alike and may see rejected ones, set trust_hooks=True"
            )
    return None


def in_call(call: Prepared, cache: Any) -> str | None:
    """`cache` is the stock runner's, after the prompt."""
    model, config, kwargs = call
    records_attentions = config.return_dict_in_generate and config.output_attentions
    records_states = config.return_dict_in_generate and config.output_hidden_states
    if isinstance(kwargs.get("logits_to_keep"), Tensor):
        return "logits_to_keep names fixed positions; leave it out"
    if not kwargs.get("use_cache", True):
        if records_attentions or records_states:
            return "hidden states and attentions with use_cache=False need a pass for each token"
        if any(isinstance(value, Tensor | dict) and name not in _TEXT_INPUTS for name, value in kwargs.items()):
            return "use_cache=False is only speculated on for text ids"
        return None if cache is None else "a cache was passed together with use_cache=False"
    if cache is None:
        return "the target keeps no cache that can be rewound"
    if records_attentions and caches.kinds(cache) != {tf.DynamicLayer}:
        return "attentions are only cut out of a wide pass for full attention with a dynamic cache"
    if model.config.model_type in compat.PLACE_WINDOW_BY_PASS and caches.capacity(cache):
        return "with a static cache, the target places its local attention by the size of the pass"
    return caches.why_not_rewindable(cache)


def in_model(model: tf.PreTrainedModel) -> str | None:
    if getattr(model.config.get_text_config(decoder=True), "expert_capacity", None):
        return "the target's experts drop tokens when a pass holds several"
    for module in model.modules():
        if module.training and _drops_out(module):
            return "the target is in training mode, with dropout; call model.eval()"
        if compat.outlier_threshold(module):
            return "bitsandbytes 8-bit picks outliers over a whole pass; load with llm_int8_threshold=0, or in 4 bits"
        if compat.activates_lora(module):
            return "an activated LoRA adapts only the last tokens of a pass"
    return None


def to_a_store(call: Prepared, taps: Taps, length: int) -> str | None:
    """Why only the stock runner can take `call`, whose text may reach `length`."""
    model, cache = compat.base_model(call.model), compat.cache_in(call.kwargs)
    windows = [size for _, size in compat.attention_layers(model.config) or ()]
    modules = list(model.modules())
    if model.config.is_encoder_decoder:
        return "it has an encoder"
    if not windows or not compat.takes_standard_cache(model):
        return "its cache holds more than keys and values"
    if not call.kwargs.get("use_cache", True) or not compat.is_plain_dynamic(cache):
        return "the call does not use a plain DynamicCache"
    if any(own not in (0, size) for own, size in zip(compat.cache_windows(cache), windows, strict=False)):
        return "the cache was made for other sliding windows"
    if compat.RECURRENT in windows and (compat.cache_windows(cache) != windows or not _has_stock_delta_nets(modules)):
        return "its recurrent layers, or their cache, are not transformers' own"
    if model.is_remote_code() or model.config.model_type in compat.PLACE_WINDOW_BY_PASS:
        return "it may place tokens by more than their mask and positions"
    if not compat.is_upstream(model.prepare_inputs_for_generation):
        return "it prepares its inputs in a way of its own"
    if not takes_masks(model.config):
        return "its attention takes no mask; load it with attn_implementation='sdpa'"
    if compat.sharing_group(model) is not None or any(map(compat.is_compiled_by_user, modules)):
        return "it is sharded or compiled"
    if compat.learns_prompts(call.model) or getattr(compat.adapter_config(model), "is_prompt_learning", False):
        return "its adapter adds virtual tokens"
    if any(compat.is_peft_hook(hook) for module in modules for hook in compat.hooks(module)):
        return "its adapters differ by row or by token"
    if compat.hooks(model):
        return "a hook on the whole model would see our arguments in place of transformers' own"
    if not taps.arguments.keys() <= {"output_hidden_states", *compat.BEFORE_THE_NORM, *compat.SHARED_KV}:
        return "a drafter passes arguments of its own"
    if any(size < length for size in compat.rope_switches(model)):
        return "the text may pass the length at which its position encoding changes"
    return None


def in_inputs(model: tf.PreTrainedModel, inputs: Mapping[str, Any], real: np.ndarray) -> str | None:
    """Why a store's masks and positions are not those of `inputs`, the next pass. `real` is the mask up to its end."""
    for name, value in inputs.items():
        is_text_type = name in _TOKEN_TYPES and hasattr(model.config, "vision_config")
        is_idle = value is None or value is False or (is_text_type and not value.any())
        if not is_idle and name not in _OWN_INPUTS and not (name == "logits_to_keep" and isinstance(value, int)):
            return f"the call passes {name}"
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    if (mask is not None and mask.shape != real.shape) or not real[:, -1].all():
        return "its mask does not fit the text, or is padded on the right"
    has_holes = (real[:, :-1] & ~real[:, 1:]).any()
    if has_holes and (positions is None or any(size for _, size in compat.attention_layers(model.config) or ())):
        return "its mask has holes, which the model counts as tokens"
    if positions is not None:
        columns = min(positions.shape[-1], real.shape[1])
        is_counted = positions[..., -columns:].cpu() == torch.from_numpy(real.cumsum(1)[:, -columns:] - 1)
        if not (is_counted | torch.from_numpy(~real[:, -columns:])).all():
            return "its positions are not the count of its tokens"
    return None


def _has_stock_delta_nets(modules: list[nn.Module]) -> bool:
    """Our own code takes the place of theirs."""
    kinds = {type(module) for module in modules if compat.is_delta_net(module)}
    return bool(kinds) and all(map(compat.is_upstream, functions_behind(kinds)))


def _drops_out(module: nn.Module) -> bool:
    rates = [value for name, value in vars(module).items() if "drop" in name or "jitter" in name]
    rates += [module.p] if isinstance(module, nn.Dropout) else []
    return any(isinstance(rate, float) and rate > 0 for rate in rates)
