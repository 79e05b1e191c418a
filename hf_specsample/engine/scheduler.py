"""Many requests on one model: rows join as others end, and prompts are read in pieces between the rounds."""

import functools
import weakref
from collections.abc import Hashable, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers as tf

from ..runners import compat
from ..runners.base import Prepared
from ..runners.check import SelfCheck
from ..runners.cpu.swap import reading
from ..runners.prefixes import new_prefixes, prefixes_of
from ..runners.ranks import Ranks
from ..runners.reader import Reader
from ..runners.store import KVStore
from ..sampling.noise import Randomness, SharedNoise
from .call_target import choose_for_a_target
from .decode import run_call, sampler_of
from .drafting import Drafting
from .output import Output, ending_of
from .request import Request
from .rounds import Rounds
from .rows import Rows
from .sampler import Sampler
from .target import Target

_PIECE = {True: 1024, False: 2048}  # tokens of prompts between two rounds, on a CPU and elsewhere
_AWAITED_PIECES = 4  # in one of those, while clients wait for their next tokens
_RECENT_PROMPTS = 4  # that are kept after their replies, unless the prefix cache is on


class Job(NamedTuple):
    """One prompt, with what `generate` would have made for it alone."""

    ids: Sequence[int]
    processors: tf.LogitsProcessorList
    criteria: tf.StoppingCriteriaList
    config: tf.GenerationConfig
    seed: int
    streamer: Any = None  # it gets each new token, and is not ended
    predicted: Sequence[int] = ()  # what the reply is expected to repeat; drafted from if the request has `predicted`


class NeedsLockStep(Exception):
    """The target or its draft runs only on the stock runner."""


class Scheduler:
    """Call it from one thread, with gradients off and the kernels on."""

    def __init__(self, request: Request, job: Job, call: Prepared, height: int, length: int) -> None:
        """`job` and `call` are like those to come. It takes `height` rows, of up to `length` tokens each."""
        model, options, stats = call.model, request.config, request.stats
        self._request, self._call, self._height = request, call, height
        self._device = compat.input_device(model)
        self._samplers: MutableMapping[Hashable, Sampler] = weakref.WeakValueDictionary()
        self._outputs: dict[Rows, Output] = {}
        recent = _RECENT_PROMPTS if options.prefix_cache is None else 0
        self._drafting = drafting = Drafting(request, call, height, lambda: reader, recent)
        inputs = call.kwargs, np.ones((1, len(job.ids)), bool)
        store = functools.partial(KVStore, compat.cache_windows(compat.cache_in(call.kwargs)), height)
        runner, self._passed_over = choose_for_a_target(
            call, SelfCheck(call), lambda: inputs, store, options, drafting.taps, length, {}
        )
        if runner is None or any(drafter.needs_lock_step() for drafter in drafting.drafters):
            raise NeedsLockStep
        prefixes = new_prefixes(model, most_entries=recent) if recent else None
        reader: Reader = Reader(runner, prefixes_of(model) if options.prefix_cache else prefixes)
        self._target = Target(model, reader, drafting.taps, stats, drafting.longest)
        self._planner = drafting.planner(self._sampler(job), self._device)
        self._rounds = Rounds(self._target, drafting.drafters, self._planner, stats, isolates=True)

    @property
    def rows(self) -> int:
        """In flight."""
        return len(self._outputs)

    @property
    def has_room(self) -> bool:
        return self.rows < self._height

    @property
    def has_fallen_back(self) -> bool:
        """Whether something has ended drafting, or one drafter, for as long as it is open."""
        return bool(self._target.fallback) or any(drafter.has_failed for drafter in self._drafting.drafters)

    def cached_tokens(self, rows: Rows) -> int:
        """Those of their prompt that were not read."""
        return self._target.cached.get(rows.replies[0], 0)

    def add(self, job: Job) -> Rows:
        """To cancel it, call `fail` on the result."""
        rows = _rows_of(self._request, job, self._sampler(job), self._device)
        self._outputs[rows] = _output_of(job, self._call, self._device)
        self._rounds.add(rows)
        return rows

    def step(self, *, is_awaited: bool = False) -> list[Rows]:
        """A piece of the unread prompts, then a round. Returns those that have ended, each with its `error` or none.

        `is_awaited` says that each row has a client of its own, whom a long prompt must not hold up.
        """
        rounds, piece = self._rounds, _PIECE[self._device.type == "cpu"]
        rounds.let_go()
        if rounds.unread:
            short = [reply for reply in rounds.unread if is_awaited and reply.prompt <= piece]
            piece //= _AWAITED_PIECES if is_awaited and len(rounds.replies) > len(rounds.unread) else 1
            self._request.stats.rounds += 1
            with reading():
                self._put(rounds.read(piece, short))
        if len(rounds.replies) > len(rounds.unread):
            self._put(rounds.round())
        ended = [rows for rows in self._outputs if rows.done]
        for rows in ended:
            del self._outputs[rows]
            _count(self._request, rows)
        return ended

    def report(self) -> None:
        """Bring the request's stats up to date."""
        self._drafting.report(self._planner, self._target.fallback, self._target.reader.runner.name + self._passed_over)

    def _put(self, columns: Any) -> None:
        for column in columns:
            try:
                with self._planner.paused():
                    self._outputs[column.rows].put(column)
            except Exception as error:
                column.rows.fail(error)

    def _sampler(self, job: Job) -> Sampler:
        """Jobs with equal settings share one, and so are sampled together."""
        sampler = sampler_of(self._request, job.processors, job.config)
        if sampler.is_stateful:
            return sampler
        if not all(isinstance(value, int | float | None) for one in job.processors for value in vars(one).values()):
            return sampler
        settings: Any = tuple((type(one), *vars(one).items()) for one in job.processors)
        return self._samplers.setdefault((sampler.do_sample, settings), sampler)


def run_padded(request: Request, call: Prepared, jobs: Sequence[Job], padded: torch.Tensor) -> list[Rows]:
    """In lock-step, for `NeedsLockStep`. `call` is for `padded`, the jobs' prompts with padding on the left."""
    outputs = {}
    for job, ids in zip(jobs, padded.tolist(), strict=True):
        sampler = sampler_of(request, job.processors, job.config)
        rows = _rows_of(request, job._replace(ids=ids), sampler, padded.device, len(ids) - len(job.ids))
        outputs[rows] = _output_of(job, call, padded.device)
    run_call(request, call, outputs, padded.device, isolates=True)
    for rows in outputs:
        _count(request, rows)
    return list(outputs)


def _rows_of(request: Request, job: Job, sampler: Sampler, device: torch.device, hidden: int = 0) -> Rows:
    return Rows(
        [job.ids],
        sampler,
        request.stats,
        masks=np.arange(len(job.ids))[None] >= hidden,
        ending=ending_of(job.criteria, job.config, hidden),
        noise=SharedNoise(Randomness(torch.Generator(device).manual_seed(job.seed)), len(job.ids)),
        hidden=hidden,
        predicted=[job.predicted],
    )


def _output_of(job: Job, call: Prepared, device: torch.device) -> Output:
    return Output(call._replace(config=job.config), job.criteria, job.streamer, device, Ranks(call.model))


def _count(request: Request, rows: Rows) -> None:
    request.stats.new_tokens = max(request.stats.new_tokens, len(rows.new_tokens()[0]))
