"""/v1/responses. Nothing is stored, so each request brings its whole conversation."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

from .. import fields
from ..answers import Answer, Json, new_id
from ..chats import prompt_for, template_values
from ..errors import ApiError
from ..formats import Format
from ..parsing import CONTENT, REASONING, TOOL_CALLS, Delta
from ..plans import Plan
from ..replies import Reply
from ..served import Served
from .response_fields import ResponseRequest

_ECHOED = {
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning", "store", "temperature"),
    *("text", "tool_choice", "tools", "top_logprobs", "top_p", "truncation", "background"),
}
# For each kind of delta: the type of its item, the start of that one's id, and the name of its events.
_KINDS = {
    CONTENT: ("message", "msg_", "output_text"),
    REASONING: ("reasoning", "rs_", "reasoning_text"),
    TOOL_CALLS: ("function_call", "fc_", "function_call_arguments"),
}


class ResponseAnswer(Answer):
    def __init__(self, served: Served, body: bytes) -> None:
        request = fields.parsed(ResponseRequest, body)
        served.require(request.model)
        has_logprobs = request.top_logprobs or "message.output_text.logprobs" in request.include
        plan = Plan(served, request, request.max_output_tokens, 1, request.top_logprobs if has_logprobs else None)
        values = template_values(served, request.chat_template_kwargs, request.reasoning.effort, "reasoning.effort")
        if not (messages := request.messages()):
            raise ApiError("input", "it has no message")
        form = Format(request, request.text.format, "text.format")
        self._reply = Reply(plan, prompt_for(served, messages, form, values, "input"), plan.seed)
        self.tasks, self.is_streamed = [self._reply], request.stream
        self._head = dict(id=new_id("resp_"), object="response", created_at=int(time.time()), model=served.names[0])
        self._head |= request.model_dump(include=_ECHOED) | dict(error=None, incomplete_details=None, usage=None)
        self._numbers = itertools.count()
        self._items: list[Json] = []  # those that are done
        self._deltas: list[Delta] = []  # of the open one
        self._id = ""

    def opening(self) -> Iterator[Json]:
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._head | dict(status="in_progress", output=[]))

    def add(self, index: int, result: Delta | None) -> Iterator[Json]:
        if result is None:
            if not self._deltas and not self._items:
                yield from self.add(index, Delta(CONTENT, ""))
            is_cut = self._reply.finish_reason == "length" and self._deltas[0].kind != TOOL_CALLS
            yield from self._close("incomplete" if is_cut else "completed")
            return
        if self._deltas and (result.kind != self._deltas[0].kind or result.kind == TOOL_CALLS):
            yield from self._close("completed")
        if not self._deltas:
            yield from self._open(result)
        self._deltas.append(result)
        logprobs = dict(logprobs=result.logprobs) if result.kind == CONTENT else {}
        yield self._in_item(f"{_KINDS[result.kind][2]}.delta", delta=result.text, **logprobs)

    def closing(self) -> Iterator[Json]:
        response = self.whole()
        yield self._event(response["status"], response=response)

    def failure(self, error: ApiError) -> Iterator[Json]:
        reason = dict(code="server_error" if error.status >= 500 else "invalid_prompt", message=str(error))
        yield self._event("failed", response=self._head | dict(status="failed", output=self._items, error=reason))

    def whole(self) -> Json:
        tokens = self._reply.tokens
        usage = dict(
            input_tokens=tokens["prompt"],
            input_tokens_details=dict(cached_tokens=tokens["cached"], cache_write_tokens=0),
            output_tokens=tokens["completion"],
            output_tokens_details=dict(reasoning_tokens=tokens["reasoning"]),
            total_tokens=tokens["prompt"] + tokens["completion"],
        )
        ending: Json = dict(status="completed", completed_at=int(time.time()))
        if self._reply.finish_reason == "length":
            ending = dict(status="incomplete", incomplete_details=dict(reason="max_output_tokens"))
        return self._head | ending | dict(output=self._items, usage=usage)

    def _open(self, first: Delta) -> Iterator[Json]:
        self._id = new_id(_KINDS[first.kind][1])
        empty = first._replace(text="", logprobs=[])
        item: Json = self._item(empty, "in_progress") | ({} if first.kind == TOOL_CALLS else dict(content=[]))
        yield self._event("output_item.added", output_index=len(self._items), item=item)
        if first.kind != TOOL_CALLS:
            yield self._in_item("content_part.added", part=_part(empty))

    def _close(self, status: str) -> Iterator[Json]:
        logprobs = [entry for delta in self._deltas for entry in delta.logprobs]
        whole = self._deltas[0]._replace(text="".join(delta.text for delta in self._deltas), logprobs=logprobs)
        done = f"{_KINDS[whole.kind][2]}.done"
        if whole.kind == TOOL_CALLS:
            yield self._in_item(done, arguments=whole.text, name=whole.name)
        else:
            yield self._in_item(done, text=whole.text, **dict(logprobs=logprobs) if whole.kind == CONTENT else {})
            yield self._in_item("content_part.done", part=_part(whole))
        item = self._item(whole, status)
        yield self._event("output_item.done", output_index=len(self._items), item=item)
        self._items.append(item)
        self._deltas = []

    def _item(self, whole: Delta, status: str) -> Json:
        item: Json = dict(id=self._id, type=_KINDS[whole.kind][0], status=status)
        if whole.kind == TOOL_CALLS:
            return item | dict(call_id=self._id.replace("fc_", "call_"), name=whole.name, arguments=whole.text)
        own: Json = dict(role="assistant") if whole.kind == CONTENT else dict(summary=[])
        return item | own | dict(content=[_part(whole)])

    def _in_item(self, name: str, /, **data: Any) -> Json:
        place = {} if name.startswith("function") else dict(content_index=0)
        return self._event(name, item_id=self._id, output_index=len(self._items), **place, **data)

    def _event(self, name: str, /, **data: Any) -> Json:
        return dict(type=f"response.{name}", sequence_number=next(self._numbers), **data)


def _part(whole: Delta) -> Json:
    part = dict(type=_KINDS[whole.kind][2], text=whole.text)
    return part | (dict(annotations=[], logprobs=whole.logprobs) if whole.kind == CONTENT else {})
