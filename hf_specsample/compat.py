"""The only file that knows private or version-dependent names in transformers."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers as tf
from accelerate.utils import has_offloaded_params
from torch import Tensor
from transformers.activations import SiLUActivation
from transformers.generation import utils as generation
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.pytorch_utils import Conv1D

CACHE_NAMES: tuple[str, ...] = tuple(generation.ALL_CACHE_NAMES)
# `past_key_values` became `cache` after 5.17.
CACHE_KEYWORD = "cache" if "cache" in CACHE_NAMES else "past_key_values"
REWINDS_RECURRENT_STATE = "kwargs" in inspect.signature(tf.Cache.activate_past_recording).parameters


def cache_in(values: Mapping[str, Any]) -> Any:
    return next((values[name] for name in CACHE_NAMES if name in values and values[name] is not None), None)


def cache_after(outputs: Mapping[str, Any] | None, kwargs: Mapping[str, Any]) -> Any:
    cache = cache_in(outputs) if outputs is not None else None
    return cache_in(kwargs) if cache is None else cache


def base_model(model: Any) -> tf.PreTrainedModel:
    """The transformers model inside PEFT's and `torch.compile`'s wrappers."""
    model = getattr(model, "_orig_mod", model)
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def prefill(model: tf.PreTrainedModel, ids: Tensor, config: tf.GenerationConfig, kwargs: dict[str, Any]) -> Any:
    return model._prefill(ids, config, kwargs, is_first_iteration=not getattr(config, "is_assistant", False))


def extended(model: tf.PreTrainedModel, outputs: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """`kwargs` for one more token."""
    return model._update_model_kwargs_for_generation(
        outputs, dict(kwargs), is_encoder_decoder=model.config.is_encoder_decoder
    )


def restore_block(inputs: dict[str, Any], block: Tensor, model: tf.PreTrainedModel) -> None:
    """PEFT's prompt learning trims the ids to the last one, assuming a single step."""
    name = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
    if inputs.get(name) is not None and inputs[name].shape[1] == 1:
        inputs[name] = block.to(inputs[name].device).contiguous()


def compiles(model: tf.PreTrainedModel, config: tf.GenerationConfig, kwargs: dict[str, Any]) -> bool:
    return bool(model._valid_auto_compile_criteria(kwargs, config))


def decoding_forward(
    model: tf.PreTrainedModel, config: tf.GenerationConfig, kwargs: dict[str, Any]
) -> Callable[..., Any]:
    """Compiled wherever plain `generate` would compile its steps."""
    return model.get_compiled_call(config.compile_config) if compiles(model, config, kwargs) else model


def mask_length(config: tf.GenerationConfig, kwargs: dict[str, Any]) -> int:
    """Of the decoder-only mask. After 5.17 one that is all ones is dropped, and only its length kept."""
    mask = kwargs.get("attention_mask")
    return getattr(config, "_mask_length", 0) if mask is None else mask.shape[-1]


def pad_token(config: tf.GenerationConfig) -> int | None:
    return None if config._pad_token_tensor is None else int(config._pad_token_tensor.flatten()[0])


def generate_output(model: tf.PreTrainedModel, cache: Any, **fields: Any) -> Any:
    encoder_decoder = model.config.is_encoder_decoder
    kind = generation.GenerateEncoderDecoderOutput if encoder_decoder else generation.GenerateDecoderOnlyOutput
    name = next(field.name for field in dataclasses.fields(kind) if field.name in CACHE_NAMES)
    return kind(**fields, **{name: cache})


# What a model's saved generation config might switch on and a helper pass has no use for.
_UNSET = """
    cache_implementation prefill_chunk_size stop_strings guidance_scale penalty_alpha dola_layers watermarking_config
    prompt_lookup_num_tokens assistant_early_exit min_new_tokens max_new_tokens compile_config
"""
_NEUTRAL: dict[str, Any] = dict(
    dict.fromkeys(_UNSET.split()),
    do_sample=True,
    num_beams=1,
    num_return_sequences=1,
    min_length=0,
    use_cache=True,
    token_healing=False,
    output_attentions=False,
    output_hidden_states=False,
    synced_gpus=False,
)


def prepared(
    model: tf.PreTrainedModel, inputs: Tensor | None, **settings: Any
) -> tuple[tf.GenerationConfig, dict[str, Any]]:
    """The config and keyword arguments (cache, positions, encoder outputs) that `generate` would start from."""

    def capture(model: Any, input_ids: Tensor, generation_config: Any, **kwargs: Any) -> Any:
        del kwargs["logits_processor"], kwargs["stopping_criteria"]
        return generation_config, kwargs

    settings = _NEUTRAL | {"pad_token_id": 0, "eos_token_id": None} | settings
    return tf.GenerationMixin.generate(model, inputs, custom_generate=capture, **settings)


def replaces_sampling_loop(model: tf.PreTrainedModel) -> bool:
    return type(model)._sample is not tf.GenerationMixin._sample


def syncs_gpus(model: tf.PreTrainedModel, synced_gpus: bool | None) -> bool:
    return bool(model._extract_generation_mode_kwargs(None, {}, synced_gpus, None, None)["synced_gpus"])


