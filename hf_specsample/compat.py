"""The only file that knows private or version-dependent names in transformers and torch, and models by name."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import operator
import sys
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import transformers as tf
from accelerate.utils import has_offloaded_params
from packaging.version import Version
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import cache_utils, conversion_mapping, masking_utils, modeling_layers
from transformers.activations import ACT2FN, SiLUActivation
from transformers.generation import utils as generation
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS, load_state_dict
from transformers.pytorch_utils import Conv1D
from transformers.utils import output_capturing

CACHE_NAMES: tuple[str, ...] = tuple(generation.ALL_CACHE_NAMES)
# `past_key_values` became `cache` after 5.17.
CACHE_KEYWORD = "cache" if "cache" in CACHE_NAMES else "past_key_values"
REWINDS_RECURRENT_STATE = "kwargs" in inspect.signature(tf.Cache.activate_past_recording).parameters

# Models whose wide passes go wrong in ways that a short self-check cannot see.
PLACE_WINDOW_BY_PASS = {"gpt_neo"}
NORM_EACH_HEAD = {"qwen3"}  # its queries and keys, in an EAGLE-3 layer
DROP_A_RULE_FOR_A_DRAFT = {"whisper"}  # `begin_suppress_tokens`
# Their own `generate` prepares inputs and hands its keyword arguments on to the standard one.
FORWARDERS = {"whisper", "blip_2", "instructblip", "instructblipvideo", "granite_speech", "granite_speech_plus"}

# Matched by exact type: a subclass may keep state.
_STATELESS_NAMES = """
    EncoderNoRepeatNGramLogitsProcessor EncoderRepetitionPenaltyLogitsProcessor EpsilonLogitsWarper EtaLogitsWarper
    ExponentialDecayLengthPenalty ForcedBOSTokenLogitsProcessor ForcedEOSTokenLogitsProcessor
    InfNanRemoveLogitsProcessor LogitNormalization MinLengthLogitsProcessor MinNewTokensLengthLogitsProcessor
    MinPLogitsWarper NoBadWordsLogitsProcessor NoRepeatNGramLogitsProcessor RepetitionPenaltyLogitsProcessor
    SequenceBiasLogitsProcessor SuppressTokensAtBeginLogitsProcessor SuppressTokensLogitsProcessor
    TemperatureLogitsWarper TopHLogitsWarper TopKLogitsWarper TopPLogitsWarper TypicalLogitsWarper
    WhisperTimeStampLogitsProcessor
