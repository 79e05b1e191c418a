"""Which drafters a call gets, and the planner that chooses among them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers as tf

from ..config import uses_lookup
from ..drafters.base import Drafter, OnEager
from ..drafters.draft_model import DraftModel, DraftOptions
from ..drafters.early_exit import first_layers
from ..drafters.guarded import Guarded
from ..drafters.heads.base import HeadOptions
from ..drafters.heads.kinds import drafter_of
from ..drafters.heads.mtp import MtpDrafter
from ..drafters.lookup import LookupDrafter
from ..drafters.model import ModelDrafter
from ..drafters.offered_copy import OfferedCopy, make_now
from ..drafters.other_tokenizer import OtherTokenizerDrafter
from ..drafters.own_copy import SelfDrafter
from ..drafters.prediction import PredictionDrafter
from ..memory import lock, memory_of
from ..notices import Unfit, reason_of, survived
from ..runners import caches, compat
from ..runners.base import Prepared, Taps
from ..runners.cuda import capture
from ..runners.prefixes import PrefixCache, new_prefixes, prefixes_of
from ..runners.ranks import Ranks
from ..runners.reader import Reader
from ..runners.views import in_eval_mode
from . import advice
from .draft_inputs import conversation_of, draft_inputs
from .planning import tally
from .planning.clock import Clock
from .planning.experience import Experience
from .planning.planner import Planner, bucket_lengths
from .planning.tuned import LONGEST, TunedPlanner
from .request import Request
from .sampler import Sampler, draw


class Drafting:
    """It is made before the first token, so nothing here reads the prompt or copies weights."""

    def __init__(
        self, request: Request, call: Prepared, height: int, target: Callable[[], Reader], recent: int = 0
    ) -> None:
        """`height` is the most rows at a time. `target` gives the target's reader, once the rounds have begun.

        Without a prefix cache, a draft keeps so many `recent` texts after they have ended.
        """
        self._request, self._call, self._height, self._ranks = request, call, height, Ranks(call.model)
        longest = self._ranks.agree_on(longest_draft(request))
        made = make_drafters(request, call, height, target, recent) if longest else []
        self.longest = longest if self._ranks.agree_on(bool(made)) else 0
        self.drafters = [Guarded(drafter, _on_failure(request, drafter)) for drafter in made if self._ranks.leads]
        layers = tuple(sorted({tap for drafter in made for tap in drafter.taps}))
        arguments = {name: value for drafter in made for name, value in drafter.tap_arguments.items()}
        self.taps = Taps(layers, {"output_hidden_states": True} | arguments if layers else {})

    def planner(self, sampler: Sampler, device: torch.device, *, is_compiled: bool = False) -> Planner:
        request, (model, _, kwargs) = self._request, self._call
        arguments = self.drafters, Clock(device), request.stats, bucket_lengths(self.longest) if is_compiled else []
        if request.config.draft_length != "auto":
            return Planner(*arguments)
        draws = (sampler.do_sample, sampler.ignores_draft)
        drafting = (request.early_exit, request.config.draft, bool(request.tokenizers))
        machine = (
            device,
            model.dtype,
            request.config.fast_kernels,
            type(compat.cache_in(kwargs)),
            capture.is_on(device),
        )
        with lock():
            by_kind = memory_of(model).experience.setdefault(model if request.draft is None else request.draft, {})
        if (kind := (self._height > 1, draws, drafting, machine)) not in by_kind:
            by_kind.setdefault(kind, Experience(*compat.routing(model)))
        return TunedPlanner(*arguments, experience=by_kind[kind])

    def report(self, planner: Planner, fallback: str | None, runner: str) -> None:
        """At the end of the call, with what the target has to say."""
        request = self._request
        tally.add_call(self._call.model, request.draft, planner.tallies, warns=request.config.draft != "auto")
        if fallback:
            request.fall_back(fallback)
        request.stats.runner = runner
        self._explain(planner)
        stats = request.stats
        stats.fallback, stats.unused = self._ranks.agree_on((stats.fallback, stats.unused))

    def _explain(self, planner: Planner) -> None:
        """Why drafters have no tokens in the output. One that only guessed for a cascade has its share in that."""
        request, stats = self._request, self._request.stats
        if request.config.draft == "auto" and (reason := memory_of(request.target).no_mtp):
            stats.unused[MtpDrafter.name] = reason
        if not longest_draft(request):
            stats.unused["all"] = "draft_length is 0"
        for drafter in (drafter for drafter in self.drafters if not drafter.has_failed):
            stats.unused.pop(drafter.name, None)
            has_share = drafter.name in stats.drafters or drafter.name in planner.in_cascades
            if not (has_share or stats.fallback or (drafter.is_free and stats.accepted)):
                stats.unused[drafter.name] = planner.why_unused(drafter)


def make_drafters(
    request: Request, call: Prepared, height: int, target: Callable[[], Reader], recent: int = 0
) -> list[Drafter]:
    config = request.config
    makers: list[Callable[[], Drafter]] = []
    if request.draft is not None or request.early_exit is not None:
        makers.append(lambda: _model_drafter(request, call, height, target, recent))
    elif config.draft == "self":
        makers.append(lambda: SelfDrafter(call, target, draw, config))
    offer = functools.partial(OfferedCopy, call, target, draw, config, height)
    if _offers_copy(request):
        makers.append(offer)
    if request.predicted is not None:
        makers.append(PredictionDrafter)
    if uses_lookup(config):
        makers.append(LookupDrafter)
    elif config.lookup is None and (config.draft == "self" or _offers_copy(request)):
        makers.append(lambda: LookupDrafter(is_standby=True))
    if not makers:
        request.fall_back("there is no draft, and lookup is off; pass assistant_model, or set lookup=True")
    drafters = []
    for make in makers:
        try:
            drafters.append(make())
        except Exception as error:  # a draft must never be the reason that a call fails
            reason = reason_of("setting up the draft", error)
            if make is offer or config.draft == "auto":
                request.leave_out(OfferedCopy.name if make is offer else "the draft", reason)
            else:
                request.fall_back(reason)
    return drafters


def make_copy_now(request: Request) -> None:
    """For a process that will write much: no reply then waits for the 4-bit copy."""
    if _offers_copy(request) and longest_draft(request) and request.config.fast_kernels:
        try:
            make_now(request.target)
        except Exception as error:  # a call will try again, and say why in its stats
            survived("making the 4-bit copy", error)


def _offers_copy(request: Request) -> bool:
    """At a fixed length one drafter does all the drafting, and "self" is the copy alone."""
    if request.config.draft_length == "auto":
        return request.config.draft == "auto" or request.draft is not None
    return request.config.draft == "auto" and request.draft is None


def _on_failure(request: Request, drafter: Drafter) -> Callable[[str], None]:
    """Nobody is warned about a drafter that they did not ask for."""
    is_offered = isinstance(drafter, OfferedCopy) or (request.config.draft == "auto" and not drafter.is_free)
    return functools.partial(request.leave_out, drafter.name) if is_offered else request.fall_back


def longest_draft(request: Request) -> int:
    return LONGEST if request.config.draft_length == "auto" else request.config.draft_length


def _model_drafter(request: Request, call: Prepared, height: int, target: Callable[[], Reader], recent: int) -> Drafter:
    owner = call.model if request.draft is None else compat.base_model(request.draft)
    if Ranks(owner).sharded:
        raise Unfit("the draft is sharded over ranks; give each rank a whole one")
    if request.draft is not None:
        memory_of(compat.base_model(request.target)).drafted_by.add(owner)
    kernels, kind = request.config.fast_kernels, drafter_of(owner)
    conversation = conversation_of(call, owner, request.early_exit)
    on_eager: OnEager = functools.cache(functools.partial(advice.on_eager, call.model, owner))
    on_eager = (lambda _: None) if request.config.draft == "auto" else on_eager
    if request.config.prefix_cache and request.draft is not None:
        prefixes: PrefixCache | None = prefixes_of(owner, *[call.model] if kind else [], role="draft")
    elif conversation is not None:
        prefixes = conversation.setdefault("prefixes", PrefixCache(most_entries=height))
    else:
        prefixes = new_prefixes(owner, most_entries=recent) if recent else None
    if kind is not None:
        return kind(owner, call, draw, HeadOptions(height, kernels, prefixes, on_eager, target))
    draft = _draft_model(request, call.model)
    options = DraftOptions(longest_draft(request) + 1, height, kernels, may_round=request.draft is not None)

    def relative_size() -> float:
        return _size(draft) / _size(call.model)

    if request.tokenizers:
        return OtherTokenizerDrafter(draft, request.tokenizers, options, relative_size)
    inputs = functools.partial(draft_inputs, request, draft, call, height)
    options = options._replace(inputs=inputs, prefixes=prefixes, conversation=conversation, static=_static(call))
    advises = request.draft is not None and options.static is None
    model = DraftModel(draft, options)
    return ModelDrafter(model, draw, relative_size=relative_size, on_eager=on_eager if advises else lambda _: None)


def _static(call: Prepared) -> dict[str, Any] | None:
    """A compiled target has its draft compiled too."""
    if not (size := caches.capacity(compat.cache_in(call.kwargs))) or not compat.compiles(*call):
        return None
    return dict(cache_implementation="static", max_length=size, compile_config=call.config.compile_config)


def _draft_model(request: Request, target: tf.PreTrainedModel) -> torch.nn.Module:
    draft = first_layers(target, request.early_exit) if request.draft is None else request.draft
    if target is not request.target:  # a wrapper such as BLIP-2 decodes through its language model
        draft = getattr(draft, "language_model", draft)
    return in_eval_mode(draft)


def _size(model: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in model.parameters())
