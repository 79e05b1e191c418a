"""OpenAI's chat messages, and the same as a chat template takes them."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import pydantic
from openai.types.chat import ChatCompletionContentPartRefusalParam, ChatCompletionContentPartTextParam
from openai.types.chat.chat_completion_content_part_input_audio_param import InputAudio

from .errors import ApiError
from .fields import Fields
from .grammars import CALL, END_OF_CALL
from .media import Media, content_of
from .served import Served

_PROCESSORS = dict(image="image_processor", video="video_processor", audio="feature_extractor")


class Link(Fields):
    url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"


class Medium(Fields):
    """It holds the one field that its `type` names."""

    type: Literal["image_url", "video_url", "audio_url", "input_audio"]
    image_url: Link | str | None = None
    video_url: Link | None = None
    audio_url: Link | None = None
    input_audio: InputAudio | None = None


class Echoed(Fields):
    """Clients send a reply back as they got it, with fields of their own."""

    model_config = pydantic.ConfigDict(extra="ignore")


class Function(Echoed):
    name: str
    arguments: str | dict[str, Any]


class ToolCall(Echoed):
    id: str = ""
    type: Literal["function"] = "function"
    function: Function


Part = Annotated[
    ChatCompletionContentPartTextParam | ChatCompletionContentPartRefusalParam | Medium,
    pydantic.Field(discriminator="type"),
]


class Message(Echoed):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _whole(cls, given: Any) -> Any:
        if isinstance(given, dict):
            is_echo = given.get("role") == "assistant"
            unread = ("audio", "function_call") if is_echo else given.keys() - cls.model_fields.keys()
            if lost := [name for name in unread if given.get(name) is not None]:
                raise ValueError(f"this server does not support {lost[0]}")
            if given.get("content") is None and not is_echo:
                raise ValueError("it has no content")
        return given


def for_template(served: Served, message: Message, param: str, media: Media) -> dict[str, Any]:
    content = message.content or message.refusal or ""
    given = [dict(type="text", text=content)] if isinstance(content, str) else content
    parts = [_part(served, part, f"{param}.content[{index}]", media) for index, part in enumerate(given)]
    turn = message.model_dump(include={"role", "name", "reasoning_content", "tool_call_id"}, exclude_none=True)
    turn["role"] = "system" if message.role == "developer" else message.role
    if calls := [_call(call, f"{param}.tool_calls[{index}]") for index, call in enumerate(message.tool_calls)]:
        parts = [part for part in parts if part.get("text") != ""]
        if "tool_calls" in str(served.processor.chat_template):
            turn["tool_calls"] = calls
        else:  # the template expects them in the content, as the model wrote them
            spelt = [json.dumps(call["function"], ensure_ascii=False) for call in calls]
            parts.append(dict(type="text", text="\n".join(f"{CALL}\n{call}\n{END_OF_CALL}" for call in spelt)))
    return turn | dict(content=content_for(served, parts))


def content_for(served: Served, parts: Sequence[Mapping[str, Any]]) -> Any:
    return parts if served.has_processor else "\n".join(part["text"] for part in parts)


def _call(call: ToolCall, param: str) -> dict[str, Any]:
    """Templates take the arguments as a mapping."""
    arguments: Any = call.function.arguments or {}
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        raise ApiError(f"{param}.function.arguments", "it must be a JSON object")
    return dict(id=call.id, type="function", function=dict(name=call.function.name, arguments=arguments))


def _part(served: Served, part: Any, param: str, media: Media) -> dict[str, Any]:
    if not isinstance(part, Medium):
        return dict(type="text", text=part[part["type"]])
    kind = part.type.removeprefix("input_").partition("_")[0]
    given, param = getattr(part, part.type), f"{param}.{part.type}"
    if (processor := getattr(served.processor, _PROCESSORS[kind], None)) is None:
        raise ApiError(param, f"this model reads no {kind}")
    if given is None:
        raise ApiError(param, "it is missing")
    if not isinstance(given, Link):
        given = Link(url=given if isinstance(given, str) else f"data:;base64,{given['data']}")
    content = content_of(given.url, param, allows_urls=served.allows_urls)
    if kind == "image":
        return dict(type=kind, image=media.image(content, param, is_small=given.detail == "low"))
    if kind == "audio":
        return dict(type=kind, audio=media.sound(content, param, processor.sampling_rate))
    return dict(type=kind, video=media.video(content, param))
