"""Reading an EAGLE-3 head in any publisher's layout, and writing one in that of the speculators package.

Only speculators' own code has been run against this. The other layouts follow their publishers' source, and are tested
on files that the tests write.
"""

import json
from collections.abc import Mapping
from typing import Any, TypeVar

import safetensors.torch
import torch
import transformers as tf
from torch import Tensor

from .eagle3_network import Eagle3Head, Eagle3Settings, default_taps
from .files import Saved, layer_ids, require_weights

_Value = TypeVar("_Value")

_FLAGS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
_TAPS = "eagle_aux_hidden_state_layer_ids"
_SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "vocab_size")
_OTHER_LAYER_SETTINGS = ("num_key_value_heads", "head_dim", "hidden_act", "rms_norm_eps", "max_position_embeddings")
# The mask is another form of `d2t`, and the rest are left over from training.
_UNUSED = ("t2d", "verifier_lm_head.weight", "verifier_norm.weight", "rotary_emb.inv_freq")
_SPECULATORS_VERSION = "0.9.0"  # the release whose layout is written, and which `make test-speculators` runs


def is_eagle3(saved: Saved) -> bool:
    """By its tensors: the authors' own configs claim to be a plain Llama."""
    return {"fc.weight", "layers.0.hidden_norm.weight"} <= _renamed(saved.shapes).keys()


def skeleton(saved: Saved) -> Eagle3Head:
    """The head with no memory behind its weights, checked against the saved ones."""
    shapes = _renamed(saved.shapes)
    config = _layer_config(saved, shapes)
    with torch.device("meta"):
        head = Eagle3Head(config, _settings(saved, config, shapes))
    if head.d2t is None:
        shapes.pop("d2t", None)  # all zeros
    require_weights(saved.name, head, shapes)
    return head


def load(saved: Saved, dtype: torch.dtype | None = None) -> Eagle3Head:
    """On the CPU. With no `dtype` it has the saved one."""
    head, tensors = skeleton(saved), _renamed(saved.tensors())
    dtype = dtype or saved.dtype
    kept = {name: tensors[name].to(torch.long if name == "d2t" else dtype) for name in head.state_dict()}
    head.load_state_dict(kept, assign=True)
    ids = head.target_ids()
    if ids.min() < 0 or ids.max() >= head.config.vocab_size or len(ids.unique()) < len(ids):
        raise ValueError(f"the d2t of the head {saved.name!r} does not hold offsets to distinct ids of its target")
    return head.eval()


def files(
    head: Eagle3Head,
    target_name: str | None,
    architectures: list[str],
    *,
    draft_length: int = 3,
    embedding: Tensor | None = None,
) -> dict[str, bytes]:
    """By name, the config last. A head that borrows its target's `embedding` is saved with that, if it is given.

    Without one the head is smaller and serves here, but speculators loads it with an embedding of unset memory.
    """
    settings = head.settings
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in head.state_dict().items()}
    if head.embed_tokens is None and embedding is not None:
        tensors["embed_tokens.weight"] = embedding.detach().to("cpu", head.dtype).contiguous()
    if head.d2t is not None:
        tensors["t2d"] = torch.zeros(head.config.vocab_size, dtype=torch.bool)
        tensors["t2d"][head.target_ids().cpu()] = True
    config = {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "speculators_version": _SPECULATORS_VERSION,
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": draft_length}],
            "verifier": {"name_or_path": target_name, "architectures": architectures},
        },
        "transformer_layer_config": head.config.to_diff_dict(),
        "draft_vocab_size": settings.draft_vocab_size,
        "target_hidden_size": settings.target_hidden_size,
        _TAPS: settings.taps,
        **{flag: getattr(settings, flag) for flag in _FLAGS},
        **({"bias": True} if settings.fc_bias else {}),
        "tie_word_embeddings": False,
        "dtype": str(head.dtype).removeprefix("torch."),
    }
    return {
        "model.safetensors": safetensors.torch.save(tensors, metadata={"format": "pt"}),
        "config.json": json.dumps(config, indent=2).encode() + b"\n",
    }


def _renamed(tensors: Mapping[str, _Value]) -> dict[str, _Value]:
    used = {name: value for name, value in tensors.items() if not name.endswith(_UNUSED)}
    return {name.replace("midlayer.", "layers.0."): value for name, value in used.items()}


