"""The decoding loop that stock `generate` is given: it puts the parts of a round together, and runs the rounds."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
import transformers as tf
from torch import Tensor

from ..config import rule_of
from ..drafters.base import Drafter
from ..drafters.guarded import Guarded
from ..drafters.rows import Rows
from ..memory import lock, memory_of
from ..runners import compat
from ..runners.base import Prepared, Taps
from ..runners.cuda import capture
from ..runners.cuda.cudnn import without_cudnn
from ..runners.ranks import Ranks
from .drafting import longest_draft, make_drafters
from .output import Output, runs_users_code
from .planning import tally
from .planning.clock import Clock
from .planning.experience import Experience
from .planning.planner import Planner, bucket_lengths
from .planning.tuned import TunedPlanner
from .request import Request
from .rounds import rounds
from .sampler import Sampler
from .target import Target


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
    call, ranks = Prepared(model, config, kwargs), Ranks(model)
    sampler = _sampler(request, processors, config, ids.device, ranks)
    request.stats.verification = sampler.rule
    pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    padding = compat.pad_token(config) if pads else None
    rows = Rows(ids, request.stats, padding=padding, ends=config.eos_token_id, max_length=criteria.max_length)

    longest = ranks.agree_on(longest_draft(request))
    made = make_drafters(request, call, rows, sampler.draw, lambda: target.batch) if longest else []
    longest = longest if ranks.agree_on(bool(made)) else 0
    drafters = [Guarded(drafter, request.fall_back) for drafter in made if ranks.leads]
    meets_users_code = sampler.is_stateful or runs_users_code(criteria, request.streamer)
    limits = dict(longest=longest, max_length=rows.max_length)
    target: Target = Target(call, ids, request.config, _taps(made), meets_users_code=meets_users_code, **limits)
    output = Output(call, rows, criteria, request.streamer, ranks)
    clock = Clock(ids.device)
    is_compiled = compat.runs_compiled(*call)
    planner = _planner(request, call, rows, drafters, sampler, clock, bucket_lengths(longest) if is_compiled else [])

    sampler.noise.advance(rows.length)
    with contextlib.ExitStack() as ending:
        ending.callback(sampler.noise.give_back)
        ending.callback(lambda: target.close(rows.length - 1))  # after an exception, no draft token stays in the cache
        ending.enter_context(compat.room_for_more_graphs(is_compiled=is_compiled))
        for count, column in enumerate(rounds(target, drafters, planner, sampler, rows, ranks)):
            # The prompt is read as plain `generate` reads it. Compiled passes have few shapes, and keep cuDNN too.
            if not count and ids.is_cuda and not is_compiled:
                ending.enter_context(without_cudnn())
            with clock.paused():
                output.put(column)
        if sampler.do_sample and rows.length < rows.max_length and compat.samples_past_the_end(*call):
            sampler.noise.skip(rows.length, column.scores)  # so that the next call too has plain `generate`'s text
    tally.add_call(model, request.draft, planner.tallies)
    if target.fallback:
        request.fall_back(target.fallback)
    request.stats.runner = target.runner
    request.stats.fallback = ranks.agree_on(request.stats.fallback)
    return output.result(target.cache)


def _sampler(
    request: Request,
    processors: tf.LogitsProcessorList,
    config: tf.GenerationConfig,
    device: torch.device,
    ranks: Ranks,
) -> Sampler:
    draft = None if request.draft is None else compat.base_model(request.draft)
    graphs = memory_of(draft).draws if draft is not None and capture.is_on(compat.input_device(draft)) else None
    return Sampler(
        processors, bool(config.do_sample), rule_of(request.config), request.generator(device), ranks, graphs
    )


def _taps(drafters: Sequence[Drafter]) -> Taps:
    layers = tuple(sorted({tap for drafter in drafters for tap in drafter.taps}))
    arguments = {name: value for drafter in drafters for name, value in drafter.tap_arguments.items()}
    return Taps(layers, {"output_hidden_states": True} | arguments if layers else {})


def _planner(
    request: Request,
    call: Prepared,
    rows: Rows,
    drafters: Sequence[Guarded],
    sampler: Sampler,
    clock: Clock,
    lengths: Sequence[int],
) -> Planner:
    model = call.model
    if request.config.draft_length != "auto":
        return Planner(drafters, clock, request.stats, lengths)
    draws = (sampler.do_sample, sampler.ignores_draft)
    drafting = (request.early_exit, request.config.draft, bool(request.tokenizers))
    device = rows.ids.device
    machine = (
        device,
        model.dtype,
        request.config.fast_kernels,
        type(compat.cache_in(call.kwargs)),
        capture.is_on(device),
    )
    with lock():
        by_kind = memory_of(model).experience.setdefault(model if request.draft is None else request.draft, {})
        experience = by_kind.setdefault((len(rows.ids), draws, drafting, machine), Experience())
    options = dict(may_discard=sampler.ignores_draft, rows_run_ahead=not sampler.is_stateful)
    return TunedPlanner(drafters, clock, request.stats, lengths, experience=experience, **options)