"""
STATELESS_PROCESSORS = {getattr(tf, name, None) for name in _STATELESS_NAMES.split()}

_CONTEXT_NAMES = ("max_position_embeddings", "max_target_positions", "max_seq_len", "n_positions")

_WINDOW_NAMES = {
    "sliding_attention": "sliding_window",
    "chunked_attention": "attention_chunk_size",
    "full_attention": "",
}
_PLAIN_LAYERS = [
    getattr(cache_utils, name, None) for name in ("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer")
]
_RECURRENT_LAYERS = ("linear_attention", "conv", "mamba", "mlp", "moe")

# Attributes of a module.
FORWARD_NAMES = {"forward", "_old_forward"}
BOUND_TO_A_MODEL = {"generate", "_compiled_call", "_last_compile_config", "_compiled_call_impl"}
WIRING = {"_parameters", "_modules", "_forward_hooks", "_forward_pre_hooks"}
SET_BY_GENERATE = {"_output_capturing_hooks_installed", "_previous_max_cache_length"}
SET_BY_GENERATE |= {"config", "generation_config"}  # and long to read

_MORE_GRAPHS = 3  # times torch's limit: plain's own, as many for wide passes, and as many for the draft


def cache_in(values: Mapping[str, Any]) -> Any:
    return next((values[name] for name in CACHE_NAMES if name in values and values[name] is not None), None)


def cache_after(outputs: Mapping[str, Any] | None, kwargs: Mapping[str, Any]) -> Any:
    cache = cache_in(outputs) if outputs is not None else None
    return cache_in(kwargs) if cache is None else cache


def base_model(model: Any) -> tf.PreTrainedModel:
    """The transformers model inside PEFT's and `torch.compile`'s wrappers."""
    model = original(model)
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def prefill(
    model: Any, ids: Tensor, config: tf.GenerationConfig, kwargs: dict[str, Any], watch: Callable[[Any], None] | None
) -> Any:
    """Stock's pass over the prompt. It returns the last chunk's outputs, and `watch` is shown each chunk's.

    `model` may be a PEFT wrapper, which then prepares the inputs.
    """
    base = base_model(model)
    reader = base if watch is None and model is base else _Watched(model, watch)
    return type(base)._prefill(reader, ids, config, kwargs, not config.is_assistant)


class _Watched:
    """Stands in for a model. A hook would do too, but other threads would see it."""

    def __init__(self, model: Any, watch: Callable[[Any], None] | None) -> None:
        self.prepare_inputs_for_generation = model.prepare_inputs_for_generation
        self._model = base_model(model)
        self._watch = watch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, **inputs: Any) -> Any:
        outputs = self._model(**inputs)
        if self._watch is not None:
            self._watch(outputs)
        return outputs

    def get_compiled_call(self, compile_config: Any) -> "_Watched":
        return self


def is_callers(cache: Any) -> bool:
    """Whether it was passed to `generate`, and not made there."""
    return bool(getattr(cache, "_is_user_defined", False))


def is_plain_dynamic(cache: Any) -> bool:
    """Whether updating it does nothing but append keys and values, and let go of those that have left a window."""
    if type(cache) is not tf.DynamicCache or cache.offloading:
        return False
    if any(type(layer) not in _PLAIN_LAYERS or getattr(layer, "record_past", False) for layer in cache.layers):
        return False
    return all(is_upstream(holder.update) for holder in (cache, *cache.layers))


def cache_windows(cache: Any) -> list[int]:
    """Each layer's sliding window, or 0."""
    layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", ())
    return [getattr(layer, "sliding_window", 0) for layer in layers]


def filled_layers(cache: tf.DynamicCache) -> list[int]:
    return [index for index, layer in enumerate(cache.layers) if layer.values is not None and layer.values.numel()]


def fill_cached_layer(cache: tf.DynamicCache, index: int, keys: Tensor, values: Tensor, length: int) -> None:
    """`length` also counts the tokens that have left its window."""
    while len(cache.layers) <= index:
        cache.layers.append(cache.layer_class_to_replicate())
    layer = cache.layers[index]
    if not layer.is_initialized:
        layer.lazy_initialization(keys, values)
    vars(layer).update(keys=keys, values=values, **{"cumulative_length": length} if layer.is_sliding else {})


def cache_length(cache: Any) -> int:
    try:
        return int(cache.get_seq_length())
    except ValueError:  # on 5.17, a cache with only recurrent layers does not count its tokens
        return 0


def cached_columns(model: tf.PreTrainedModel, config: tf.GenerationConfig, kwargs: dict[str, Any], ids: Tensor) -> int:
    """How many columns of `ids` the prefill will skip, as the cache holds them already."""
    cache = cache_in(kwargs)
    covers_ids = mask_length(model, config, kwargs) == ids.shape[1]
    return min(cache_length(cache), ids.shape[1]) if covers_ids and isinstance(cache, tf.Cache) else 0


