"""The model families whose layers the kernels know. runners/cpu/description.py reads the rest from their modules."""

import sys
from typing import Any, NamedTuple

import torch
import transformers as tf
from torch import Tensor
from transformers import activations

# The names of a layer's norms: before and after its attention, and before and after its MLP.
_BEFORE = "input_layernorm", None, "post_attention_layernorm", None
_AFTER = None, "post_attention_layernorm", None, "post_feedforward_layernorm"
_AROUND = "input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"


class Family(NamedTuple):
    prefix: str  # of its classes
    norm: str = "AFTER_ROUNDING"  # how its norms apply their weight, as in kernels/workers/steps.py
    norms: tuple[str | None, ...] = _BEFORE
    gates_attention: bool = False
    caps_scores: bool = False
    clips: bool = False  # its queries, keys and values
    hides_placeholders: bool = False  # with a vision tower, it embeds an image's tokens and the like as padding


FAMILIES = {
    "llama": Family("Llama"),
    "mistral": Family("Mistral"),
    "ministral": Family("Ministral"),
    "smollm3": Family("SmolLM3"),
    "granite": Family("Granite"),
    "phi3": Family("Phi3"),
    "olmo": Family("Olmo", "CENTRED", clips=True),
    "olmo2": Family("Olmo2", "IN_FLOAT32", _AFTER),
    "olmo3": Family("Olmo3", "IN_FLOAT32", _AFTER),
    "olmoe": Family("Olmoe", clips=True),
    "gemma": Family("Gemma", "PLUS_ONE"),
    "gemma2": Family("Gemma2", "PLUS_ONE", _AROUND, caps_scores=True),
    "gemma3": Family("Gemma3", "PLUS_ONE", _AROUND),
    "gemma4": Family("Gemma4", "IN_FLOAT32", _AROUND, hides_placeholders=True),
    "gemma4_unified": Family("Gemma4Unified", "IN_FLOAT32", _AROUND, hides_placeholders=True),
    "qwen2": Family("Qwen2"),
    "qwen2_moe": Family("Qwen2Moe"),
    "qwen3": Family("Qwen3"),
    "qwen3_moe": Family("Qwen3Moe"),
    "qwen3_next": Family("Qwen3Next", "PLUS_ONE", gates_attention=True),
    "qwen3_5": Family("Qwen3_5", "PLUS_ONE", gates_attention=True),
    "qwen3_5_moe": Family("Qwen3_5Moe", "PLUS_ONE", gates_attention=True),
}
DELTA_NET_TYPES = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")  # whose "linear_attention" is a gated delta-net
ACTIVATIONS = {torch.nn.SiLU: "SILU", activations.SiLUActivation: "SILU", activations.GELUTanh: "GELU"}

_BY_SOURCE = {f"transformers.models.{name}.modeling_{name}": family for name, family in FAMILIES.items()}
_PLACEHOLDERS = ("image_token_id", "video_token_id", "audio_token_id")


def family_of(decoder: torch.nn.Module) -> Family | None:
    return _BY_SOURCE[type(decoder).__module__] if is_stock(decoder, decoder, "Model", "TextModel") else None


def is_stock(part: Any, beside: Any, *kinds: str) -> bool:
    """Whether `part` is exactly one of those classes, such as "MLP", in the family of the module `beside` it."""
    if (family := _BY_SOURCE.get(source := type(beside).__module__)) is None:
        return False
    return any(type(part) is getattr(sys.modules[source], family.prefix + kind, None) for kind in kinds)


def is_delta_net(module: torch.nn.Module) -> bool:
    return is_stock(module, module, "GatedDeltaNet")


def norm_epsilon(norm: Any) -> float:
    return getattr(norm, "variance_epsilon", getattr(norm, "eps", 1e-5))  # OLMo's is in its code


def placeholders(model: tf.PreTrainedModel) -> dict[int, int]:
    """The tokens that a multimodal model embeds as others, when no image or sound takes their place."""
    config, text = model.config, model.config.get_text_config(decoder=True)
    tokens = [token for name in _PLACEHOLDERS if (token := getattr(config, name, None)) is not None]
    if config is not text and getattr(family_of(model.get_decoder()), "hides_placeholders", False):
        return dict.fromkeys(tokens, text.pad_token_id)
    return {token: 0 for token in tokens if token >= text.vocab_size}


def finished_logits(model: tf.PreTrainedModel, logits: Tensor) -> Tensor:
    """What `forward` does after the output layer."""
    text = model.config.get_text_config(decoder=True)
    if text.model_type == "granite":
        return logits / text.logits_scaling
    cap = logit_cap(model) if model.config.model_type != "gemma3" else None  # its multimodal class applies none
    return logits if cap is None else torch.tanh(logits / cap) * cap


def logit_cap(model: tf.PreTrainedModel) -> float | None:
    """That of its decoder's config. Another family's class around that decoder may apply it or not."""
    text = model.config.get_text_config(decoder=True)
    return getattr(text, "final_logit_softcapping", None) if text.model_type.startswith("gemma") else None
