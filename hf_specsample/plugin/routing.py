"""Which calls go to stock `generate`, and why."""

import transformers as tf

from ..drafters.heads.kinds import is_head
from ..runners import compat
from .call import Call


def why_untouched(call: Call) -> str | None:
    """Kinds of speculation that belong to transformers, and get the call exactly as it was made."""
    if call.kwargs.get("custom_generate") is not None:
        return "the call names its own custom_generate"
    draft, is_dflash = call.kwargs.get("assistant_model"), call.setting("speculation_type") == "dflash"
    if is_dflash and draft is not None and not is_head(draft):
        return f"DFlash drafts of the class {type(draft).__name__} are left to transformers"
    if (call.setting("use_mtp") or (is_dflash and draft is not None)) and compat.sharing_group(call.base) is not None:
        return "on a sharded target, multi-token prediction and DFlash are left to transformers"
    if call.setting("assistant_ensemble_weight") is not None:
        return "assistant_ensemble_weight is inexact by design: transformers runs it, and the output changes"
    return None


def why_without_draft(call: Call) -> str | None:
    """Ways of decoding that a draft cannot speed up exactly."""
    if (call.setting("num_beams") or 1) > 1:
        return "beam search does not use a draft; pass num_beams=1"
    if call.setting("cache_implementation") == "paged":
        return "a paged cache cannot be rewound; use the default cache"
    if call.setting("token_healing"):
        return "token healing changes the prompt inside stock generate; pass token_healing=False"
    contrastive = call.setting("penalty_alpha") and not call.setting("do_sample")
    if contrastive or any(call.setting(name) is not None for name in ("dola_layers", "constraints", "force_words_ids")):
        return "only greedy decoding and sampling use a draft; leave out penalty_alpha, dola_layers and constraints"
    if compat.syncs_gpus(call.base, call.kwargs.get("synced_gpus")):
        return "synced_gpus needs the same number of passes on every rank; pass synced_gpus=False if you can"
    if compat.is_pipelined(call.base):
        return "the stages of a pipeline each hold only a part of the cache"
    if compat.replaces_sampling_loop(call.base) or _has_own_generate(call.base):
        return f"{type(call.base).__name__} has a generation loop of its own"
    return None


def _has_own_generate(model: tf.PreTrainedModel) -> bool:
    for kind in type(model).__mro__:
        package = kind.__module__.split(".")
        if "generate" in vars(kind) and package[:2] == ["transformers", "models"]:
            return package[2] not in compat.FORWARDERS
    return False
