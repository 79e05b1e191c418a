"""transformers' classes for trained heads."""

import types
from collections.abc import Callable
from typing import Any

import torch
import transformers as tf
from torch import Tensor
from transformers import cache_utils, conversion_mapping, masking_utils, modeling_layers
from transformers.activations import ACT2FN
from transformers.modeling_utils import load_state_dict
from transformers.utils import output_capturing

from .caches import CACHE_KEYWORD
from .configs import layer_configs

NORM_EACH_HEAD = {"qwen3"}  # its queries and keys, in an EAGLE-3 layer


GEMMA_FAMILY = "gemma4"
GEMMA_ASSISTANTS = {
    "gemma4_assistant": "Gemma4AssistantForCausalLM",
    "gemma4_unified_assistant": "Gemma4UnifiedAssistantForCausalLM",
}
DFLASH_TYPE, DFLASH_CLASS = "muse_glimmer_assistant", "MuseGlimmerAssistantModel"
MTP_CLASS = "MtpModel"
MTP_BORROWS = ("embed_tokens", "shared_head")
MTP_MIXER = "hyper_connection_mixer"
MISSING_MTP = "weights are missing"  # in the loader's error
DROPS_MTP = {"qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"}  # their configs do not tell transformers of the layers
EMBEDDING_NORM = "embed_norm"
SHARED_KV = {"return_shared_kv_states": True}  # for a Gemma 4 assistant, which finds them in a store by itself
BEFORE_THE_NORM = {"tie_last_hidden_states": False}  # for the last of `hidden_states`
# Neither is in 5.17, where a list for `output_hidden_states` counts otherwise and the last state is always normed.
SELECTS_HIDDEN_STATES = hasattr(output_capturing, "selected_hidden_states")
READS_DROPPED_MTP = hasattr(modeling_layers, "MtpLayerHC")


def too_old(need: str, release: str = "5.27") -> ImportError:
    """`release` is the oldest that is known to serve."""
    advice = f"pip install 'transformers>={release}'"
    return ImportError(f"{need}, which transformers {tf.__version__} cannot run and {release} can: {advice}")


def head_class(name: str) -> Any:
    if (kind := getattr(tf, name, None)) is None:
        raise too_old(f"this head is a {name}", "5.17")
    return kind


def expect_mtp_weights(view: tf.PreTrainedModel, layers: range) -> None:
    """Have the loader look for those `layers` too: a model's class lists only the numbers in its published sizes."""
    patterns = [rf"(^|\.)layers\.{index}\." for index in layers]
    view._keys_to_ignore_on_load_unexpected = {*(view._keys_to_ignore_on_load_unexpected or ()), *patterns}
    if getattr(view, "is_quantized", False) or not hasattr(view, "_weight_conversions"):
        view._weight_conversions = conversion_mapping.get_model_conversion_mapping(view)  # without a quantiser's
    if (kind := view.config.get_text_config().model_type) in DROPS_MTP:
        # A model keeps only the conversions that its own weights needed, and the layers' experts are saved otherwise.
        more = conversion_mapping.get_checkpoint_conversion_mapping(kind) or []
        view._weight_conversions = [*(getattr(view, "_weight_conversions", None) or ()), *more]


def mtp_patterns(view: tf.PreTrainedModel) -> list[str]:
    """For the names of all the tensors that `load_mtp` may read."""
    return [*view._keys_to_ignore_on_load_unexpected, *getattr(view, "_keys_shared_with_mtp", ())]


def new_mtp(target: tf.PreTrainedModel) -> Any:
    return modeling_layers.MtpModel(target, target.config.get_text_config().num_mtp_layers)


def load_mtp(target: tf.PreTrainedModel, device: torch.device) -> Any:
    return modeling_layers.MtpModel.from_pretrained(target, device_map={"": device})


def mtp_cache(head: Any) -> tf.Cache:
    return cache_utils.MtpCache(config=head.config)


def mtp_masks(head: Any, depth: int, embeddings: Any, positions: Tensor, cache: Any) -> dict[str, Any]:
    """For a layer of an `MtpModel` over its own cache. Its `create_masks_for_mtp_layer` is not in 5.17."""
    kind = (getattr(head.config, "layer_types", None) or {depth: "full_attention"})[depth]
    makers = masking_utils.LAYER_PATTERN_TO_MASK_FUNCTION_MAPPING.get(kind, masking_utils.create_causal_mask)
    arguments = {"config": layer_configs(head.config)[depth], CACHE_KEYWORD: cache, "position_ids": positions}
    return {
        "conv_mask" if part == "linear_attention" else "attention_mask": make(
            inputs_embeds=embeddings, attention_mask=None, layer_idx=depth, **arguments
        )
        for part, make in (makers if isinstance(makers, dict) else {kind: makers}).items()
    }


def mtp_step(
    head: Any, layer: Any, depth: int, embeddings: Tensor, states: Any, positions: Tensor, cache: Any, **masks: Any
) -> Tensor:
    """One layer of an `MtpModel`. Its own `forward_layer` makes its own masks, and is not in 5.17."""
    by_kind = {"layer_type": head.config.layer_types[depth]} if getattr(head, "has_per_layer_rope", False) else {}
    turns = None if head.rotary_emb is None else head.rotary_emb(embeddings, position_ids=positions, **by_kind)
    states = layer(
        embeddings, states, position_embeddings=turns, position_ids=positions, **masks, **{CACHE_KEYWORD: cache}
    )
    return head.shared_post_norm(states) if head.use_shared_post_norm else states


def mtp_logits(head: Any, states: Tensor, output: Callable[[Tensor], Tensor]) -> Tensor:
    return type(head)._project_to_logits(types.SimpleNamespace(config=head.config, shared_head=output), states)


def read_tensors(path: str, device: str) -> dict[str, Tensor]:
    """From a safetensors file, or a pickle that may hold nothing else."""
    return load_state_dict(path, map_location=device, weights_only=True)


def activation(name: str) -> torch.nn.Module:
    return ACT2FN[name]


def rotary_frequencies(config: tf.PreTrainedConfig) -> tuple[Tensor, float]:
    """Those of the config's RoPE settings, in float32 on the CPU, and the factor on their cosines and sines."""
    # Slow to import. It is Llama's, but for reading `partial_rotary_factor`.
    from transformers.models.gpt_neox.modeling_gpt_neox import GPTNeoXRotaryEmbedding

    with torch.device("cpu"):
        rotary = GPTNeoXRotaryEmbedding(config)
    return rotary.inv_freq.float(), rotary.attention_scaling