def is_pipelined(model: tf.PreTrainedModel) -> bool:
    return hasattr(model, "_pp_stage")


def attention_kind(model: tf.PreTrainedModel) -> str:
    return str(model.config._attn_implementation)


def device_mesh(model: tf.PreTrainedModel) -> "torch.distributed.DeviceMesh | None":
    return getattr(model, "_device_mesh", None)


def input_device(model: tf.PreTrainedModel) -> torch.device:
    """Where the model computes first. Offloaded weights report "meta", so accelerate's hook is asked."""
    for module in model.modules():
        if (device := getattr(getattr(module, "_hf_hook", None), "execution_device", None)) is not None:
            return torch.device(device)
    return model.device


def has_offloaded_weights(module: torch.nn.Module) -> bool:
    """Of its own. PEFT's wrappers pass attributes through, so `hasattr` would find their child's hook."""
    return "_hf_hook" in vars(module) and has_offloaded_params(module)


def saved_settings(config: tf.PreTrainedConfig | tf.GenerationConfig) -> dict[str, Any]:
    """What `config` would save, without the record of where it came from."""
    provenance = ("_name_or_path", "_from_model_config", "transformers_version")
    return {name: value for name, value in config.to_diff_dict().items() if name not in provenance}


def accepts(model: torch.nn.Module, argument: str) -> bool:
    return argument in inspect.signature(base_model(model).forward).parameters


def learns_prompts(model: torch.nn.Module) -> bool:
    """Whether this is a PEFT wrapper that adds virtual tokens, without which its base is another model."""
    return bool(getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False))


# For the CPU kernels.
LLAMA_FAMILY = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3", "smollm3": "SmolLM3"}
MATRIX_LAYERS = (torch.nn.Linear, Conv1D)
# accelerate's hook takes a module's `forward`, brings the weights in, and calls this.
OFFLOADED_FORWARD = "_old_forward"


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether `torch.compile` traces this module, in any of the ways to ask for that."""
    state = vars(module)
    in_place = state.get("_compiled_call_impl") is not None
    by_generate = "_compiled_call" in state
    return in_place or by_generate or hasattr(state.get("forward"), "_torchdynamo_orig_callable")


def has_global_hooks() -> bool:
    registry = torch.nn.modules.module
    return bool(registry._global_forward_hooks or registry._global_forward_pre_hooks)


def has_users_hooks(module: torch.nn.Module) -> bool:
    """transformers leaves hooks of its own, which record outputs only in a pass that asks for them."""
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return not all((getattr(hook, "__module__", None) or "").startswith("transformers.") for hook in hooks)


STOCK_SDPA = sdpa_attention_forward
_UPSTREAM = ("torch", "transformers", "kernels")
_LLAMA_LAYERS = {f"transformers.models.{kind}.modeling_{kind}": prefix for kind, prefix in LLAMA_FAMILY.items()}


def sdpa_function() -> Callable[..., Any]:
    return ALL_ATTENTION_FUNCTIONS["sdpa"]


def override_sdpa(function: Callable[..., Any] | None) -> None:
    """None brings the registered one back."""
    if function is None:
        del ALL_ATTENTION_FUNCTIONS["sdpa"]
    else:
        ALL_ATTENTION_FUNCTIONS["sdpa"] = function


def is_stock(function: Any) -> bool:
    """Whether it, and all that it wraps, is upstream's code. `functools.wraps` copies a name, but not the globals."""
    while function is not None:
        home = function.__globals__.get("__name__", "") if inspect.isfunction(function) else type(function).__module__
        if home.partition(".")[0] not in _UPSTREAM:
            return False
        function = getattr(function, "__wrapped__", None)
    return True


def uses_attention_interface(kind: type[torch.nn.Module]) -> bool:
    code = getattr(inspect.unwrap(kind.forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names


def is_llama_layer(module: torch.nn.Module) -> bool:
    kind = type(module)
    return kind.__module__ in _LLAMA_LAYERS and kind.__name__ == f"{_LLAMA_LAYERS[kind.__module__]}DecoderLayer"


def has_stock_parts(layer: torch.nn.Module) -> bool:
    """Whether a Llama-family layer is made of exactly the classes and functions that transformers gives it."""
    source, prefix = sys.modules[type(layer).__module__], _LLAMA_LAYERS[type(layer).__module__]
    norms = ["input_layernorm", "post_attention_layernorm"]
    norms += ["self_attn.q_norm", "self_attn.k_norm"] if prefix == "Qwen3" else []
    expected = {"self_attn": f"{prefix}Attention", "mlp": f"{prefix}MLP"} | dict.fromkeys(norms, f"{prefix}RMSNorm")
    kinds = {name: type(part) for name, part in layer.named_modules(remove_duplicate=False)}
    projections = [name for name in kinds if name.endswith("_proj")]
    return (
        all(kinds.get(name) is getattr(source, kind) for name, kind in expected.items())
        and sum(name.endswith("norm") for name in kinds) == len(norms)
        and all(kinds[name] is torch.nn.Linear for name in projections)
        and kinds.get("mlp.act_fn") in (torch.nn.SiLU, SiLUActivation)
        and is_stock(source.apply_rotary_pos_emb)
        and is_stock(source.rotate_half)
    )
