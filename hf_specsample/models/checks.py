"""The self-check: whether scoring a draft and rewinding gives what single steps give. When in doubt, it does not."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers as tf
from torch import Tensor

from .. import compat
from ..introspection import views
from ..introspection.fingerprint import attachments, fingerprint
from ..introspection.hooks import counts_kept, state_saved, summary
from ..memory import lock, memory_of
from ..notices import survived
from ..sampling.distance import distance
from . import caches, obstacles
from .target import Target

# The largest relative distance between logits that rounding explains.
_FINE = 3e-3
_COARSE = 0.15
_TOLERANCE = {torch.float64: _FINE, torch.float32: _FINE, torch.float16: 0.03}
_SAME_SUMS = 1e-4  # between two passes of one shape
_HOOK_ALLOWANCE = 3  # times the distance that the model shows without its hooks

_PROMPT, _STEPS, _JUNK = 4, 2, 2  # columns of the made-up text
_LENGTH = _PROMPT + _STEPS + _JUNK
_MANY_PASSES = 100_003  # a prime, so that a hook which acts in every nth pass is out of step too
_TOKENS = 53  # the made-up ids stay below this, as special tokens are mostly last
_MOST_FINDINGS = 64


def why_not_exact(target: Target, rows: int) -> str | None:
    """`target` has read the call's prompt, a batch of `rows`."""
    if reason := obstacles.in_call(target):
        return reason
    model, cache = target.model, target.cache
    state = fingerprint(model), frozenset((name, summary(value)) for name, value in _options(target).items())
    # Hooks may hold something for each row, as PEFT's do for `adapter_names`.
    rows = rows if rows <= 2 or attachments(model) else 2
    call = (rows, _padding(target), type(caches.decoder_side(cache)), caches.kinds(cache), _tolerance(model))
    findings = memory_of(model).findings
    with contextlib.suppress(KeyError):
        return findings[state, call]
    restore_hooks = state_saved(attachments(model))
    try:
        counts = counts_kept(attachments(model), list(model.modules()))
        with _module_state_kept(model), compat.uncompiled(model), counts as set_ahead:
            finding = obstacles.in_model(model) or _self_check(target, rows) or _counting(target, rows, set_ahead)
    except Exception as error:  # not remembered: the cause may pass, as a lack of memory does
        restore_hooks()
        return survived("scoring several tokens in one pass of the target", error)
    if finding:
        restore_hooks()  # one that counts its passes must go on as if the check had not run
    with lock():
        if len(findings) >= _MOST_FINDINGS:
            del findings[next(iter(findings))]
        findings[state, call] = finding
    return finding


def _self_check(call: Target, rows: int) -> str | None:
    model = call.model
    cache = _cache_like(call)
    if cache is not None and type(cache) is not type(caches.decoder_side(call.cache)):
        return f"a cache of the type {type(caches.decoder_side(call.cache)).__name__} cannot be checked"
    wide, later, rewound = _distances(model, call, rows)
    tolerance = _tolerance(model)
    if _FINE < wide <= tolerance and attachments(model):
        # In 16 bits, a hook that steers gently would pass for rounding.
        rounding, _, _ = _distances(views.without_hooks(model), call, rows)
        tolerance = max(_HOOK_ALLOWANCE * rounding, _FINE) if wide > _HOOK_ALLOWANCE * rounding else tolerance
    if math.isnan(wide + later + rewound):
        return "the target's logits held NaN"
    if wide > tolerance:
        return "the target gives other logits for several tokens in one pass than for one at a time"
    if rewound > tolerance:
        return "the target gives other logits after its cache is rewound"
    # The tokens that an expert gets are summed together, so there a later token can change the rounding.
    if later > (tolerance if compat.routes_to_experts(model) else _SAME_SUMS):
        return "later tokens in a pass of the target change the logits of earlier ones"
    return None


def _counting(call: Target, rows: int, set_ahead: Callable[[int], bool]) -> str | None:
    """A hook that acts in its first ten passes does so all through the check, and a round is one pass."""
    logits = []
    ids, _ = _made_up(call.model, rows)
    for passes in (0, _MANY_PASSES):
        if not set_ahead(passes):
            return None
        logits.append(_after_prompt(call.model, call, ids[:, :_PROMPT]).score(ids).logits.float())
    if distance(*logits) > _SAME_SUMS:
        return "a hook or module of the target acts by its count of passes"
    return None


def _made_up(model: tf.PreTrainedModel, rows: int) -> tuple[Tensor, int]:
    """A text, and the bound on its ids."""
    vocab = min(model.config.get_text_config(decoder=True).vocab_size, _TOKENS)
    ids = torch.arange(rows * _LENGTH, device=compat.input_device(model)).view(rows, -1)
    return (7 * ids + 11) % vocab, vocab


