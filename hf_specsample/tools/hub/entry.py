"""The way in from a `custom_generate` repository."""

import dataclasses
import functools
import inspect
from typing import Any

import transformers as tf
from transformers.generation.logits_process import WhisperNoSpeechDetection

from ...plugin.dispatch import dispatch
from ...runners import compat

# `generate` gives these to the Hub loader, and then hands them on although no model accepts them.
_LOADER_OPTIONS = {"cache_dir", "force_download", "local_files_only", "proxies", "repo_type", "revision", "token"}
_NAMED = inspect.signature(tf.GenerationMixin.generate).parameters.keys() - {"self", "custom_generate", "kwargs"}


def hub_generate(*args: Any, model: tf.PreTrainedModel, **kwargs: Any) -> Any:
    """Called from inside the standard `generate` or, if the model's own repository holds the code, in its place.

    It never calls `model.generate`, which may be this very function.
    """
    # The standard `generate` passes on every one of its parameters, given or not. By then the model's own
    # `generate` (Whisper's, say) has done its part, which must not be done twice.
    inside = not args and kwargs.keys() >= _NAMED
    stock = functools.partial(tf.GenerationMixin.generate if inside else type(model).generate, model)
    if isinstance(kwargs.get("custom_generate"), str):
        return stock(*args, **kwargs)  # the repository named in the call comes before the model's own
    kwargs = {name: value for name, value in kwargs.items() if name not in _LOADER_OPTIONS}
    config = kwargs.get("speculative_config")
    if dataclasses.is_dataclass(config) and not isinstance(config, type):
        kwargs["speculative_config"] = _chosen_options(config)
    if inside and model.config.model_type in compat.DROP_A_RULE_FOR_A_DRAFT and kwargs["assistant_model"] is not None:
        kwargs["logits_processor"] = _with_first_token_rule(model, kwargs)
    return dispatch(model, stock, args, kwargs)


def _chosen_options(config: Any) -> dict[str, Any]:
    """Its class belongs to an installed copy, which may be newer and have options that this one does not know."""
    chosen = [field.name for field in dataclasses.fields(config) if getattr(config, field.name) != field.default]
    return {name: getattr(config, name) for name in chosen}


def _with_first_token_rule(model: tf.PreTrainedModel, kwargs: dict[str, Any]) -> tf.LogitsProcessorList:
    """Whisper has seen the draft and dropped `begin_suppress_tokens`, which would change the text. Put it back."""
    processors = tf.LogitsProcessorList(kwargs["logits_processor"] or ())
    if tokens := model.generation_config.begin_suppress_tokens:
        prompt = kwargs["decoder_input_ids"]
        place = sum(isinstance(processor, WhisperNoSpeechDetection) for processor in processors)  # it reads raw scores
        processors.insert(place, tf.SuppressTokensAtBeginLogitsProcessor(tokens, prompt.shape[1], prompt.device))
    return processors
