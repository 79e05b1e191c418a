"""The decoding loop that stock `generate` is given: it puts the parts of a round together, and runs the rounds."""

from collections.abc import Sequence
from typing import Any

import transformers as tf
from torch import Tensor

from .. import compat
from ..config import rule_of, uses_lookup
from ..drafters.guarded import Guarded
from ..drafters.rows import Rows
from ..memory import lock, memory_of
from ..models.checks import why_not_exact
from ..models.ranks import Ranks
from ..models.target import Target
from ..planning.clock import Clock
from ..planning.experience import Experience
from ..planning.planner import Planner
from ..planning.tuned import LONGEST, TunedPlanner
from .drafting import make_drafters
from .output import Output
from .request import Request
from .rounds import rounds
from .sampler import Sampler

_LONGEST_AT_FIXED_SHAPES = 5  # each width is compiled apart, and torch allows a function eight versions


def decode(
    request: Request,
    model: tf.PreTrainedModel,
    ids: Tensor,
    processors: tf.LogitsProcessorList,
    criteria: tf.StoppingCriteriaList,
    config: tf.GenerationConfig,
    kwargs: dict[str, Any],
) -> Any:
    """All but `request` is as stock `generate` has prepared it."""
    ranks = Ranks(model)
    sampler = Sampler(processors, bool(config.do_sample), rule_of(request.config), request.generator(ids.device), ranks)
    request.stats.verification = sampler.rule
    pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    rows = Rows(ids, request.stats, padding=compat.pad_token(config) if pads else None, max_length=criteria.max_length)

    target = Target(model, config, kwargs, ranks.agree_on(_longest_draft(request, config)))
    target.check = lambda target: ranks.agree_on(why_not_exact(target, len(ids)))
    made = make_drafters(request, target, rows, sampler) if target.longest else []
    target.taps = sorted({tap for drafter in made for tap in drafter.taps})
    drafters = [Guarded(drafter, request.fall_back) for drafter in made if ranks.leads]
    output = Output(target, rows, criteria, request.streamer, ranks)
    clock = Clock(ids.device)
    planner = _planner(request, target, rows, drafters, sampler, clock)

    sampler.noise.advance(rows.length)
    try:
        with compat.room_for_more_graphs(model, config, kwargs):
            for column in rounds(target, drafters, planner, sampler, rows, ranks):
                with clock.paused():
                    output.put(column)
    finally:
        target.keep(rows.length - 1)  # after an exception, no draft token stays in the user's cache
        sampler.noise.give_back()
    if target.fallback:
        request.fall_back(target.fallback)
    request.stats.fallback = ranks.agree_on(request.stats.fallback)
    return output.result()


def _longest_draft(request: Request, config: tf.GenerationConfig) -> int:
    length = request.config.draft_length
    if length and request.draft is None and request.early_exit is None and not uses_lookup(request.config):
        request.fall_back("there is no draft, and lookup is off; pass assistant_model, or set lookup=True")
        return 0
    if length != "auto":
        return length
    return _LONGEST_AT_FIXED_SHAPES if getattr(config.compile_config, "dynamic", None) is False else LONGEST


def _planner(
    request: Request, target: Target, rows: Rows, drafters: Sequence[Guarded], sampler: Sampler, clock: Clock
) -> Planner:
    if request.config.draft_length != "auto":
        return Planner(drafters, clock, request.stats)
    model = target.model
    call = (len(rows.ids), sampler.do_sample, sampler.ignores_draft, request.early_exit, bool(request.tokenizers))
    machine = (rows.ids.device, model.dtype, request.config.fast_kernels, type(target.cache))
    with lock():
        by_kind = memory_of(model).experience.setdefault(model if request.draft is None else request.draft, {})
        experience = by_kind.setdefault((call, machine), Experience())
    options = dict(may_discard=sampler.ignores_draft, rows_run_ahead=not sampler.is_stateful)
    return TunedPlanner(drafters, clock, request.stats, experience=experience, **options)
