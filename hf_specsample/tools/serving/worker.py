"""The one thread that runs the model. Replies share a scheduler's passes; what it cannot take runs alone."""

import asyncio
import contextlib
import functools
import logging
import queue
import time
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace
from typing import Any, TypeGuard

import torch
import transformers as tf

from ... import notices
from ...config import options_in
from ...engine.drafting import make_copy_now
from ...engine.rows import Rows
from ...engine.scheduler import Job, NeedsLockStep, Scheduler
from ...plugin import routing
from ...plugin.arguments import take_request
from ...plugin.call import Call
from ...plugin.entry import attached_to
from ...plugin.jobs import rows_that_fit, with_job, working
from ...runners import compat
from ...runners.base import Prepared
from ..text.escaping import one_line
from .errors import ApiError
from .metrics import Metrics
from .plans import PLAIN
from .replies import Reply
from .tasks import Task

log = logging.getLogger("hf_specsample.serving")

_USUAL_REPLY = 768  # tokens; memory is planned for rows of their prompt and no more than this
_SHORTEST_PLAN = 1024
_WARM_UP_PROMPT = 64  # long enough for the kernels that read prompts
_WARM_UP: dict[str, Any] = dict(PLAIN, max_new_tokens=8, eos_token_id=None, do_sample=False)
_LEFT = Exception("its reply is over")


