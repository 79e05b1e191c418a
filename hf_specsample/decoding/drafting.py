"""Which drafters a call gets."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers as tf

from .. import compat
from ..config import uses_lookup
from ..drafters.base import Drafter
from ..drafters.early_exit import first_layers
from ..drafters.lookup import LookupDrafter
from ..drafters.model import ModelDrafter
from ..drafters.other_tokenizer import OtherTokenizerDrafter
from ..drafters.rows import Rows
from ..graphs import capture
from ..graphs.advice import hint_if_too_deep
from ..graphs.draw import replayed
from ..graphs.model import GraphedDrafter
from ..heads.kinds import drafter_of
from ..introspection.views import in_eval_mode
from ..memory import lock, memory_of
from ..models import caches
from ..models.ranks import Ranks
from ..models.target import Target
from ..notices import survived
from ..self_draft.drafter import self_drafters
from .draft_inputs import draft_prompt
from .request import Request
from .sampler import Sampler


def make_drafters(request: Request, target: Target, rows: Rows, sampler: Sampler) -> list[Drafter]:
    """This comes before the first token, so nothing here reads the prompt or copies weights."""
    makers: list[Callable[[Request, Target, Rows, Sampler], list[Drafter]]] = []
    if request.draft is not None or request.early_exit is not None:
        makers.append(_model_drafter)
    elif request.config.draft == "self":
        makers.append(lambda *_: self_drafters(target, sampler.draw, request.config, request.fall_back))
    if uses_lookup(request.config):
        makers.append(lambda *_: [LookupDrafter()])
    if not makers:
        request.fall_back("there is no draft, and lookup is off; pass assistant_model, or set lookup=True")
    drafters: list[Drafter] = []
    for make in makers:
        try:
            drafters += make(request, target, rows, sampler)
        except Exception as error:  # a draft must never be the reason that a call fails
            request.fall_back(survived("setting up the draft", error))
    return drafters


def _model_drafter(request: Request, target: Target, rows: Rows, sampler: Sampler) -> list[Drafter]:
    owner = target.model if request.draft is None else compat.base_model(request.draft)
    if Ranks(owner).sharded:
        request.fall_back("the draft is sharded over ranks; give each rank a whole one")
        return []
    is_graphed = request.draft is not None and capture.is_on(compat.input_device(owner))
    if is_graphed:
        sampler.choose = replayed(sampler.choose, owner, sampler.for_draft, sampler.rule)
    if (kind := drafter_of(owner)) is not None:
        return [kind(owner, target, sampler.draw, _conversation(owner, target.cache), fuse=request.config.fast_kernels)]
    draft = _draft_model(request, target.model)
    options: dict[str, Any] = {"relative_size": lambda: _size(draft) / _size(target.model)}
    options["fuse"] = request.config.fast_kernels and request.draft is not None  # an early exit copies no weights
    if request.tokenizers:
        return [OtherTokenizerDrafter(draft, request.tokenizers, **options)]
    if (size := caches.capacity(target.cache)) and compat.compiles(target.model, target.config, target.prompt_kwargs):
        compiling = target.config.compile_config
        options["static"] = dict(cache_implementation="static", max_length=size, compile_config=compiling)
    conversation = _conversation(owner, target.cache, request.early_exit)
    prompt = functools.partial(draft_prompt, request, draft, target, rows.ids, conversation.get("text"))
    options |= dict(prompt=prompt, conversation=conversation, depth=target.longest + 1)

    def on_eager() -> None:
        if request.draft is not None and "static" not in options:
            hint_if_too_deep(target.model, owner)

    if is_graphed:
        return [GraphedDrafter(draft, sampler.draw, on_eager=on_eager, **options)]
    on_eager()
    return [ModelDrafter(draft, sampler.draw, **options)]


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
        return memory_of(owner).conversations.setdefault(cache, {}).setdefault(early_exit, {})


def _size(model: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in model.parameters())