def extended(model: tf.PreTrainedModel, outputs: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """`kwargs` for one more token."""
    return model._update_model_kwargs_for_generation(
        outputs, dict(kwargs), is_encoder_decoder=model.config.is_encoder_decoder
    )


def untrim_ids(inputs: dict[str, Any], ids: Tensor, model: tf.PreTrainedModel) -> None:
    """PEFT's prompt learning trims the ids to the last one, assuming a single step."""
    name = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
    if inputs.get(name) is not None and inputs[name].shape[1] == 1:
        inputs[name] = ids.to(inputs[name].device).contiguous()


def compiles(model: tf.PreTrainedModel, config: tf.GenerationConfig, kwargs: dict[str, Any]) -> bool:
    return bool(model._valid_auto_compile_criteria(kwargs, config))


def compiles_on_cpu(compile_config: Any) -> bool:
    return bool(getattr(compile_config, "_compile_all_devices", False))


def original(model: Any) -> Any:
    """The model inside `torch.compile`'s wrapper."""
    return getattr(model, "_orig_mod", model)


def decoding_forward(
    model: tf.PreTrainedModel, config: tf.GenerationConfig, kwargs: dict[str, Any]
) -> Callable[..., Any]:
    """Compiled wherever plain `generate` would compile its steps."""
    return model.get_compiled_call(config.compile_config) if compiles(model, config, kwargs) else model


def runs_compiled(model: tf.PreTrainedModel, config: tf.GenerationConfig, kwargs: dict[str, Any]) -> bool:
    """Whether this call's steps are compiled, by `generate` or by the user."""
    return compiles(model, config, kwargs) or any(map(is_compiled_by_user, model.modules()))


def room_for_more_graphs(*, is_compiled: bool) -> contextlib.AbstractContextManager[Any]:
    """torch compiles a function in eight versions at most, and with `fullgraph` raises at the ninth."""
    if not is_compiled:
        return contextlib.nullcontext()
    settings = torch._dynamo.config
    return settings.patch(cache_size_limit=_MORE_GRAPHS * settings.cache_size_limit)


def samples_past_the_end(model: tf.PreTrainedModel, config: tf.GenerationConfig, kwargs: dict[str, Any]) -> bool:
    """On Apple GPUs, and compiled on CUDA, plain `generate` learns a step late that all rows have ended."""
    cache, is_deferred = cache_in(kwargs), generation.DeferredStopCheck.is_supported
    is_returned = config.return_dict_in_generate or is_callers(cache)
    asks = "is_compiled" in inspect.signature(is_deferred).parameters  # after 5.17
    options = {"is_compiled": compiles(model, config, kwargs)} if asks else {}
    return is_deferred(input_device(model), cache, is_returned, is_assistant=False, **options)


def mask_name(model: tf.PreTrainedModel) -> str:
    """Of the mask over the ids that are decoded."""
    return "decoder_attention_mask" if model.config.is_encoder_decoder else "attention_mask"


def mask_length(model: tf.PreTrainedModel, config: tf.GenerationConfig, kwargs: dict[str, Any]) -> int:
    """After 5.17 a mask that is all ones is dropped, and only its length kept."""
    mask = kwargs.get(mask_name(model))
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


def attention_kind(config: tf.PreTrainedConfig) -> str:
    return str(config._attn_implementation)


def with_attention_kind(config: tf.PreTrainedConfig, kind: str) -> tf.PreTrainedConfig:
    config = copy.deepcopy(config)
    config._attn_implementation = kind
    return config


def attention_layers(config: tf.PreTrainedConfig) -> list[tuple[str, int]] | None:
    """Each layer's type and window, or 0. None unless all are ordinary attention, with one window for each type."""
    text = config.get_text_config(decoder=True)
    configs = layer_configs(text)
    kinds = getattr(text, "layer_types", None) or [
        next((kind for kind, name in _WINDOW_NAMES.items() if name and getattr(own, name, None)), "full_attention")
        for own in configs
    ]
    if not set(kinds) <= _WINDOW_NAMES.keys():
        return None
    layers = [(kind, getattr(own, _WINDOW_NAMES[kind], None) or 0) for kind, own in zip(kinds, configs, strict=False)]
    return layers if len(set(layers)) == len(set(kinds)) else None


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


def learns_prompts(model: torch.nn.Module) -> bool:
    """Whether this is a PEFT wrapper that adds virtual tokens, without which its base is another model."""
    return bool(getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False))


