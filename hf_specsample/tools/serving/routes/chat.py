"""/v1/chat/completions"""

from typing import Annotated, Literal

from openai.types.chat import ChatCompletionContentPartTextParam, ChatCompletionNamedToolChoiceParam
from openai.types.shared_params import ResponseFormatJSONObject, ResponseFormatJSONSchema, ResponseFormatText
from pydantic import BeforeValidator, Field

from .. import fields
from ..answers import Choices, Json, new_id
from ..chats import prompt_for, template_values
from ..errors import ApiError
from ..formats import Format
from ..messages import Message
from ..parsing import CONTENT, TOOL_CALLS, Delta
from ..plans import Plan
from ..served import Served


class Tool(fields.Fields):
    type: Literal["function"]
    function: fields.Definition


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


class ChatRequest(fields.Conversation):
    messages: Annotated[list[Message], fields.MESSAGES]
    max_completion_tokens: fields.Positive | None = None
    max_tokens: fields.Positive | None = None
    n: fields.Choices = 1
    logprobs: bool = False
    tools: list[Tool] = []
    tool_choice: (
        Literal["none", "auto", "required"]
        | Annotated[ChatCompletionNamedToolChoiceParam | AllowedChoice, Field(discriminator="type")]
    ) = "auto"
    response_format: Annotated[
        ResponseFormatText | ResponseFormatJSONObject | ResponseFormatJSONSchema,
        Field(discriminator="type"),
        BeforeValidator(fields.without_nulls),
    ] = {"type": "text"}
    prediction: Prediction | None = None
    reasoning_effort: str | None = None
    verbosity: Literal["medium"] = "medium"
    modalities: list[Literal["text"]] = []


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
        form = Format(request, request.response_format, "response_format")
        values = template_values(served, request.chat_template_kwargs, request.reasoning_effort, "reasoning_effort")
        messages = {f"messages[{index}]": message for index, message in enumerate(request.messages)}
        prompt = prompt_for(served, messages, form, values, "messages")
        super().__init__(plan, [prompt], "chatcmpl-", "chat.completion.chunk" if request.stream else "chat.completion")
        self._deltas = [[Delta("role", "assistant"), Delta(CONTENT, "")] for _ in self.tasks]

    def _fields(self, index: int, deltas: list[Delta]) -> Json:
        kinds = dict.fromkeys(delta.kind for delta in deltas)
        message: Json = {kind: "".join(delta.text for delta in deltas if delta.kind == kind) for kind in kinds}
        logprobs = dict(content=[entry for delta in deltas for entry in delta.logprobs], refusal=None)
        if calls := [_call(delta) for delta in deltas if delta.kind == TOOL_CALLS]:
            message |= dict(content=message.get(CONTENT) or None, tool_calls=calls)
        if not self.is_streamed:
            return dict(message=message | dict(refusal=None), logprobs=logprobs)
        if calls:
            calls[0]["index"] = sum(delta.kind == TOOL_CALLS for delta in self._deltas[index]) - 1
        return dict(delta=message, logprobs=logprobs)


def _call(delta: Delta) -> Json:
    return dict(id=new_id("call_"), type="function", function=dict(name=delta.name, arguments=delta.text))
