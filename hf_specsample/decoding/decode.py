"""The decoding loop that stock `generate` is given: it puts the parts of a round together, and runs the rounds."""

from collections.abc import Sequence
from typing import Any

import transformers as tf
from torch import Tensor

from .. import compat
from ..config import rule_of
from ..drafters.guarded import Guarded
from ..drafters.rows import Rows
from ..graphs import capture, cudnn
from ..memory import lock, memory_of
from ..models.checks import why_not_exact
from ..models.ranks import Ranks
from ..models.target import Target
from ..planning import tally
from ..planning.clock import Clock
from ..planning.experience import Experience
from ..planning.planner import Planner, bucket_lengths
from ..planning.tuned import LONGEST, TunedPlanner
from .drafting import make_drafters
from .output import Output
from .request import Request
from .rounds import rounds
from .sampler import Sampler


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
    padding = compat.pad_token(config) if pads else None
    rows = Rows(ids, request.stats, padding=padding, ends=config.eos_token_id, max_length=criteria.max_length)

    length = request.config.draft_length
    target = Target(model, config, kwargs, ranks.agree_on(LONGEST if length == "auto" else length))
    target.check = lambda target: ranks.agree_on(why_not_exact(target, len(ids)))
    made = make_drafters(request, target, rows, sampler) if target.longest else []
    if not ranks.agree_on(bool(made)):
        target.longest = 0
    target.taps = sorted({tap for drafter in made for tap in drafter.taps})
    drafters = [Guarded(drafter, request.fall_back) for drafter in made if ranks.leads]
    output = Output(target, rows, criteria, request.streamer, ranks)
    clock = Clock(ids.device)
    is_compiled = compat.runs_compiled(model, config, kwargs)
    lengths = bucket_lengths(target.longest) if is_compiled else []
    planner = _planner(request, target, rows, drafters, sampler, clock, lengths)

    sampler.noise.advance(rows.length)
    cudnn_switch = cudnn.switch(ids.device, is_compiled=is_compiled)
    try:
        with compat.room_for_more_graphs(is_compiled=is_compiled), cudnn_switch as switch_cudnn_off:
            for column in rounds(target, drafters, planner, sampler, rows, ranks):
                switch_cudnn_off()  # not before the first token: the prompt is read as plain `generate` reads it
                with clock.paused():
                    output.put(column)
        if sampler.do_sample and rows.length < rows.max_length and compat.samples_past_the_end(model, config, kwargs):
            sampler.noise.skip(rows.length, column.scores)  # so that the next call too has plain `generate`'s text
    finally:
        target.keep(rows.length - 1)  # after an exception, no draft token stays in the user's cache
        sampler.noise.give_back()
    tally.add_call(model, request.draft, planner.tallies)
    if target.fallback:
        request.fall_back(target.fallback)
    request.stats.fallback = ranks.agree_on(request.stats.fallback)
    return output.result()


def _planner(
    request: Request,
    target: Target,
    rows: Rows,
    drafters: Sequence[Guarded],
    sampler: Sampler,
    clock: Clock,
    lengths: Sequence[int],
) -> Planner:
    model = target.model
    if request.config.draft_length != "auto":
        return Planner(drafters, clock, request.stats, lengths)
    draws = (sampler.do_sample, sampler.ignores_draft)
    drafting = (request.early_exit, request.config.draft, bool(request.tokenizers))
    device = rows.ids.device
    machine = (device, model.dtype, request.config.fast_kernels, type(target.cache), capture.is_on(device))
    with lock():
        by_kind = memory_of(model).experience.setdefault(model if request.draft is None else request.draft, {})
        experience = by_kind.setdefault((len(rows.ids), draws, drafting, machine), Experience())
    options = dict(may_discard=sampler.ignores_draft, rows_run_ahead=not sampler.is_stateful)
    return TunedPlanner(drafters, clock, request.stats, lengths, experience=experience, **options)
