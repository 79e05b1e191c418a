"""`generate_batch`: any number of prompts, each answered as if it were alone."""

import contextlib
import operator
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers as tf

from ..config import is_count
from ..engine.rows import Rows
from ..engine.scheduler import Job, NeedsLockStep, Scheduler, run_padded
from ..memory import memory_of
from ..notices import log, warn_once
from ..runners import compat
from ..runners.base import Prepared
from . import routing
from .arguments import take_request
from .call import Call, take_stop_strings
from .dispatch import inside_generate
from .entry import attached_to, require_generate
from .jobs import BadPrompt, ignores_padding, rows_that_fit, with_job, working

Outcome = tuple[int, list[int] | Exception]  # a prompt's place, and its reply or why it has none

_NOT_FOR_BATCHES = ("streamer", "input_ids", "attention_mask", "inputs_embeds", "adapter_names", *compat.CACHE_NAMES)
_RECORDS = ("return_dict_in_generate", "output_scores", "output_logits", "output_hidden_states", "output_attentions")
_USERS_CODE = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn")


def generate_batch(
    model: torch.nn.Module,
    inputs: Sequence[Sequence[int]],
    generation_config: tf.GenerationConfig | None = None,
    *,
    max_batch_size: int | None = None,
    progress_bar: bool = True,
    **kwargs: Any,
) -> dict[str, Any]:
    """A reply to each of `inputs`, which are lists of token ids. `kwargs` are those of `generate`.

    Returns transformers' `GenerationOutput` for each, in order. A prompt that cannot be answered, as one that is too
    long, gets an `error` there. A reply depends on the seed and on its place in `inputs`, not on the other prompts.

    Args:
        max_batch_size: The most rows at a time. By default, as many as fit in memory and pay.
    """
    kwargs |= {} if generation_config is None else {"generation_config": generation_config}
    answers = Answers(model, max_batch_size, kwargs)
    prompts = [ids for place, given in enumerate(inputs) for ids in [_as_ids(place, given)] * answers.copies]
    answers.expect(len(prompts) // answers.copies)
    results: dict[str, Any] = dict.fromkeys(f"req_{place}" for place in range(len(prompts)))
    with tf.logging.tqdm(total=len(prompts), unit="prompt", disable=not progress_bar) as progress:
        for place, reply in answers.to(dict(enumerate(prompts))):
            results[f"req_{place}"] = compat.batch_output(f"req_{place}", prompts[place], reply)
            progress.update()
    if failed := [result for result in results.values() if result.error]:
        warn_once(
            answers.model, f"hf_specsample: a prompt has no reply, as {failed[0].error}; see each result's `error`."
        )
    return results


class Answers:
    """The settings of one run over many prompts. Raises for bad ones, before any work is done."""

    def __init__(self, model: Any, max_batch_size: int | None, kwargs: dict[str, Any]) -> None:
        self._wrapper, self._stock = model, require_generate(model)
        call = Call(model, self._stock, (), kwargs)
        _require_fit(call, max_batch_size)
        self._predicted: list[list[int]] | None = None  # by place
        self.model, self.copies = call.base, call.take("num_return_sequences") or 1
        if "num_return_sequences" in call.kwargs:  # it overrides the model's own, and must be a number
            call.kwargs["num_return_sequences"] = 1
        for name in _RECORDS:
            call.take(name)
        request = take_request(call, attached_to(model) or {})
        # Under the other rules, a row's random numbers go by its drafts, and those by its neighbours.
        config = replace(request.config, verification=request.config.verification or "coupled")
        self._request = replace(request, config=config)
        self._has_users_code = any(call.kwargs.get(name) for name in _USERS_CODE)
        if self._has_users_code and max_batch_size != 1:
            warn_once(
                self.model, "hf_specsample answers one prompt at a time, as your processor or criterion may keep state."
            )
        self._most_rows = 1 if self._has_users_code else max_batch_size
        take_stop_strings(call)
        self._kwargs = call.kwargs
        self._seed = request.config.seed
        if self._seed is None:
            self._seed = int(torch.randint(2**62, (), device="cpu")) if call.setting("do_sample") else 0

    def expect(self, prompts: int) -> None:
        """Share `predicted_ids` out among the places of so many `prompts`."""
        self._predicted = self._request.predictions(prompts, self.copies)

    def to(self, prompts: Mapping[int, Sequence[int]]) -> Iterator[Outcome]:
        """Yields each as it ends. The keys of `prompts` are their places."""
        request, waiting = self._request, deque(sorted(prompts, key=lambda place: len(prompts[place]), reverse=True))
        while waiting and isinstance(longest := self._job(waiting[0], prompts), Exception):
            yield waiting.popleft(), longest
        if not waiting:
            return
        assert isinstance(longest, Job)
        length = min(longest.config.max_length, compat.context_size(self.model) or longest.config.max_length)
        height = min(self._most_rows or rows_that_fit(request, length), len(waiting))

        def scheduler(job: Job, call: Prepared) -> Scheduler:
            return Scheduler(request, job, call, height, length)

        opened = None
        if not self._has_users_code:  # which may change the model, so each prompt then gets a call of its own
            with contextlib.suppress(NeedsLockStep), working(self._request):
                opened = with_job(self._stock, self.model, longest.ids, 0, scheduler, **self._kwargs)
        if opened is None:
            yield from self._in_padded_batches(waiting if height > 1 else deque(sorted(waiting)), prompts, height)
        else:
            yield from self._scheduled(opened, deque(sorted(waiting)), prompts)
        memory_of(self.model).stats = request.stats

    def _scheduled(self, scheduler: Scheduler, waiting: deque[int], prompts: Mapping[int, Any]) -> Iterator[Outcome]:
        places: dict[Rows, int] = {}
        while waiting or places:
            ended: list[Outcome] = []
            with working(self._request):
                while not ended:
                    while waiting and scheduler.has_room:
                        if isinstance(job := self._job(place := waiting.popleft(), prompts), Exception):
                            ended.append((place, job))
                        else:
                            places[scheduler.add(job)] = place
                    ended += [(places.pop(rows), _reply(rows)) for rows in scheduler.step()]
            yield from ended
        scheduler.report()

    def _in_padded_batches(self, waiting: deque[int], prompts: Mapping[int, Any], height: int) -> Iterator[Outcome]:
        """`waiting` is sorted by length, so that there is little padding."""
        context = min([compat.context_size(self.model) or np.inf, *compat.rope_switches(self.model)])
        if not ignores_padding(self._wrapper, trust_hooks=self._request.config.trust_hooks):
            height = 1

        def fits(job: Job, beside: Job) -> bool:
            """Near its context, a model would treat a row by how long its neighbours are."""
            return job.config.max_length + len(beside.ids) - len(job.ids) < context

        while waiting:
            jobs: dict[int, Job] = {}
            while waiting and len(jobs) < height:
                if isinstance(job := self._job(waiting[0], prompts), Exception):
                    yield waiting.popleft(), job
                elif not jobs or fits(job, next(iter(jobs.values()))):
                    jobs[waiting.popleft()] = job
                else:
                    break
            yield from zip(jobs, map(_reply, self._padded(list(jobs.values()))) if jobs else (), strict=True)

    def _padded(self, jobs: list[Job]) -> list[Rows]:
        width, device = len(jobs[0].ids), compat.input_device(self.model)
        ids = torch.tensor([[0] * (width - len(job.ids)) + list(job.ids) for job in jobs], device=device)
        mask = torch.tensor([[0] * (width - len(job.ids)) + [1] * len(job.ids) for job in jobs], device=device)

        def decode(call: Prepared, ids: torch.Tensor, *_: Any) -> list[Rows]:
            return run_padded(self._request, call, jobs, ids)

        # Under a `max_length`, the shortest prompt has the most to add, and a static cache must have room for that.
        length = jobs[-1].config.max_length + width - len(jobs[-1].ids)
        kwargs = self._kwargs | ({"max_length": length} if length > jobs[0].config.max_length else {})
        with working(self._request):
            return inside_generate(self._stock, decode, input_ids=ids, attention_mask=mask, **kwargs)

    def _job(self, place: int, prompts: Mapping[int, Sequence[int]]) -> Job | Exception:
        seed = int(np.random.SeedSequence([self._seed or 0, place]).generate_state(1, np.uint64)[0])
        try:
            job = with_job(self._stock, self.model, prompts[place], seed, lambda job, _: job, **self._kwargs)
        except BadPrompt as error:
            return error
        return job if self._predicted is None else job._replace(predicted=self._predicted[place])


def _require_fit(call: Call, max_batch_size: Any) -> None:
    if max_batch_size is not None and not (is_count(max_batch_size) and max_batch_size):
        raise ValueError(f"max_batch_size must be None or a positive integer, not {max_batch_size!r}")
    if call.base.config.is_encoder_decoder:
        raise ValueError("generate_batch is for decoder-only models; for this one, give generate a padded batch")
    for name, value in call.kwargs.items():
        is_input = torch.is_tensor(value) and name != "predicted_ids"
        if value is not None and (name in _NOT_FOR_BATCHES or (name in _RECORDS and value) or is_input):
            raise ValueError(f"generate_batch does not take {name}; use generate for that")
    if reason := routing.why_untouched(call) or routing.why_without_draft(call):
        raise ValueError(f"generate_batch cannot run this call: {reason}")


def _as_ids(place: int, given: Any) -> list[int]:
    try:
        return list(map(operator.index, given))
    except TypeError:
        raise TypeError(f"inputs[{place}] must be a list of token ids, such as tokenizer(text).input_ids") from None


def _reply(rows: Rows) -> list[int] | Exception:
    if rows.error is not None:
        log.info("a prompt failed", exc_info=rows.error)
    return rows.error or rows.new_tokens()[0]