class Worker:
    """Other threads call only `results` and `stop`."""

    def __init__(self, model: Any, drafting: dict[str, Any], most_rows: int | None = None) -> None:
        """`drafting` holds the arguments of `generate` that choose the draft and the options."""
        self.metrics = Metrics(running=lambda: len(self._running), waiting=lambda: len(self._waiting))
        self._model, self._base = model, compat.base_model(model)
        self._device = compat.input_device(self._base)
        self._options = options_in(drafting["speculative_config"])
        # Under the other rules, a row's random numbers go by its drafts, and those by its neighbours.
        self._options.setdefault("verification", "coupled")
        self._drafting = drafting
        call = Call(model, model.generate, (), drafting | PLAIN | dict(speculative_config=self._options))
        self._request = replace(take_request(call, attached_to(model)), predicted=[])  # each job brings its own
        self._cleared = {name: None for name, value in call.kwargs.items() if value is None}  # of the model's config
        self._shares = not self._base.config.is_encoder_decoder and not routing.why_without_draft(call)
        self._longest = min([compat.context_size(self._base) or 2**31, *compat.rope_switches(self._base)])
        self._inbox: queue.SimpleQueue[Sequence[Task] | None] = queue.SimpleQueue()
        self._waiting: deque[Task] = deque()
        self._running: dict[Rows, Reply] = {}
        self._scheduler: Scheduler | None = None
        self._planned = 0  # the length of the rows that the scheduler's store may have room for
        self._is_stopped = False
        self._height_for = functools.cache(lambda length: most_rows or rows_that_fit(self._request, length))

    async def results(self, tasks: Sequence[Task]) -> AsyncGenerator[tuple[int, Any], None]:
        """What each task sends, with its index, and None as it ends. To stop reading cancels them all."""
        loop, sent = asyncio.get_running_loop(), asyncio.Queue[tuple[int, Any]]()

        def send(index: int, result: Any) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(sent.put_nowait, (index, result))

        for index, task in enumerate(tasks):
            task.send = functools.partial(send, index)
        self._inbox.put(tasks)
        left = len(tasks)
        try:
            while left:
                index, result = await sent.get()
                if isinstance(result, Exception):
                    raise result
                left -= result is None
                yield index, result
        finally:
            for task in tasks:
                task.is_cancelled = True

    def stop(self) -> None:
        self._inbox.put(None)

    def warm_up(self) -> None:
        """Spare the first request the one-off costs, such as compiling the kernels."""
        make_copy_now(self._request)
        if self._base.config.is_encoder_decoder:
            return
        ids = torch.arange(min(_WARM_UP_PROMPT, self._longest // 2))[None]
        options = dict(draft_length=3, prefix_cache=False)  # a tuned length might not run the draft at all
        self._generate(dict(input_ids=ids, attention_mask=torch.ones_like(ids)), options, **_WARM_UP)
        if self._shares:
            with working(self._request):
                self._open(min(_SHORTEST_PLAN, self._longest))

    def run(self) -> None:
        """Until `stop`."""
        while self._receive():
            if self._next_runs_alone:
                self._run_alone(self._waiting.popleft())
            with working(self._request):
                while self._share_a_step() and self._receive() and not self._next_runs_alone:
                    pass

    @property
    def _next_runs_alone(self) -> bool:
        return bool(self._waiting) and not self._may_share(self._waiting[0])

    def _receive(self) -> bool:
        """Waits if there is nothing to do. False once it has been stopped."""
        while not self._is_stopped and not (self._is_busy and self._inbox.empty()):
            tasks = self._inbox.get()
            self._is_stopped = tasks is None
            self._waiting += tasks or ()
        if any(task.is_cancelled for task in self._waiting):
            self._waiting = deque(task for task in self._waiting if not task.is_cancelled)
        return not self._is_stopped

    @property
    def _is_busy(self) -> bool:
        return bool(self._waiting or (self._scheduler and self._scheduler.rows))

    def _may_share(self, task: Task) -> TypeGuard[Reply]:
        if not (self._shares and isinstance(task, Reply)):
            return False
        return not (task.prompt.media or task.options) and task.max_length <= self._longest

    def _run_alone(self, task: Task) -> None:
        try:
            task.run_alone(self._generate)
        except Exception as error:
            self._end(task, error)
        else:
            self._end(task)

    def _generate(self, inputs: dict[str, Any], options: dict[str, Any], **settings: Any) -> Any:
        placed = tf.BatchFeature(inputs).to(device=self._device, dtype=self._base.dtype)
        settings |= self._drafting | dict(speculative_config=self._options | options)
        return self._model.generate(**placed, **settings)

    def _share_a_step(self) -> bool:
        """Whether there is more to do."""
        while self._waiting and self._may_share(task := self._waiting[0]) and self._admit(task):
            self._waiting.popleft()
        if (scheduler := self._scheduler) is None or not scheduler.rows:
            return False
        try:
            scheduler.step(is_awaited=True)
        except Exception as error:  # in a pass, which is no one row's fault; the store is not to be trusted
            self._scheduler = None
            failure = RuntimeError(f"a pass failed with {error!r}")  # even a ValueError is no client's fault
            failure.__cause__ = error
            for rows in self._running:
                rows.fail(failure)
        for rows, reply in list(self._running.items()):
            if rows.done or reply.is_over:
                reply.tokens["cached"] = scheduler.cached_tokens(rows)
                self._end(self._running.pop(rows), rows.error)
                rows.fail(_LEFT)
        return self._is_busy

    def _admit(self, reply: Reply) -> bool:
        """False if it must wait."""
        expected = min(reply.max_length, len(reply.prompt.ids) + _USUAL_REPLY)
        length = min(max(1 << (expected - 1).bit_length(), _SHORTEST_PLAN), self._longest)
        try:
            scheduler = self._scheduler
            if scheduler is None or (not scheduler.rows and (length != self._planned or scheduler.has_fallen_back)):
                scheduler = self._open(length)
            if scheduler is None or not self._has_room(scheduler, max(length, self._planned)):
                return False
            self._planned = max(length, self._planned)
            job = self._with_job(reply.prompt.ids, reply.seed, lambda job, _: job, reply.settings)
            self._running[scheduler.add(job._replace(streamer=reply, predicted=reply.predicted))] = reply
        except Exception as error:
            self._end(reply, error)
        return True

    def _has_room(self, scheduler: Scheduler, length: int) -> bool:
        """A longer row lengthens all of the store's. Only on a CPU do the unused ones take no memory."""
        height = self._height_for(length)
        fits = self._device.type == "cpu" or height >= self._height_for(self._planned)
        return fits and scheduler.has_room and scheduler.rows < height

    def _open(self, length: int) -> Scheduler | None:
        """A store never shrinks, and a drafter that has failed stays out, so an idle scheduler is replaced."""

        def scheduler(job: Job, call: Prepared) -> Scheduler:
            return Scheduler(self._request, job, call, self._height_for(length), self._longest)

        self._scheduler, self._planned = None, length
        try:
            self._scheduler = self._with_job([0], 0, scheduler, _WARM_UP)
        except NeedsLockStep:
            self._shares = False
            log.info("The target or its draft cannot share passes, so requests will run one at a time.")
        return self._scheduler

    def _with_job(self, ids: list[int], seed: int, then: Any, settings: dict[str, Any]) -> Any:
        return with_job(self._model.generate, self._base, ids, seed, then, **self._cleared | settings)

    def _end(self, task: Task, error: Exception | None = None) -> None:
        try:
            if error is None:
                task.finish()
        except Exception as late:
            error = late
        if error is not None:
            notices.log.info("a request failed", exc_info=error)
        ending = "; the client hung up" if task.is_cancelled else "" if error is None else f"; it failed: {error!r}"
        log.info("%s", one_line(f"Reply in {time.perf_counter() - task.began:.2f} s: {task}{ending}"))
        if isinstance(task, Reply):
            self.metrics.count(task.tokens)
        # transformers raises a ValueError for inputs or settings that do not go together.
        task.send(ApiError(None, str(error)) if isinstance(error, ValueError) else error and ApiError.of(error))
