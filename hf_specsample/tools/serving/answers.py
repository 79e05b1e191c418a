"""What a route makes of a request: tasks for the worker, and a way to put their results into words."""

import abc
import json
import secrets
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from .errors import ApiError
from .parsing import Delta
from .plans import Plan
from .replies import Prompt, Reply
from .tasks import Task

Json = dict[str, Any]


class Answer(abc.ABC):
    """It is shown every result, streamed or not, so both ways say the same."""

    tasks: Sequence[Task]
    is_streamed: bool

    def opening(self) -> Iterable[Json]:
        return ()

    @abc.abstractmethod
    def add(self, index: int, result: Any) -> Iterable[Json]:
        """The events for a result of the task at `index`. None is its end."""

    def closing(self) -> Iterable[Json | str]:
        return ()

    @abc.abstractmethod
    def whole(self) -> Json | str:
        """The body of an answer that is not streamed."""

    def failure(self, error: ApiError) -> Iterable[Json | str]:
        return [error.body(), "[DONE]"]


class Choices(Answer):
    """Chat completions and completions. A chunk of a stream is a body whose one choice has only the latest delta."""

    def __init__(self, plan: Plan, prompts: Sequence[Prompt], prefix: str, kind: str) -> None:
        """`prefix` begins its id, and `kind` is its `object`."""
        self.tasks: Sequence[Reply] = [Reply(plan, prompt, seed) for prompt in prompts for seed in plan.seeds()]
        self.is_streamed, self._plan = plan.request.stream, plan
        self._deltas: list[list[Delta]] = [[] for _ in self.tasks]
        self._head = dict(id=new_id(prefix), object=kind, created=int(time.time()), model=plan.served.names[0])
        if plan.request.stream_options.include_usage:
            self._head["usage"] = None

    @abc.abstractmethod
    def _fields(self, index: int, deltas: list[Delta]) -> Json:
        """Those of a choice that hold its `deltas`, with their `logprobs`."""

    def opening(self) -> Iterator[Json]:
        """What a route has put before the replies."""
        for index, deltas in enumerate(self._deltas):
            if deltas:
                yield self._head | dict(choices=[self._choice(index, deltas, is_last=False)])

    def add(self, index: int, result: Delta | None) -> Iterator[Json]:
        deltas = [] if result is None else [result]
        self._deltas[index] += deltas
        yield self._head | dict(choices=[self._choice(index, deltas, is_last=result is None)])

    def closing(self) -> Iterator[Json | str]:
        if "usage" in self._head:
            yield self._head | dict(choices=[], usage=self._usage())
        yield "[DONE]"

    def whole(self) -> Json:
        choices = [self._choice(index, deltas, is_last=True) for index, deltas in enumerate(self._deltas)]
        return self._head | dict(choices=choices, usage=self._usage())

    def _choice(self, index: int, deltas: list[Delta], *, is_last: bool) -> Json:
        reason = self.tasks[index].finish_reason if is_last else None
        choice = dict(index=index, **self._fields(index, deltas), finish_reason=reason)
        return choice | dict(logprobs=None) if self._plan.alternatives is None else choice

    def _usage(self) -> Json:
        written = sum((reply.tokens for reply in self.tasks), Counter[str]())
        read = sum((reply.tokens for reply in self.tasks[:: self._plan.choices]), Counter[str]())  # each prompt once
        details = ("reasoning", "accepted_prediction", "rejected_prediction")
        return dict(
            prompt_tokens=read["prompt"],
            completion_tokens=written["completion"],
            total_tokens=read["prompt"] + written["completion"],
            prompt_tokens_details=dict(cached_tokens=read["cached"]),
            completion_tokens_details={f"{kind}_tokens": written[kind] for kind in details},
        )


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def as_event(data: Json | str) -> str:
    """A server-sent event, which is named if its data has a type."""
    if isinstance(data, str):
        return f"data: {data}\n\n"
    return (f"event: {data['type']}\n" if "type" in data else "") + f"data: {json.dumps(data)}\n\n"
