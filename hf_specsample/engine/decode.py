"""The decoding loop that stock `generate` is given: it puts the parts of a round together, and runs the rounds."""

import contextlib
import functools
from collections.abc import Generator, Iterator
from typing import Any

import torch
import transformers as tf
from torch import Tensor

from ..config import rule_of
from ..runners import compat
from ..runners.base import Prepared
from ..runners.cuda.cudnn import without_cudnn
from ..runners.ranks import Ranks
from ..runners.texts import host_mask
from ..sampling.noise import Randomness, SharedNoise
from .call_target import CallTarget
from .draft_inputs import earlier_texts, remember_texts
from .drafting import Drafting
from .output import Output, ending_of
from .request import Request
from .rounds import Rounds
from .rows import Rows
from .sampler import Sampler
from .walk import Column


def decode(
    request: Request, call: Prepared, ids: Tensor, processors: tf.LogitsProcessorList, criteria: tf.StoppingCriteriaList
) -> Any:
    """All but `request` is as stock `generate` has prepared it."""
    model, config, kwargs = call
    ranks, stats = Ranks(model), request.stats
    sampler = sampler_of(request, processors, config)
    mask = host_mask(kwargs.get(compat.mask_name(model)), len(ids))
    copies = config.num_return_sequences or 1
    rows = Rows(
        ids.tolist(),
        sampler,
        stats,
        masks=mask[:, mask.shape[1] - ids.shape[1] :] if mask.shape[1] >= ids.shape[1] else None,
        ending=ending_of(criteria, config),
        noise=SharedNoise(Randomness(request.generator(ids.device)), ids.shape[1]),
        earlier=functools.cache(functools.partial(earlier_texts, call, ids, mask)),
        predicted=request.predictions(len(ids) // copies, copies),
    )
    output = Output(call, criteria, request.streamer, ids.device, ranks)
    try:
        cache = run_call(request, call, {rows: output}, ids.device)
        if sampler.do_sample and rows.length < rows.ending.max_length and compat.samples_past_the_end(*call):
            rows.noise.skip(rows.length)  # so that the next call too has plain `generate`'s text
    finally:
        rows.noise.give_back()
    stats.new_tokens += rows.length - ids.shape[1]
    remember_texts(call, cache, rows)
    return output.result(rows, cache)


def sampler_of(request: Request, processors: tf.LogitsProcessorList, config: tf.GenerationConfig) -> Sampler:
    sampler = Sampler(processors, bool(config.do_sample), rule_of(request.config), Ranks(request.target))
    request.stats.verification = sampler.rule
    return sampler


def run_call(
    request: Request, call: Prepared, outputs: dict[Rows, Output], device: torch.device, *, isolates: bool = False
) -> Any:
    """Decode the batch that `call` is for, whose rows are those of `outputs`. Returns its cache.

    With `isolates`, a request fails alone, and nothing is raised for it.
    """
    replies = [reply for rows in outputs for reply in rows.replies]
    sampler, output = replies[0].rows.sampler, outputs[replies[0].rows]
    drafting = Drafting(request, call, len(replies), lambda: target.reader)
    meets_users_code = sampler.is_stateful or output.runs_users_code
    target: CallTarget = CallTarget(
        request, call, replies, device, drafting.taps, drafting.longest, meets_users_code=meets_users_code
    )
    is_compiled = compat.runs_compiled(*call)
    planner = drafting.planner(sampler, device, is_compiled=is_compiled)
    in_step = output.records or len(outputs) > 1
    rounds = Rounds(target, drafting.drafters, planner, request.stats, in_step=in_step, isolates=isolates)
    for rows in outputs:
        rounds.add(rows)
    avoids_cudnn = compat.input_device(call.model).type == "cuda" and not is_compiled  # which has few shapes
    columns = contextlib.closing(_after_the_prompt(rounds.to_the_end(), avoids_cudnn))
    with target.running(), compat.room_for_more_graphs(is_compiled=is_compiled), columns as committed:
        for column in committed:
            with planner.paused():
                outputs[column.rows].put(column)
    drafting.report(planner, target.fallback, target.runner)
    return target.cache


def _after_the_prompt(columns: Iterator[Column], avoids_cudnn: bool) -> Generator[Column, None, None]:
    """The prompt is read as plain `generate` reads it."""
    with contextlib.ExitStack() as ending:
        for count, column in enumerate(columns):
            if not count and avoids_cudnn:
                ending.enter_context(without_cudnn())
            yield column
