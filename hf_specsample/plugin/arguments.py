"""Taking the speculative arguments out of a call to `generate`, into a `Request` with its draft loaded."""

from dataclasses import replace
from typing import Any

from ..config import OWN_DRAFTS, SpeculativeConfig, is_count, uses_lookup
from ..drafters.early_exit import layer_count
from ..drafters.heads.kinds import is_head
from ..engine.request import Request
from ..memory import memory_of
from ..notices import warn_once
from ..runners import compat
from .call import Call
from .checkpoints.named import named_draft, spare_layers
from .options import EarlyExit, Options, take_options
from .predictions import predictions_in
from .routing import why_without_draft
from .tokenizers import same_tokens

_MOST_PADDING = 1024  # tokens


def take_request(call: Call, attached: Options) -> Request:
    """Raises for bad options, before any work is done. The config's `draft` is "auto", "self" or None."""
    is_argument = "speculative_config" in call.kwargs
    call.take("speculation_type")  # a head's class says what it is
    may_use_mtp = call.setting("use_mtp") is not False
    options = take_options(call, attached)
    draft = options.pop("draft", None)
    predicted = predictions_in(call.take("predicted_ids"), _vocabulary_size(call.base))
    config, refusals = SpeculativeConfig(**options), []
    if isinstance(draft, str) and not is_argument and draft not in (*OWN_DRAFTS, attached.get("draft")):
        # A generation config may have been downloaded, and its author must not choose what else is.
        advice = "to load it, pass that name to enable"
        refusals.append(f"the draft {draft!r} is named only by a generation config; {advice}")
        draft = attached.get("draft")

    model, layers = None, None
    if isinstance(draft, EarlyExit):
        if reason := _why_no_early_exit(call.base, draft.layers):
            refusals.append(reason)
            config = config if uses_lookup(config) else replace(config, draft_length=0)
        else:
            layers = int(draft.layers)
    elif draft in ("auto", "self"):
        config = replace(config, draft=draft)
        if draft == "auto" and may_use_mtp and not why_without_draft(call):
            model = spare_layers(call.base)
    elif isinstance(draft, str):
        model = None if why_without_draft(call) else named_draft(draft, call.base)
    else:
        model = draft
    tokenizers = _take_tokenizers(call, model)
    inputs = (*call.args, *map(call.kwargs.get, ("inputs", call.base.main_input_name)))
    prompt = next((value for value in inputs if value is not None), None)
    arguments = {name: value for name, value in call.kwargs.items() if value is not None and name != "inputs"}
    request = Request(call.base, config, model, layers, tokenizers, predicted, prompt, arguments)
    for reason in refusals:
        request.fall_back(reason)
    return request


def _why_no_early_exit(target: Any, layers: Any) -> str | None:
    most = layer_count(target)
    if not (is_count(layers) and 0 < layers <= most):
        raise ValueError(f"assistant_early_exit must be a number of layers from 1 to {most}, not {layers!r}")
    if compat.ties_layers(target):
        return "an early exit cannot cut layers that share keys or inputs; use another draft"
    if layers <= (first := compat.first_attention_layer(target)):
        return f"an early exit needs an attention layer; set assistant_early_exit to {first + 1} or more"
    return None


def _take_tokenizers(call: Call, draft: Any) -> tuple[Any, Any] | None:
    """The target's and the draft's, if they differ."""
    tokenizer, draft_tokenizer = call.kwargs.get("tokenizer"), call.kwargs.pop("assistant_tokenizer", None)
    if draft is None or is_head(draft):
        return None
    if draft_tokenizer is None:
        saved_tokenizer, draft_tokenizer = memory_of(call.base).tokenizers.get(draft, (None, None))
        if saved_tokenizer is not None:  # they were compared as the draft was loaded
            return saved_tokenizer, draft_tokenizer
    elif tokenizer is None:
        raise ValueError("assistant_tokenizer needs the target's tokenizer too: pass tokenizer=")
    if tokenizer is not None and draft_tokenizer is not None:
        return None if same_tokens(tokenizer, draft_tokenizer) else (tokenizer, draft_tokenizer)
    if abs(_vocabulary_size(draft) - _vocabulary_size(call.base)) > _MOST_PADDING:
        warn_once(
            call.base,
            "The draft's vocabulary is far from the target's in size. If its tokenizer differs, little will be "
            "accepted unless you pass tokenizer= and assistant_tokenizer=.",
        )
    return None


def _vocabulary_size(model: Any) -> int:
    return getattr(compat.base_model(model).config.get_text_config(decoder=True), "vocab_size", 0)
