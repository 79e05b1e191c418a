"""Whose options count: first the call's, then those attached by `enable`, then those saved with the model."""

import dataclasses
from typing import Any

from ..config import OWN_DRAFTS, SpeculativeConfig, as_config, options_in
from . import routing
from .arguments import Call, length_in_config
from .attachment import Attachment
from .checkpoints.named import named_draft, prediction_layers


def take_options(call: Call, attached: Attachment) -> tuple[SpeculativeConfig, str | None]:
    """The call's config, and the reason if its draft was refused.

    A draft that is attached or named becomes the call's `assistant_model`. The config's `draft` is then None, so it
    holds only "self", and only if that is what drafts.
    """
    is_argument, is_saved = "speculative_config" in call.kwargs, call.is_saved("speculative_config")
    given = options_in(call.take("speculative_config"))
    defaults = _not_overridden(call, attached)
    if is_saved:
        given = {name: value for name, value in given.items() if name not in defaults}
    bare = as_config(defaults | given | {"draft": None})

    if routing.why_untouched(call):
        return bare, None
    given |= _take_use_mtp(call, defaults | given, given.get("draft") if is_argument else None)
    config = as_config(defaults | given)
    if call.setting("assistant_model") is not None:
        return bare, None
    is_asked = is_argument and given.get("draft") is not None
    if call.setting("assistant_early_exit") is not None:
        if call.is_saved("assistant_early_exit") and (is_asked or "draft" in defaults):
            call.kwargs["assistant_early_exit"] = None
        elif is_asked:
            raise ValueError("give speculative_config's draft or assistant_early_exit, not both")
        else:
            return bare, None

    name, refusal = config.draft, None
    if not is_argument and given.get("draft") not in (None, *OWN_DRAFTS, defaults.get("draft")):
        # A generation config may have been downloaded, and its author must not choose what else is.
        refusal = f"the draft {name!r} is named only by a generation config; to load it, pass that name to enable"
        name, given = defaults.get("draft"), {}
    if name == "mtp":
        call.kwargs["assistant_model"] = None if routing.why_without_draft(call) else prediction_layers(call.base)
    elif name in OWN_DRAFTS:
        return dataclasses.replace(config, draft=name), refusal
    elif name is not None:
        call.kwargs["assistant_model"] = named_draft(name, call.base)
    elif attached.draft is not None and "draft" not in given:
        call.kwargs["assistant_model"] = attached.draft
    return bare, refusal


def _take_use_mtp(call: Call, options: dict[str, Any], asked: str | None) -> dict[str, Any]:
    """transformers' name for `draft="mtp"`, as an option. `asked` is the draft in the call's `speculative_config`."""
    is_saved = call.is_saved("use_mtp")
    use_mtp = call.take("use_mtp")
    if use_mtp is None or (is_saved and "draft" in options):
        return {}
    if asked is not None and bool(use_mtp) != (asked == "mtp"):
        raise ValueError(f"use_mtp={use_mtp} contradicts the draft {asked!r} given beside it")
    if use_mtp:
        return {"draft": "mtp"}
    return {"draft": None} if options.get("draft") == "mtp" else {}


def _not_overridden(call: Call, attached: Attachment) -> dict[str, Any]:
    """The attached options, less those that the call sets under transformers' names for them."""
    options = dict(attached.options)
    if attached.draft is not None:
        options["draft"] = None
    if call.is_saved("prompt_lookup_num_tokens") and options:
        call.take("prompt_lookup_num_tokens")
    if call.setting("prompt_lookup_num_tokens") is not None:
        options.pop("lookup", None)
        options.pop("draft_length", None)
    if call.kwargs.get("num_assistant_tokens") is not None or length_in_config(call) is not None:
        options.pop("draft_length", None)
    return options
