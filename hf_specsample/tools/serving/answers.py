"""What a route makes of a request: tasks for the worker, and a way to put their results into words."""

import abc
import json
import secrets
import time
from collections.abc import Iterable, Sequence
from typing import Any

from .errors import ApiError
from .fields import TextRequest
from .replies import Reply
from .served import Served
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
    """The part that chat completions and completions share."""

    tasks: Sequence[Reply]

    def __init__(self, served: Served, request: TextRequest, replies: Sequence[Reply], n: int, prefix: str) -> None:
        """There are `n` of the `replies` for each prompt."""
        self.tasks, self.is_streamed, self._n = replies, request.stream, n
        self._head = dict(id=new_id(prefix), created=int(time.time()), model=served.names[0])
        self._streams_usage = request.stream_options.include_usage

    def chunk(self, kind: str, *choices: Json) -> Json:
        return self._head | dict(object=kind, choices=choices) | (dict(usage=None) if self._streams_usage else {})

    def last_chunks(self, kind: str) -> list[Json | str]:
        return [self.with_usage(kind), "[DONE]"] if self._streams_usage else ["[DONE]"]

    def with_usage(self, kind: str, *choices: Json) -> Json:
        firsts = self.tasks[:: self._n]
        prompt, written = _total(firsts, "prompt"), _total(self.tasks, "tokens")
        usage = dict(
            prompt_tokens=prompt,
            completion_tokens=written,
            total_tokens=prompt + written,
            prompt_tokens_details=dict(cached_tokens=_total(firsts, "cached")),
            completion_tokens_details=dict(
                reasoning_tokens=_total(self.tasks, "reasoning"),
                accepted_prediction_tokens=_total(self.tasks, "repeated"),
                rejected_prediction_tokens=_total(self.tasks, "not_repeated"),
            ),
        )
        return self.chunk(kind, *choices) | dict(usage=usage)


def _total(replies: Sequence[Reply], count: str) -> int:
    return sum(getattr(reply.counts, count) for reply in replies)


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def as_event(data: Json | str) -> str:
    """A server-sent event, which is named if its data has a type."""
    if isinstance(data, str):
        return f"data: {data}\n\n"
    return (f"event: {data['type']}\n" if "type" in data else "") + f"data: {json.dumps(data)}\n\n"
