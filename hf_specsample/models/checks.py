"""Whether scoring a block and rewinding gives what single steps give. When in doubt, the answer is no."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import transformers as tf
from torch import Tensor

from .. import compat
from ..sampling.distance import distance
from . import caches
from .limits import Limits
from .stepper import Stepper
from .target import Target

_verdicts: "weakref.WeakKeyDictionary[tf.PreTrainedModel, dict[Any, str | None]]" = weakref.WeakKeyDictionary()

# The largest relative distance between logits that rounding explains.
_TOLERANCE = {torch.float64: 3e-3, torch.float32: 3e-3, torch.float16: 0.03}
_COARSE_TOLERANCE = 0.15
_PROMPT, _STEPS, _JUNK = 4, 3, 2
_TEXT_INPUTS = ("attention_mask", "position_ids", "token_type_ids", "encoder_outputs", "decoder_attention_mask")


def why_not_exact(model: tf.PreTrainedModel, config: tf.GenerationConfig, stepper: Stepper) -> str | None:
    """`stepper` has read the call's prompt."""
    return (
        _known_obstacle(model, config, stepper.kwargs)
        # Before any other text is read: a shorter one would reset a dynamic RoPE that the prompt has stretched.
        or Limits(model, stepper, None).obstacle(stepper.length + 1)
        or _remembered_self_check(model, stepper.kwargs)
    )


def _known_obstacle(model: tf.PreTrainedModel, config: tf.GenerationConfig, kwargs: dict[str, Any]) -> str | None:
    cache = compat.cache_in(kwargs)
    records = config.return_dict_in_generate
    if any(module.training and _drops_out(module) for module in model.modules()):
        return "the target is in training mode, with dropout"
    if getattr(model.config.get_text_config(decoder=True), "expert_capacity", None):
        return "the target's experts drop tokens when a pass holds several"
    if isinstance(kwargs.get("logits_to_keep"), Tensor):
        return "logits_to_keep names fixed positions"
    if not kwargs.get("use_cache", True):
        if records and (config.output_hidden_states or config.output_attentions):
            return "hidden states and attentions with use_cache=False need a pass for each token"
        if any(isinstance(value, Tensor | dict) and name not in _TEXT_INPUTS for name, value in kwargs.items()):
            return "use_cache=False is only speculated on for text ids"
        return None if cache is None else "a cache was passed together with use_cache=False"
    if cache is None:
        return "the target keeps no cache that can be rewound"
    if records and config.output_attentions and {type(layer) for layer in caches.layers(cache)} != {tf.DynamicLayer}:
        return "attentions are only cut out of a block for full attention with a dynamic cache"
    if model.config.model_type == "gpt_neo" and caches.capacity(cache):
        return "with a static cache, the target places its local attention by the size of the pass"
    return caches.why_not_rewindable(cache)


def _drops_out(module: torch.nn.Module) -> bool:
    rates = [value for name, value in vars(module).items() if "drop" in name or "jitter" in name]
    rates += [module.p] if isinstance(module, torch.nn.Dropout) else []
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


def _remembered_self_check(model: tf.PreTrainedModel, kwargs: dict[str, Any]) -> str | None:
    settings = {"use_cache": kwargs.get("use_cache", True)}
    if caches.capacity(compat.cache_in(kwargs)):
        settings |= {"cache_implementation": "static", "disable_compile": True}
    adapter = getattr(getattr(model.prepare_inputs_for_generation, "__self__", None), "active_peft_config", None)
    key = (*settings.items(), model.dtype, compat.attention_kind(model), type(adapter), _tolerance(model))
    known = _verdicts.setdefault(model, {})
    if key not in known:
        try:
            with _module_state_kept(model):
                known[key] = _self_check(model, kwargs, settings)
        except Exception as error:  # not remembered: the cause may pass, as a lack of memory does
            return f"the target failed to score several tokens in one pass ({type(error).__name__}: {error})"
    return known[key]


def _self_check(model: tf.PreTrainedModel, call_kwargs: dict[str, Any], settings: dict[str, Any]) -> str | None:
    """On a short padded batch: single steps, against a block that ends in junk, a rewind and one more step."""
    width = min(model.config.get_text_config(decoder=True).vocab_size, 53)
    ids = torch.arange(2 * (_PROMPT + _STEPS + _JUNK), device=compat.input_device(model)).view(2, -1) * 7
    ids = (ids + 11) % width

    def start(rows: int) -> Target:
        prompt = ids[:rows, :_PROMPT]
        target = Target(model, *_synthetic_call(model, prompt, call_kwargs, settings), _STEPS + _JUNK)
        target.prefill(prompt)
        return target

    def single_steps(rows: int) -> list[Tensor]:
        target = start(rows)
        return [target.score(ids[:rows, : _PROMPT + step + 1]).logits[0] for step in range(_STEPS)]

    try:
        expected = single_steps(2)
    except (RuntimeError, ValueError, AssertionError):  # some models take no padded batch, in plain `generate` either
        expected = single_steps(1)
    text, junk = ids[: len(expected[0])].split([_PROMPT + _STEPS, _JUNK], 1)
    blocked = start(len(text))
    blocked.allow_blocks(None)
    actual = blocked.score(torch.cat([text[:, :-1], junk], 1)).logits[: _STEPS - 1]
    blocked.rewind(text.shape[1] - 1)
    actual += blocked.score(text).logits
    close = [distance(*pair) <= _tolerance(model) for pair in zip(actual, expected, strict=True)]
    if not all(close[:-1]):
        return "the target gives other logits for several tokens in one pass than for one at a time"
    return None if close[-1] else "the target gives other logits after its cache is rewound"


def _synthetic_call(
    model: tf.PreTrainedModel, ids: Tensor, call_kwargs: dict[str, Any], settings: dict[str, Any]
) -> tuple[tf.GenerationConfig, dict[str, Any]]:
    settings = settings | {"max_length": _PROMPT + _STEPS + _JUNK + 1}
    if not model.config.is_encoder_decoder:
        mask = torch.ones_like(ids)
        mask[1:, 0] = 0
        return compat.prepared(model, ids, attention_mask=mask, **settings)
    # The call's first row serves for all, so that the encoder does not run again.
    encoded, rows = call_kwargs["encoder_outputs"], [0] * len(ids)
    encoded = type(encoded)(**{name: value[rows] for name, value in encoded.items() if isinstance(value, Tensor)})
    if call_kwargs.get("attention_mask") is not None:
        settings["attention_mask"] = call_kwargs["attention_mask"][rows]
    settings |= {"decoder_input_ids": ids, "decoder_start_token_id": int(ids[0, 0])}
    return compat.prepared(model, None, encoder_outputs=encoded, **settings)


def _tolerance(model: tf.PreTrainedModel) -> float:
    rounded = torch.is_autocast_enabled(compat.input_device(model).type)
    rounded = rounded or torch.get_float32_matmul_precision() != "highest"
    return _COARSE_TOLERANCE if rounded else _TOLERANCE.get(model.dtype, _COARSE_TOLERANCE)


@contextlib.contextmanager
def _module_state_kept(model: tf.PreTrainedModel) -> Iterator[None]:
    """Some models keep the current text's position offsets or recurrent state on their modules."""
    saved = [(vars(module), dict(vars(module))) for module in model.modules()]
    try:
        yield
    finally:
        for now, before in saved:
            now.update({name: before[name] for name in before if isinstance(now.get(name), Tensor)})