def first_attention_layer(model: tf.PreTrainedModel) -> int:
    """Its index in a hybrid of attention and recurrent layers. 0 for any other model."""
    kinds = getattr(model.config.get_text_config(decoder=True), "layer_types", None) or ()
    return next((index for index, kind in enumerate(kinds) if kind not in _RECURRENT_LAYERS), 0)


def adapter_config(model: tf.PreTrainedModel) -> Any:
    """That of the PEFT wrapper which is calling `model.generate`, if one is."""
    return getattr(getattr(model.prepare_inputs_for_generation, "__self__", None), "active_peft_config", None)


def is_peft_hook(hook: Any) -> bool:
    """PEFT hands a call's `adapter_names` and the like to its layers through these."""
    return isinstance(hook, functools.partial) and getattr(hook.func, "__module__", "").startswith("peft.")


def activates_lora(module: torch.nn.Module) -> bool:
    return any(any(hook.keywords.get("alora_offsets") or ()) for hook in hooks(module) if is_peft_hook(hook))


def outlier_threshold(module: torch.nn.Module) -> float:
    """Of a bitsandbytes 8-bit layer; 0 for any other."""
    return getattr(vars(module).get("state"), "threshold", 0.0)


def routes_to_experts(model: tf.PreTrainedModel) -> bool:
    return any("expert" in name for name, _ in model.named_parameters())


def takes_standard_cache(model: tf.PreTrainedModel) -> bool:
    return bool(model._supports_default_dynamic_cache())


def rounds_float32(device: torch.device) -> bool:
    """Whether products in float32 run at a lower precision: under autocast, or in TF32."""
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return True
    backend = torch.backends.mkldnn if device.type == "cpu" else torch.backends.cuda
    # The old getter raises once the new switch has been used, and torch before 2.9 lacks the new one.
    precision = getattr(getattr(backend, "matmul", None), "fp32_precision", None)
    return (precision or torch.get_float32_matmul_precision()) not in ("ieee", "none", "highest")


def hooks(module: torch.nn.Module | None) -> list[Any]:
    """The forward hooks on `module`, or with None the global ones.

    transformers' own are left out: they record outputs, and only in a pass that asks for them.
    """
    registry = torch.nn.modules.module
    if module is None:
        found = [*registry._global_forward_pre_hooks.values(), *registry._global_forward_hooks.values()]
    else:
        found = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    return [hook for hook in found if not (getattr(hook, "__module__", None) or "").startswith("transformers.")]


def overrides() -> list[Any]:
    """The attention functions and torch's function modes that are in force, but for our own."""
    modes = [type(mode) for mode in torch.overrides._get_current_function_mode_stack()]
    found = [*ALL_ATTENTION_FUNCTIONS.values(), *modes]
    return [STOCK_SDPA if _home(value) == _OURS else value for value in found]


def has_users_forward(module: torch.nn.Module, state: Mapping[str, Any]) -> bool:
    """Whether `state`, its attributes, has a `forward` that no library put there."""
    if (hook := state.get("_hf_hook")) is not None and not all(map(is_upstream, getattr(hook, "hooks", [hook]))):
        return True
    own = type(module).forward
    return not all(is_upstream(state.get(name), end=own) for name in FORWARD_NAMES)


def skip_hooks(view: torch.nn.Module) -> None:
    """Make a call of `view` go straight to its class's `forward`, through accelerate's hook if it has one."""
    if OFFLOADED_FORWARD not in vars(view):
        vars(view).pop("forward", None)
    reference: Any = weakref.ref(view)  # a cycle would keep the weights alive
    vars(view)["_compiled_call_impl"] = lambda *args, **kwargs: reference().forward(*args, **kwargs)


def children(module: torch.nn.Module) -> dict[str, Any]:
    """By name, with repeats and unset ones, which `named_children` leaves out."""
    return dict(module._modules)


def set_children(module: torch.nn.Module, children: Mapping[str, Any]) -> None:
    vars(module)["_modules"] = dict(children)


