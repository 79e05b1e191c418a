"""Putting a loop together from what stock `generate` has prepared."""

import contextlib
from typing import Any

import transformers as tf
from torch import Tensor

from .. import compat
from ..config import rule_of
from ..drafters.base import Drafter
from ..drafters.controller import FixedLength
from ..models.checks import why_not_exact
from ..models.clock import Clock
from ..models.draft import evaluating
from ..models.ranks import Ranks
from ..models.target import Target
from .draft_inputs import Prepared
from .drafting import Drafting, longest_draft
from .ledger import Ledger
from .loop import Loop
from .proposer import Proposer
from .request import Request
from .sampler import Sampler
from .transcript import Transcript
from .verifier import Verifier


class Session:
    def __init__(
        self,
        request: Request,
        model: tf.PreTrainedModel,
        ids: Tensor,
        source: Tensor | None,
        config: tf.GenerationConfig,
        kwargs: dict[str, Any],
    ) -> None:
        self._request, self._model, self._ids, self._config = request, model, ids, config
        self._ranks = Ranks(model)
        self._longest = self._ranks.agree_on(longest_draft(request, config))
        omitted = 0 if model.config.is_encoder_decoder else max(compat.mask_length(config, kwargs) - ids.shape[1], 0)
        self._drafting = Drafting(request, model, config, ids, Prepared(source, dict(kwargs), omitted))
        self._target = Target(model, config, kwargs, self._longest)

    def run(self, processors: tf.LogitsProcessorList, criteria: tf.StoppingCriteriaList) -> Any:
        request, config, ids = self._request, self._config, self._ids
        sampler = Sampler(processors, bool(config.do_sample), rule_of(request.config), request.generator(ids.device))
        request.stats.verification = sampler.rule
        pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        ledger = Ledger(ids, compat.pad_token(config) if pads else None, request.stats)
        transcript = Transcript(ids, config, criteria, request.streamer, self._ranks)
        loop = Loop(self._target, sampler, Verifier(sampler, ledger, self._ranks), ledger, transcript, request.stats)
        with contextlib.nullcontext() if request.draft is None else evaluating(request.draft, self._model):
            loop.run(lambda width: self._proposer(sampler, width, criteria.max_length))
        kwargs = self._target.stepper.kwargs
        self._drafting.remember(compat.cache_in(kwargs), transcript.ids)
        if self._ranks.sharded:
            request.stats.fallback = self._ranks.agree_on(request.stats.fallback)
        return transcript.output(self._model, kwargs)

    def _proposer(self, sampler: Sampler, width: int, max_length: int | None) -> Proposer:
        shared: dict[str, Any] = dict(may_discard=sampler.ignores_draft, clock=Clock(self._ids.device))
        shared |= dict(ranks=self._ranks, fall_back=self._request.fall_back)
        if not self._longest or not self._may_speculate():
            return Proposer(FixedLength(0), None, None, **shared)
        self._target.allow_blocks(max_length)
        if not self._ranks.leads:
            return Proposer(FixedLength(self._longest), None, None, **shared)
        controller = self._drafting.controller(sampler)
        return Proposer(controller, self._drafter(sampler, width), self._drafting.lookup(width), **shared)

    def _may_speculate(self) -> bool:
        reason = self._ranks.agree_on(why_not_exact(self._model, self._config, self._target.stepper))
        if reason:
            self._request.fall_back(reason)
        return not reason

    def _drafter(self, sampler: Sampler, width: int) -> Drafter | None:
        draft = self._request.draft
        uses_target = draft is None and self._request.early_exit is not None
        if self._ranks.sharded if uses_target else draft is not None and Ranks(compat.base_model(draft)).sharded:
            self._request.fall_back("the draft is sharded over ranks; give each rank a whole one")
            return None
        try:
            return self._drafting.drafter(sampler, width)
        except Exception as error:  # a draft must never be the reason that a call fails
            self._request.fall_back(f"the draft could not be set up ({type(error).__name__}: {error})")
            return None
