"""The insides of stock `generate`."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import torch
import transformers as tf
from torch import Tensor
from transformers.generation import utils as generation

from .adapters import base_model
from .caches import CACHE_NAMES, cache_in, cache_length, is_callers
from .modules import is_compiled_by_user
from .placement import input_device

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

_MORE_GRAPHS = 3  # times torch's limit: plain's own, as many for wide passes, and as many for the draft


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


def cached_columns(model: tf.PreTrainedModel, config: tf.GenerationConfig, kwargs: dict[str, Any], columns: int) -> int:
    """How many of the prompt's `columns` the prefill will skip, as the cache holds them already."""
    cache = cache_in(kwargs)
    covers_ids = mask_length(model, config, kwargs) == columns
    return min(cache_length(cache), columns) if covers_ids and isinstance(cache, tf.Cache) else 0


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


def batch_output(name: str, prompt: list[int], reply: list[int] | Exception) -> Any:
    """As transformers' own `generate_batch` gives it."""
    from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus  # slow to import

    if isinstance(reply, Exception):
        return GenerationOutput(name, prompt, error=str(reply), status=RequestStatus.FAILED)
    return GenerationOutput(name, prompt, reply, status=RequestStatus.FINISHED)
