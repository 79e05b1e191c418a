"""Known reasons why a draft cannot be scored exactly. The self-check would miss these, or meet them only by luck."""

import transformers as tf
from torch import Tensor, nn

from .. import compat
from . import caches
from .modules import ModuleModel

_TEXT_INPUTS = ("attention_mask", "position_ids", "token_type_ids", "encoder_outputs", "decoder_attention_mask")


def in_call(target: ModuleModel) -> str | None:
    config, kwargs, cache = target.config, target.kwargs, target.cache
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
    if target.model.config.model_type in compat.PLACE_WINDOW_BY_PASS and caches.capacity(cache):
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


def _drops_out(module: nn.Module) -> bool:
    rates = [value for name, value in vars(module).items() if "drop" in name or "jitter" in name]
    rates += [module.p] if isinstance(module, nn.Dropout) else []
    return any(isinstance(rate, float) and rate > 0 for rate in rates)