def _layer_config(saved: Saved, shapes: Mapping[str, torch.Size]) -> tf.PreTrainedConfig:
    """The tensors say which parts there are: configs are known to be wrong about that."""
    given = saved.config.get("transformer_layer_config") or saved.config
    if missing := [name for name in _SIZES if not isinstance(given.get(name), int)]:
        raise ValueError(f"the config of the head {saved.name!r} gives no {missing[0]}")
    values = {name: given[name] for name in (*_SIZES, *_OTHER_LAYER_SETTINGS) if given.get(name) is not None}
    values.setdefault("num_key_value_heads", values["num_attention_heads"])
    values.setdefault("head_dim", values["hidden_size"] // values["num_attention_heads"])
    layers = values["num_hidden_layers"] = len({name.split(".")[1] for name in shapes if name.startswith("layers.")})
    values["attention_bias"] = "layers.0.self_attn.q_proj.bias" in shapes
    values["mlp_bias"] = "layers.0.mlp.up_proj.bias" in shapes
    if given.get("sliding_window") and "sliding_attention" in (kinds := (given.get("layer_types") or [])[:layers]):
        values |= dict(layer_types=kinds, sliding_window=given["sliding_window"], use_sliding_window=True)
    kind = tf.Qwen3Config if "layers.0.self_attn.q_norm.weight" in shapes else tf.LlamaConfig
    # Llama's config demands a hidden size that the attention heads divide, which nothing here needs.
    divisible = dict(hidden_size=values["num_attention_heads"] * values["head_dim"])
    config = kind(**values | divisible | _rope(given), bos_token_id=None, eos_token_id=None)
    config.hidden_size = values["hidden_size"]
    return config


def _rope(given: Mapping[str, Any]) -> dict[str, Any]:
    """Multimodal RoPE has three positions for a token. A head is given one, which makes it the plain kind."""
    listed = given.get("rope_scaling") or given.get("rope_parameters") or {}
    rope = {name: value for name, value in listed.items() if value != "mrope" and not name.startswith("mrope_")}
    beside = {name: given[name] for name in ("rope_theta", "partial_rotary_factor") if given.get(name) is not None}
    return dict(rope_parameters=rope, **beside)


def _settings(saved: Saved, config: tf.PreTrainedConfig, shapes: Mapping[str, torch.Size]) -> Eagle3Settings:
    given = _part(saved, "eagle_config") | saved.config | _part(saved, "spec_config")
    width = given.get("target_hidden_size") or config.hidden_size
    taps, count = _taps(saved), shapes["fc.weight"][-1] // width
    if count != len(taps or default_taps(0)):
        named = f"names {len(taps)}" if taps else f"does not say which; list them there as {_TAPS}"
        raise ValueError(f"the head {saved.name!r} reads {count} of its target's layers, and its config {named}")
    return Eagle3Settings(
        draft_vocab_size=shapes.get("lm_head.weight", shapes.get("d2t", [config.vocab_size]))[0],
        target_hidden_size=width,
        taps=taps,
        norm_before_residual=bool(given.get("norm_before_residual")),
        norm_before_fc="input_norm.weight" in shapes or bool(given.get("norm_before_fc")),
        fc_norm="fc_norm.0.weight" in shapes or bool(given.get("fc_norm")),
        norm_output=bool(given.get("norm_output")),
        fc_bias="fc.bias" in shapes,
        own_embedding="embed_tokens.weight" in shapes,
        own_output="lm_head.weight" in shapes,
    )


def _taps(saved: Saved) -> tuple[int, ...] | None:
    """As indices into `hidden_states`. Some publishers count the layers' outputs instead, which is one less."""
    if ids := layer_ids(saved, saved.config, _TAPS):
        return ids
    ids = layer_ids(saved, _part(saved, "eagle_config"), _TAPS)
    # SpecForge, known by its name for the layer, always counts outputs. Others use this key both ways, and
    # can be told apart only by the first id, as in SGLang.
    is_specforge = any(name.startswith("midlayer.") for name in saved.shapes)
    if ids and ids[0] > 1 and not is_specforge:
        return ids
    ids = ids or layer_ids(saved, saved.config | _part(saved, "spec_config"), "target_layer_ids")
    return tuple(index + 1 for index in ids) or None


def _part(saved: Saved, name: str) -> dict[str, Any]:
    return saved.config.get(name) or {}