def _distances(model: tf.PreTrainedModel, call: Target, rows: int) -> tuple[float, float, float]:
    """How far logits move: in a wide pass, when only later tokens of that pass change, and after a rewind."""
    ids, vocab = _made_up(model, rows)
    text, junk = ids.split([_PROMPT + _STEPS, _JUNK], 1)

    plain = _after_prompt(model, call, text[:, :_PROMPT])
    steps = torch.cat([plain.score(text[:, : _PROMPT + step + 1]).logits for step in range(_STEPS)], 1)

    target = _after_prompt(model, call, text[:, :_PROMPT])
    wide = target.score(ids).logits[:, :_STEPS]
    target.keep(_PROMPT)
    other_tail = target.score(torch.cat([text, (junk + vocab // 2) % vocab], 1)).logits[:, :_STEPS]
    target.keep(text.shape[1] - 1)
    rewound = target.score(text).logits
    pairs = (wide, steps), (other_tail, wide), (rewound, steps[:, -1:])
    first, second, third = (distance(actual.float(), expected.float()) for actual, expected in pairs)
    return first, second, third


def _after_prompt(model: tf.PreTrainedModel, call: Target, ids: Tensor) -> Target:
    """A target that has read `ids` the way that `call` read its prompt: same padding, kind of cache and options."""
    kwargs = call.kwargs
    settings: dict[str, Any] = {"use_cache": kwargs.get("use_cache", True), "disable_compile": True}
    if (cache := _cache_like(call)) is not None:
        both_sides = isinstance(call.cache, tf.EncoderDecoderCache)
        settings[compat.CACHE_KEYWORD] = tf.EncoderDecoderCache(cache, tf.DynamicCache()) if both_sides else cache
    if (padding := _padding(call)) is not None or not model.config.is_encoder_decoder:
        mask = torch.ones_like(ids)
        mask[-1, 0] = not padding
        settings[compat.mask_name(model)] = mask
    if model.config.is_encoder_decoder:
        # The call's first row serves for all, so that the encoder does not run again.
        encoded, first = kwargs["encoder_outputs"], [0] * len(ids)
        parts = {name: value[first] for name, value in encoded.items() if isinstance(value, Tensor)}
        settings |= {"encoder_outputs": type(encoded)(**parts)}
        settings |= {"decoder_input_ids": ids, "decoder_start_token_id": int(ids[0, 0])}
        if kwargs.get("attention_mask") is not None:
            settings["attention_mask"] = kwargs["attention_mask"][first]
    prompt = None if model.config.is_encoder_decoder else ids
    config, kwargs = compat.prepared(model, prompt, max_length=_LENGTH + 1, **settings)
    target = Target(model, config, _options(call) | kwargs, longest=_STEPS + _JUNK)
    target.read(ids)
    return target


def _cache_like(call: Target) -> Any:
    """An empty, short cache of the call's kind. None leaves it to `generate`, for a model with a kind of its own."""
    cache = caches.decoder_side(call.cache)
    config = call.model.config.get_text_config(decoder=True)
    if not isinstance(cache, tf.Cache) or not compat.takes_standard_cache(call.model):
        return None
    if getattr(compat.adapter_config(call.model), "is_prompt_learning", False):
        return None  # PEFT fills its own with the virtual tokens
    if type(cache) is tf.DynamicCache and not compat.accepts(call.model, compat.CACHE_KEYWORD):
        return None  # `generate` makes it one, and refuses to be given one
    if caches.capacity(cache) or type(cache) is tf.StaticCache:
        return tf.StaticCache(config, max_cache_len=_LENGTH + 1)
    return tf.DynamicCache() if caches.kinds(cache) == {tf.DynamicLayer} else tf.DynamicCache(config=config)


def _padding(target: Target) -> bool | None:
    """Whether the call's mask hides any column; None if it has no mask."""
    mask = target.kwargs.get(compat.mask_name(target.model))
    return not mask.all() if isinstance(mask, Tensor) else None


def _options(target: Target) -> dict[str, Any]:
    """The call's arguments for `forward` that suit any text, such as `is_causal`."""
    return {name: value for name, value in target.prompt_kwargs.items() if isinstance(value, int | float | str)}


def _tolerance(model: tf.PreTrainedModel) -> float:
    return _COARSE if compat.rounds_float32(compat.input_device(model)) else _TOLERANCE.get(model.dtype, _COARSE)


@contextlib.contextmanager
def _module_state_kept(model: tf.PreTrainedModel) -> Iterator[None]:
    """Some models keep the current text's position offsets or recurrent state on their modules."""
    saved = [(vars(module), dict(vars(module))) for module in model.modules()]
    try:
        yield
    finally:
        for now, before in saved:
            now.update({name: before[name] for name in before if isinstance(now.get(name), Tensor)})
