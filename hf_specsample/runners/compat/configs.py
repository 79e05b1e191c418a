"""What a model is, as its config and its signature tell."""

import copy
import inspect
from typing import Any

import torch
import transformers as tf

from .adapters import base_model
from .caches import RECURRENT, REWINDS_RECURRENT_STATE
from .families import DELTA_NET_TYPES

# Models whose wide passes go wrong in ways that a short self-check cannot see.
PLACE_WINDOW_BY_PASS = {"gpt_neo"}
# Models that take no positions, and whose mask alone hides padding on the left.
NEED_NO_POSITIONS = {"bloom", "mpt", "mamba", "mamba2", "falcon_mamba"}

_CONTEXT_NAMES = ("max_position_embeddings", "max_target_positions", "max_seq_len", "n_positions")

_WINDOW_NAMES = {
    "sliding_attention": "sliding_window",
    "chunked_attention": "attention_chunk_size",
    "full_attention": "",
}
_RECURRENT_LAYERS = ("linear_attention", "conv", "mamba", "mlp", "moe")


def attention_kind(config: tf.PreTrainedConfig) -> str:
    return str(config._attn_implementation)


def with_attention_kind(config: tf.PreTrainedConfig, kind: str) -> tf.PreTrainedConfig:
    config = copy.deepcopy(config)
    config._attn_implementation = kind
    return config


def attention_layers(config: tf.PreTrainedConfig) -> list[tuple[str, int]] | None:
    """Each layer's type and window, which is 0 for none and `RECURRENT` for a gated delta-net.

    None unless all others are ordinary attention, with one window for each type.
    """
    text = config.get_text_config(decoder=True)
    configs = layer_configs(text)
    kinds = getattr(text, "layer_types", None) or [
        next((kind for kind, name in _WINDOW_NAMES.items() if name and getattr(own, name, None)), "full_attention")
        for own in configs
    ]
    recurrent = {"linear_attention"} if text.model_type in DELTA_NET_TYPES and REWINDS_RECURRENT_STATE else set()
    if not set(kinds) <= _WINDOW_NAMES.keys() | recurrent:
        return None
    layers = [
        (kind, RECURRENT if kind in recurrent else getattr(own, _WINDOW_NAMES[kind], None) or 0)
        for kind, own in zip(kinds, configs, strict=False)
    ]
    return layers if len(set(layers)) == len(set(kinds)) else None


def saved_settings(config: tf.PreTrainedConfig | tf.GenerationConfig) -> dict[str, Any]:
    """What `config` would save, without the record of where it came from."""
    provenance = ("_name_or_path", "_from_model_config", "transformers_version")
    return {name: value for name, value in config.to_diff_dict().items() if name not in provenance}


def context_size(model: tf.PreTrainedModel) -> int | None:
    config = model.config.get_text_config(decoder=True)
    sizes = (getattr(config, name, None) for name in _CONTEXT_NAMES)
    return next((size for size in sizes if isinstance(size, int) and size > 0), None)


def layer_configs(config: tf.PreTrainedConfig) -> list[tf.PreTrainedConfig]:
    """One for each layer. Where layers differ, as Gemma 4's do, the whole config refuses to give their sizes."""
    if config.is_heterogeneous:
        return list(config.per_layer_config)
    return [config] * getattr(config, "num_hidden_layers", 0)


def rope_settings(model: tf.PreTrainedModel) -> list[dict[str, Any]]:
    """One entry for each kind of layer."""
    settings = getattr(model.config.get_text_config(decoder=True), "rope_parameters", None) or {}
    return [settings] if "rope_type" in settings else [part for part in settings.values() if isinstance(part, dict)]


def rope_switches(model: tf.PreTrainedModel) -> list[int]:
    """The lengths at which dynamic and long RoPE change their frequencies."""
    ropes = rope_settings(model)
    sizes = [rope.get("original_max_position_embeddings") for rope in ropes if rope["rope_type"] == "longrope"]
    sizes += [context_size(model) for rope in ropes if rope["rope_type"] == "dynamic"]
    return [size for size in sizes if size]


def sparse_budgets(model: tf.PreTrainedModel) -> list[int]:
    """The numbers of keys from which sparse attention begins to leave some out."""
    config = model.config.get_text_config(decoder=True)
    sizes = [getattr(config, name, None) for name in ("index_topk", "indexer_budget")]
    return [size for size in sizes if isinstance(size, int) and size > 0]


def embedding_rows(model: tf.PreTrainedModel) -> int:
    rows = getattr(model.get_input_embeddings(), "num_embeddings", None)
    return rows or model.config.get_text_config(decoder=True).vocab_size


def is_whisper(config: tf.PreTrainedConfig) -> bool:
    return config.model_type == "whisper"


def accepts(model: torch.nn.Module, argument: str) -> bool:
    return argument in inspect.signature(base_model(model).forward).parameters


def first_attention_layer(model: tf.PreTrainedModel) -> int:
    """Its index in a hybrid of attention and recurrent layers. 0 for any other model."""
    kinds = getattr(model.config.get_text_config(decoder=True), "layer_types", None) or ()
    return next((index for index, kind in enumerate(kinds) if kind not in _RECURRENT_LAYERS), 0)


def ties_layers(model: tf.PreTrainedModel) -> bool:
    """Whether its layers share keys and values, or one table of inputs, as small Gemmas' do."""
    config = model.config.get_text_config(decoder=True)
    return any(getattr(config, name, 0) for name in ("num_kv_shared_layers", "hidden_size_per_layer_input"))
