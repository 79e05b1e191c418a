"""Which drafters a call gets."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers as tf

from ..config import uses_lookup
from ..drafters.base import Drafter, Draw
from ..drafters.early_exit import first_layers
from ..drafters.heads.kinds import drafter_of
from ..drafters.lookup import LookupDrafter
from ..drafters.model import ModelDrafter
from ..drafters.other_tokenizer import OtherTokenizerDrafter
from ..drafters.own_copy import self_drafters
from ..drafters.rows import Rows
from ..memory import lock, memory_of
from ..notices import survived
from ..runners import caches, compat
from ..runners.base import Prepared
from ..runners.batch import Batch
from ..runners.ranks import Ranks
from ..runners.views import in_eval_mode
from . import advice
from .draft_inputs import draft_prompt
from .planning.tuned import LONGEST
from .request import Request


def make_drafters(
    request: Request, call: Prepared, rows: Rows, draw: Draw, target: Callable[[], Batch]
) -> list[Drafter]:
    """This comes before the first token, so nothing here reads the prompt or copies weights.

    `target` gives the batch that the target is on, once the rounds have begun.
    """
    makers: list[Callable[[], list[Drafter]]] = []
    if request.draft is not None or request.early_exit is not None:
        makers.append(lambda: _model_drafter(request, call, rows, draw))
    elif request.config.draft == "self":
        makers.append(lambda: self_drafters(call, target, draw, request.config, request.fall_back))
    if uses_lookup(request.config):
        makers.append(lambda: [LookupDrafter()])
    if not makers:
        request.fall_back("there is no draft, and lookup is off; pass assistant_model, or set lookup=True")
    drafters: list[Drafter] = []
    for make in makers:
        try:
            drafters += make()
        except Exception as error:  # a draft must never be the reason that a call fails
            request.fall_back(survived("setting up the draft", error))
    return drafters


def _model_drafter(request: Request, call: Prepared, rows: Rows, draw: Draw) -> list[Drafter]:
    owner = call.model if request.draft is None else compat.base_model(request.draft)
    if Ranks(owner).sharded:
        request.fall_back("the draft is sharded over ranks; give each rank a whole one")
        return []
    cache = compat.cache_in(call.kwargs)
    conversation = _conversation(owner, cache, request.early_exit)
    options: dict[str, Any] = {"kernels": request.config.fast_kernels}
    on_eager = functools.cache(functools.partial(advice.on_eager, call.model, owner))
    if (kind := drafter_of(owner)) is not None:
        return [kind(owner, call, draw, conversation, on_eager=on_eager, **options)]
    draft = _draft_model(request, call.model)
    options["relative_size"] = lambda: _size(draft) / _size(call.model)
    options["rounds"] = request.draft is not None  # an early exit copies no weights
    if request.tokenizers:
        return [OtherTokenizerDrafter(draft, request.tokenizers, **options)]
    if (size := caches.capacity(cache)) and compat.compiles(*call):
        options["static"] = dict(
            cache_implementation="static", max_length=size, compile_config=call.config.compile_config
        )
    elif request.draft is not None:
        options["on_eager"] = on_eager
    prompt = functools.partial(draft_prompt, request, draft, call, rows.ids, conversation.get("text"))
    return [
        ModelDrafter(draft, draw, prompt=prompt, conversation=conversation, depth=longest_draft(request) + 1, **options)
    ]


def longest_draft(request: Request) -> int:
    return LONGEST if request.config.draft_length == "auto" else request.config.draft_length


def _draft_model(request: Request, target: tf.PreTrainedModel) -> torch.nn.Module:
    draft = first_layers(target, request.early_exit) if request.draft is None else request.draft
    if target is not request.target:  # a wrapper such as BLIP-2 decodes through its language model
        draft = getattr(draft, "language_model", draft)
    return in_eval_mode(draft)


def _conversation(owner: torch.nn.Module, cache: Any, early_exit: int | None = None) -> dict[str, Any]:
    """The draft's side of the conversation in the target's `cache`. It is freed with either the cache or the draft."""
    if not isinstance(cache, tf.Cache):
        return {}
    with lock():
        return (
            memory_of(owner).conversations.setdefault(cache, {}).setdefault((early_exit, owner.dtype, owner.device), {})
        )


def _size(model: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in model.parameters())