def own_weights(module: torch.nn.Module) -> list[Tensor]:
    """As `parameters(recurse=False)`, in a tenth of the time."""
    return [weight for weight in module._parameters.values() if weight is not None]


def earlier_processors(processor: Any) -> list[Any]:
    """From within its call: those that ran before `processor` in the list that is calling it. No argument says."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not tf.LogitsProcessorList.__call__.__code__:
        frame = frame.f_back
    calling = list(frame.f_locals["self"]) if frame else []
    return calling[: calling.index(processor)] if processor in calling else []


def holds_global_defaults(config: tf.GenerationConfig) -> bool:
    """Whether `generate`'s fallback values for assisted decoding were filled in, as older pipelines do."""
    defaults = tf.GenerationConfig._get_default_generation_params()
    names = ("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold")
    return all(getattr(config, name, None) == defaults[name] for name in names)


# For trained heads.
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


def mtp_masks(
    head: Any, depth: int, embeddings: Any, mask: Tensor | None, positions: Tensor, cache: Any
) -> dict[str, Any]:
    """For a layer of an `MtpModel` over its own cache. Its `create_masks_for_mtp_layer` takes no padding `mask`."""
    kind = (getattr(head.config, "layer_types", None) or {depth: "full_attention"})[depth]
    makers = masking_utils.LAYER_PATTERN_TO_MASK_FUNCTION_MAPPING.get(kind, masking_utils.create_causal_mask)
    arguments = {"config": layer_configs(head.config)[depth], CACHE_KEYWORD: cache, "position_ids": positions}
    return {
        "conv_mask" if part == "linear_attention" else "attention_mask": make(
            inputs_embeds=embeddings, attention_mask=mask, layer_idx=depth, **arguments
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


def cpu_multiplies_bfloat16() -> bool:
    """Whether it has instructions for that. Without them, bfloat16 is several times slower than float32."""
    return bool(torch.cpu._is_avx512_bf16_supported())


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


# For `serve`. Before this release, transformers' server had no model loader that could be replaced.
_SERVES_SINCE = "5.25"


def require_server() -> None:
    if Version(tf.__version__).release < Version(_SERVES_SINCE).release:
        raise ImportError(
            f"serve needs transformers {_SERVES_SINCE} or later, not {tf.__version__}; the `serve` extra installs it"
        )
    if not tf.utils.import_utils.is_serve_available():
        raise ImportError("serve needs the `serve` extra: pip install fastapi uvicorn openai python-multipart")


def run_server(source: Any, listener: Any, routes: tuple[str, ...], **settings: Any) -> None:
    """`transformers serve` with `settings`, on a listening socket. `source` is a `serving.source.Source`."""
    from transformers.cli.serve import Serve
    from transformers.cli.serving import server

    build_server = server.build_server

    def build_with_routes(*args: Any, **kwargs: Any) -> Any:
        app = build_server(*args, **kwargs)
        app.router.routes[:] = [route for route in app.router.routes if route.path in routes]
        return app

    class Server(Serve):
        def run(self) -> None:  # the constructor calls it
            self.loader = _ServerLoader(source)
            super().run(listener)

    server.build_server = build_with_routes  # `run` builds the app and serves it in one go
    try:
        Server(**settings)
    finally:
        server.build_server = build_server


def renamed_weights(model: tf.PreTrainedModel) -> dict[str, str] | None:
    """The patterns that turn the names in older checkpoints into the model's own."""
    return getattr(model, "_checkpoint_conversion_mapping", None)


def template_variables(processor: tf.ProcessorMixin) -> frozenset[str]:
    """Those that its chat template reads."""
    from transformers.utils.chat_template_utils import _get_template_variables

    template = processor.chat_template
    return _get_template_variables(template.get("default") if isinstance(template, dict) else template)


@dataclasses.dataclass
class _ServerLoader:
    """In place of the server's `ModelLoader`."""

    source: Any

    def load_config(self, model_id: str) -> Any:
        return self.source.configs()

    def load_processor(self, model_id: str) -> Any:
        return self.source.processor()

    def load_model_and_processor(self, model_id: str, on_progress: Any = None) -> Any:
        return self.source.model(), self.source.processor()


# For CUDA graphs.
def watching_operations(watch: Callable[[Any, list[Tensor]], None]) -> Any:
    """A context in which `watch` is shown each of this thread's operations, with the tensors that it is given."""

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
            watch(operation, tensors)
            return operation(*args, **kwargs or {})

    return Watching()


def involves_the_host(operation: Any, tensors: list[Tensor]) -> bool:
    """Whether the host needs the values of an operation's tensors, or supplies some."""
    name = operation.overloadpacket.__name__
    if name in ("index", "index_put", "index_put_") and any(part.dtype == torch.bool for part in tensors[1:]):
        return True
    if name == "lift_fresh":  # from a Python list, or a number that was put on the device
        return tensors[0].ndim > 0 or not tensors[0].is_cpu
    reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
    return (bool(reads) and name != "index") or len({part.device for part in tensors if part.ndim}) > 1


# For the 4-bit copy of a target.
LowRank = tuple[Tensor, Tensor, float]  # an update of a weight: the first times the second times the number
# A step writes over none of their keys and values, so `caches.snapshot` can undo several steps.
_APPENDING_NAMES = """
    DynamicLayer DynamicSlidingWindowLayer StaticLayer StaticSlidingWindowLayer DummyLayer LinearAttentionLayer
    LinearAttentionAndFullAttentionLayer LinearAttentionAndSlidingWindowAttentionLayer
    LinearAttentionAndStaticFullAttentionLayer LinearAttentionAndStaticSlidingWindowAttentionLayer
"""
APPENDING_CACHE_LAYERS = {getattr(tf.cache_utils, name, None) for name in _APPENDING_NAMES.split()}
_LARGEST_STATE = 4096  # numbers in a buffer that a pass may write to, as RoPE does; larger ones are masks and tables


def adapted_layer(module: torch.nn.Module) -> Any:
    """The layer inside one of PEFT's adapter layers; None for any other module."""
    return module._modules.get("base_layer")


def lora_updates(module: Any) -> list[LowRank] | None:
    """What a plain LoRA layer now adds to its base layer's weight. None for any other module."""
    if (type(module).__module__, type(module).__name__) != ("peft.tuners.lora.layer", "Linear"):
        return None
    is_idle = module.disable_adapters or module.merged
    names = [name for name in module.active_adapters if name in module.lora_A and not is_idle]
    if any(name in module.lora_variant or module.lora_B[name].bias is not None for name in names):
        return None
    updates = [(module.lora_B[name].weight, module.lora_A[name].weight, module.scaling[name]) for name in names]
    return updates if all(up.is_cpu and down.is_cpu for up, down, _ in updates) else None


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
    """Of a module with a `weight`."""
    device = module._hf_hook.execution_device if has_offloaded_weights(module) else module.weight.device
    return torch.device("cpu" if device is None else device)


def version_of(tensor: Tensor) -> int:
    """It goes up with each change in place, except through `.data`."""
    return 0 if tensor.is_inference() else tensor._version


def separate_tensors(view: torch.nn.Module) -> None:
    """From now on, the module that `view` shows keeps a weight that is replaced on it, or a buffer that is updated."""
    buffers: dict[str, Any] = dict(view._buffers)
    small = [name for name, buffer in buffers.items() if buffer is not None and buffer.numel() <= _LARGEST_STATE]
    buffers |= {name: buffers[name].clone() for name in small}
    vars(view).update(_parameters=dict(view._parameters), _buffers=buffers)


def set_weights(view: Any, **weights: Tensor) -> None:
    view._parameters.update(weights)


# For the CPU kernels.
LLAMA_FAMILY = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3", "smollm3": "SmolLM3"}
MATRIX_LAYERS = (torch.nn.Linear, Conv1D)
# accelerate's hook takes a module's `forward`, brings the weights in, and calls this.
OFFLOADED_FORWARD = "_old_forward"


# A module's own, without the time that `nn.Module.__getattr__` takes.
weights_by_name = operator.attrgetter("_parameters")


def execution_device(module: torch.nn.Module) -> Any:
    """Where accelerate runs `module`; None if it has no say."""
    return getattr(getattr(module, "_hf_hook", None), "execution_device", None)


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether `torch.compile` traces this module, in any of the ways to ask for that."""
    return "_compiled_call" in vars(module) or is_compiled_by_user(module)


def is_compiled_by_user(module: torch.nn.Module) -> bool:
    state = vars(module)
    return state.get("_compiled_call_impl") is not None or hasattr(state.get("forward"), "_torchdynamo_orig_callable")


STOCK_SDPA = sdpa_attention_forward
_OURS = __name__.partition(".")[0]
_QUANTISERS = ("bitsandbytes", "compressed_tensors", "torchao", "optimum", "hqq", "gptqmodel", "awq", "auto_round")
_UPSTREAM = {_OURS, "torch", "transformers", "kernels", "accelerate", "peft", *_QUANTISERS}
_LLAMA_SOURCES = {f"transformers.models.{kind}.modeling_{kind}": prefix for kind, prefix in LLAMA_FAMILY.items()}


@contextlib.contextmanager
def sdpa_replaced(function: Callable[..., Any]) -> Iterator[None]:
    """Unless someone else has replaced it."""
    if ALL_ATTENTION_FUNCTIONS["sdpa"] is STOCK_SDPA:
        ALL_ATTENTION_FUNCTIONS["sdpa"] = function
    try:
        yield
    finally:
        if ALL_ATTENTION_FUNCTIONS["sdpa"] is function:
            del ALL_ATTENTION_FUNCTIONS["sdpa"]


def is_upstream(code: Any, end: Any = None) -> bool:
    """Whether a function, class or object, and all that it wraps down to `end`, is a library's and not a user's."""
    while code is not None and (code := getattr(code, "__func__", code)) is not end:
        if _home(code) not in _UPSTREAM:
            return False
        code = getattr(code, "__wrapped__", None)
    return True


def _home(code: Any) -> str:
    """Its package. `functools.wraps` copies a function's `__module__`, but not its globals."""
    code = code.func if isinstance(code, functools.partial) else code
    if inspect.isfunction(code := getattr(code, "__func__", code)):
        return code.__globals__.get("__name__", "").partition(".")[0]
    return (code if isinstance(code, type) else type(code)).__module__.partition(".")[0]


def is_llama_decoder(module: torch.nn.Module) -> bool:
    kind = type(module)
    return kind.__module__ in _LLAMA_SOURCES and kind.__name__ == f"{_LLAMA_SOURCES[kind.__module__]}Model"


def has_stock_parts(layer: torch.nn.Module, is_projection: Callable[[torch.nn.Module], bool]) -> bool:
    """Whether `layer` is of the Llama family, and made of exactly the classes that transformers gives it."""
    if (prefix := _LLAMA_SOURCES.get(type(layer).__module__)) is None:
        return False
    source, parts = sys.modules[type(layer).__module__], dict(layer.named_modules(remove_duplicate=False))
    norms = ["input_layernorm", "post_attention_layernorm"]
    norms += ["self_attn.q_norm", "self_attn.k_norm"] if prefix == "Qwen3" else []
    expected = {"": "DecoderLayer", "self_attn": "Attention", "mlp": "MLP"} | dict.fromkeys(norms, "RMSNorm")
    return (
        all(type(parts.get(name)) is getattr(source, prefix + kind) for name, kind in expected.items())
        and sum(name.endswith("norm") for name in parts) == len(norms)
        and all(is_projection(part) for name, part in parts.items() if name.endswith("_proj"))
        and type(parts.get("mlp.act_fn")) in (torch.nn.SiLU, SiLUActivation)
    )
