"""From a conversation to a prompt. What the chat template would drop is refused."""

import inspect
import re
import secrets
from collections.abc import Mapping
from typing import Any

import jinja2

from ...runners import compat
from .errors import ApiError
from .formats import Format
from .media import Media
from .messages import Message, content_for, for_template
from .replies import Prompt
from .served import Served


def prompt_for(
    served: Served, messages: dict[str, Message], form: Format, values: dict[str, Any], param: str
) -> Prompt:
    """`values` are for the template. `param` is the field that holds the `messages`, and their keys are their own."""
    if not served.processor.chat_template:
        raise ApiError(param, "this model has no chat template; use /v1/completions, or --chat-template")
    values = served.template_values | values | dict(add_generation_prompt=True, tools=form.offered or None)

    def render(turns: list[dict[str, Any]], **options: Any) -> Any:
        try:
            return served.processor.apply_chat_template(turns, **values | dict(tokenize=False) | options)
        except (jinja2.TemplateError, ValueError, TypeError, LookupError) as error:
            raise ApiError(param, f"the model's chat template or processor refuses it: {error}") from None

    with Media() as media:
        turns = [for_template(served, message, place, media) for place, message in messages.items()]
        text = render(turns)
        served.require_short(text, param)
        if form.offered and text == render(turns, tools=None):
            raise ApiError("tools", "this model's chat template has no place for them; see --chat-template")
        if (index := _first_dropped(served, turns, render)) is not None:
            place, message = list(messages.items())[index]
            raise ApiError(place, f"this model's chat template drops a {message.role} message there")
        inputs = render(turns, tokenize=True, return_dict=True, return_tensors="pt")
    ids = inputs["input_ids"][0].tolist()
    served.require_fit(ids, param)
    has_media = served.has_processor and any(part["type"] != "text" for turn in turns for part in turn["content"])
    return Prompt(ids, dict(inputs) if has_media else {}, *form.for_prompt(served, text))


def template_values(served: Served, given: Mapping[str, Any], effort: str | None, param: str) -> dict[str, Any]:
    """`given` is a request's `chat_template_kwargs`, and `param` the field that holds its reasoning `effort`."""
    for name, value in given.items():
        if not _is_plain_value(served, name, value):
            reason = "it takes only strings, numbers and booleans for the chat template's own variables"
            raise ApiError("chat_template_kwargs", f"a request cannot set {name}; {reason}")
    template = str(served.processor.chat_template)
    if effort is None:
        return dict(given)
    if "reasoning_effort" in template:
        return dict(given, reasoning_effort=effort)
    if effort == "none" and ("enable_thinking" in template or "think" not in template):
        return dict(given, enable_thinking=False)
    raise ApiError(param, f"this model's chat template has no such effort as {effort!r}")


def _is_plain_value(served: Served, name: str, value: Any) -> bool:
    """`apply_chat_template` has arguments of its own, and a processor takes any other as an input, such as `images`."""
    if name in inspect.signature(type(served.processor).apply_chat_template).parameters:
        return False
    if isinstance(value, str) and served.has_processor:
        return name in compat.template_variables(served.processor)
    return isinstance(value, str | int | float | None)


def _first_dropped(served: Served, turns: list[dict[str, Any]], render: Any) -> int | None:
    """Templates may rewrite a content, so a mark stands in for each. They may drop what the assistant said."""
    mark = secrets.token_hex(8)
    asked = [index for index, turn in enumerate(turns) if turn["role"] != "assistant"]
    marked = list(turns)
    for index in asked:
        marked[index] = turns[index] | dict(content=content_for(served, [dict(type="text", text=f"{mark}{index}.")]))
    kept = set(map(int, re.findall(rf"{mark}(\d+)", render(marked))))
    return next((index for index in asked if index not in kept), None)
