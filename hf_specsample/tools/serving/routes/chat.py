"""/v1/chat/completions"""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from openai.types.chat import ChatCompletionContentPartTextParam, ChatCompletionNamedToolChoiceParam
from openai.types.shared_params import (
    FunctionDefinition,
    ResponseFormatJSONObject,
    ResponseFormatJSONSchema,
    ResponseFormatText,
)
from pydantic import Field

from .. import fields
from ..answers import Choices, Json, new_id
from ..chats import prompt_for, template_values
from ..errors import ApiError
from ..formats import Format
from ..messages import Message
from ..parsing import CONTENT, REASONING, TOOL_CALLS, Delta
from ..plans import Plan
from ..replies import replies_to
from ..served import Served

_CHUNK = "chat.completion.chunk"


class Tool(fields.Fields):
    type: Literal["function"]
    function: FunctionDefinition


class Allowed(fields.Fields):
    mode: Literal["auto", "required"]
    tools: list[Tool]


class AllowedChoice(fields.Fields):
    type: Literal["allowed_tools"]
    allowed_tools: Allowed


class Prediction(fields.Fields):
    type: Literal["content"]
    content: str | list[ChatCompletionContentPartTextParam]

    def ids(self, served: Served) -> list[int]:
        text = self.content if isinstance(self.content, str) else "".join(part["text"] for part in self.content)
        return served.encode(text, "prediction", add_special_tokens=False)


class ChatRequest(fields.TextRequest):
    messages: Annotated[list[Message], fields.MESSAGES]
    max_completion_tokens: fields.Positive | None = None
    max_tokens: fields.Positive | None = None
    n: fields.Choices = 1
    logprobs: bool = False
    top_logprobs: fields.Alternatives = 0
    tools: list[Tool] = []
    tool_choice: (
        Literal["none", "auto", "required"]
        | Annotated[ChatCompletionNamedToolChoiceParam | AllowedChoice, Field(discriminator="type")]
    ) = "auto"
    parallel_tool_calls: bool = True
    response_format: Annotated[
        ResponseFormatText | ResponseFormatJSONObject | ResponseFormatJSONSchema, Field(discriminator="type")
    ] = {"type": "text"}
    prediction: Prediction | None = None
    reasoning_effort: str | None = None
    verbosity: Literal["medium"] = "medium"
    modalities: list[Literal["text"]] = []
    chat_template_kwargs: dict[str, Any] = {}

    def format(self) -> Format:
        functions, choice, wanted = [tool.function for tool in self.tools], self.tool_choice, self.response_format
        schema: Any = None if wanted["type"] == "text" else dict(type="object")
        if wanted["type"] == "json_schema":
            schema = wanted["json_schema"].get("schema", schema)
        if isinstance(choice, str):
            return Format(functions, choice, None, self.parallel_tool_calls, schema)
        if isinstance(choice, AllowedChoice):
            names = [tool.function["name"] for tool in choice.allowed_tools.tools]
            return Format(functions, choice.allowed_tools.mode, names, self.parallel_tool_calls, schema)
        return Format(functions, "required", [choice["function"]["name"]], False, schema)


class ChatAnswer(Choices):
    def __init__(self, served: Served, body: bytes) -> None:
        request = fields.parsed(ChatRequest, body)
        served.require(request.model)
        if request.top_logprobs and not request.logprobs:
            raise ApiError("top_logprobs", "it needs logprobs to be true")
        alternatives = request.top_logprobs if request.logprobs else None
        predicted = request.prediction.ids(served) if request.prediction else ()
        max_tokens = request.max_completion_tokens or request.max_tokens
        plan = Plan(served, request, max_tokens, request.n, alternatives, predicted)
        values = template_values(served, request.chat_template_kwargs, request.reasoning_effort, "reasoning_effort")
        prompt = prompt_for(served, request.messages, request.format(), values, "messages")
        super().__init__(served, request, replies_to(plan, prompt), request.n, "chatcmpl-")
        self._has_logprobs = request.logprobs
        self._deltas: list[list[Delta]] = [[] for _ in self.tasks]
        self._calls: list[list[Json]] = [[] for _ in self.tasks]

    def opening(self) -> Iterator[Json]:
        for index in range(len(self.tasks)):
            yield self._chunk(index, dict(role="assistant", content=""))

    def add(self, index: int, result: Delta | None) -> Iterator[Json]:
        if result is None:
            yield self._chunk(index, {}, finish_reason=self.tasks[index].finish_reason)
        elif result.kind == TOOL_CALLS:
            calls, function = self._calls[index], dict(name=result.name, arguments=result.text)
            calls.append(dict(id=new_id("call_"), type="function", function=function))
            yield self._chunk(index, dict(tool_calls=[calls[-1] | dict(index=len(calls) - 1)]))
        else:
            self._deltas[index].append(result)
            yield self._chunk(index, {result.kind: result.text}, logprobs=self._logprobs([result]))

    def closing(self) -> list[Json | str]:
        return self.last_chunks(_CHUNK)

    def whole(self) -> Json:
        return self.with_usage("chat.completion", *map(self._choice, range(len(self.tasks))))

    def _chunk(self, index: int, delta: Json, **others: Any) -> Json:
        return self.chunk(_CHUNK, dict(index=index, delta=delta, logprobs=None, finish_reason=None) | others)

    def _choice(self, index: int) -> Json:
        deltas, calls = self._deltas[index], self._calls[index]
        content, reasoning = ("".join(one.text for one in deltas if one.kind == kind) for kind in (CONTENT, REASONING))
        message: Json = dict(role="assistant", content=content or (None if calls else ""), refusal=None)
        message |= {name: value for name, value in ((REASONING, reasoning), (TOOL_CALLS, calls)) if value}
        reason = self.tasks[index].finish_reason
        return dict(index=index, message=message, logprobs=self._logprobs(deltas), finish_reason=reason)

    def _logprobs(self, deltas: list[Delta]) -> Json | None:
        entries = [entry for delta in deltas for entry in delta.logprobs]
        return dict(content=entries, refusal=None) if self._has_logprobs else None
