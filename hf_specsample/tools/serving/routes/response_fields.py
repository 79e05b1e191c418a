"""A request to /v1/responses, and the same as a chat."""

from typing import Annotated, Any, Literal

from openai.types.responses import ResponseFormatTextJSONSchemaConfigParam, ToolChoiceFunctionParam
from openai.types.shared_params import ResponseFormatJSONObject, ResponseFormatText
from pydantic import BeforeValidator, Field

from .. import fields
from ..messages import Echoed, Function, Link, Medium, Message, ToolCall


class TextPart(Echoed):
    type: Literal["input_text", "output_text", "reasoning_text", "text"]
    text: str


class ImagePart(fields.Fields):
    type: Literal["input_image"]
    image_url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"


Content = str | list[Annotated[TextPart | ImagePart, Field(discriminator="type")]]


class MessageItem(Echoed):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class CallItem(Echoed):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class OutputItem(Echoed):
    type: Literal["function_call_output"]
    call_id: str
    output: Content


class ReasoningItem(Echoed):
    type: Literal["reasoning"]
    content: list[TextPart] = []


Item = Annotated[
    MessageItem | CallItem | OutputItem | ReasoningItem,
    Field(discriminator="type"),
    BeforeValidator(lambda item: dict(type="message") | item if isinstance(item, dict) else item),
]


class Tool(fields.Definition):
    type: Literal["function"]
    defer_loading: Literal[False] = False


class AllowedChoice(fields.Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[ToolChoiceFunctionParam]


class Text(fields.Fields):
    format: Annotated[
        ResponseFormatText | ResponseFormatJSONObject | ResponseFormatTextJSONSchemaConfigParam,
        Field(discriminator="type"),
        BeforeValidator(fields.without_nulls),
    ] = {"type": "text"}
    verbosity: Literal["medium"] = "medium"


class Reasoning(fields.Fields):
    effort: str | None = None
    summary: Literal["auto"] | None = None  # it gets the whole reasoning


class ResponseRequest(fields.Conversation):
    input: str | Annotated[list[Item], fields.MESSAGES]
    instructions: str | None = None
    max_output_tokens: fields.Positive | None = None
    tools: list[Tool] = []
    tool_choice: (
        Literal["none", "auto", "required"]
        | Annotated[ToolChoiceFunctionParam | AllowedChoice, Field(discriminator="type")]
    ) = "auto"
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    # Reasoning needs no encryption to be sent back: a reasoning item holds its text.
    include: list[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] = []
    truncation: Literal["disabled"] = "disabled"
    background: Literal[False] = False

    def messages(self) -> dict[str, Message]:
        """By the field at which each begins. The reasoning, text and calls of one turn make one message."""
        messages = {"instructions": Message(role="system", content=self.instructions)} if self.instructions else {}
        if isinstance(self.input, str):
            return messages | {"input": Message(role="user", content=self.input)}
        reasoning = latest = None
        for index, item in enumerate(self.input):
            if isinstance(item, ReasoningItem):
                reasoning = "".join(part.text for part in item.content) or None
                continue
            if not isinstance(item, CallItem) or reasoning or latest is None or latest.role != "assistant":
                latest = messages[f"input[{index}]"] = _message(item, reasoning)
            if isinstance(item, CallItem):
                function = Function(name=item.name, arguments=item.arguments)
                latest.tool_calls.append(ToolCall(id=item.call_id, function=function))
            reasoning = None
        return messages


def _message(item: MessageItem | CallItem | OutputItem, reasoning: str | None) -> Message:
    if isinstance(item, OutputItem):
        return Message(role="tool", content=_content(item.output), tool_call_id=item.call_id)
    if isinstance(item, CallItem):
        return Message(role="assistant", reasoning_content=reasoning)
    own = reasoning if item.role == "assistant" else None
    return Message(role=item.role, content=_content(item.content), reasoning_content=own)


def _content(content: Content) -> Any:
    return content if isinstance(content, str) else list(map(_part, content))


def _part(part: TextPart | ImagePart) -> Any:
    if isinstance(part, TextPart):
        return dict(type="text", text=part.text)
    return Medium(type="image_url", image_url=Link(url=part.image_url, detail=part.detail))
