"""A record's turns and tools, in the form that chat templates take."""

import json
import re
from collections.abc import Mapping
from typing import Any

from .example import Message

_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "model": "assistant"}
_ROLES |= {"observation": "tool"}
_KEYS = {"role": "role", "from": "role", "content": "content", "value": "content", "tool_calls": "tool_calls"}
_JSON_OBJECTS = re.compile(r'\s*\[\s*\{\s*"')
_QUOTED = 80  # the most characters that an error repeats


def fold(name: Any) -> str:
    return str(name).strip().casefold()


def to_message(turn: Any) -> Message:
    """Keys that mean nothing here are kept, as the template may read them."""
    items = turn.items() if isinstance(turn, Mapping) else ()
    message: Message = {_KEYS.get(fold(key), str(key)): value for key, value in items if value is not None}
    role, content = fold(message.get("role")), message.get("content")
    if role == "function_call":  # ShareGPT gives a call a turn of its own
        calls = [{"type": "function", "function": function} for function in _calls(content)]
        return {"role": "assistant", "content": "", "tool_calls": calls}
    role = _ROLES.get(role, role)
    if calls := _calls(message.pop("tool_calls", None)):
        message["tool_calls"] = calls
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    if isinstance(content, list) and role != "tool":
        raise ValueError("a message has a part that is not text")
    is_filled = isinstance(content, str) or calls or (role == "tool" and content is not None)
    if not isinstance(message.get("role"), str) or not is_filled:
        raise ValueError(f"a message needs text in 'role' and 'content', or 'from' and 'value': {repr(turn)[:_QUOTED]}")
    # Templates tell a call's null content from none at all.
    return message | {"role": role} | ({} if content is None and "content" not in turn else {"content": content})


def template_arguments(cells: Mapping[str, Any]) -> dict[str, Any]:
    """What a record gives its template besides the messages."""
    arguments = parsed(cells.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    if not isinstance(arguments, Mapping) or "chat_template" in arguments:
        raise ValueError("'chat_template_kwargs' must be a JSON object of arguments for the target's own template")
    arguments = dict(arguments)
    if tools := _objects(cells.get("tools"), "tools"):
        arguments["tools"] = tools
    documents = cells.get("documents")  # other data sets have plain text under this name, which is for no template
    if isinstance(documents, str) and _JSON_OBJECTS.match(documents):
        documents = parsed(documents, "documents")
    if isinstance(documents, list) and documents and all(isinstance(entry, Mapping) for entry in documents):
        arguments["documents"] = documents
    return arguments


def parsed(value: Any, name: str) -> Any:
    """Tables and many data sets keep what is nested as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise ValueError(f"the {name!r} cell is not valid JSON: {error.msg}") from None


def without_gaps(row: Any) -> Any:
    """Arrow gives each nested object the keys of all the others, as nulls that a template would print."""
    return {name: _filled(cell) for name, cell in row.items()} if isinstance(row, Mapping) else row


def _filled(value: Any) -> Any:
    if isinstance(value, list):
        return [_filled(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    kept = {"content"} if "role" in value else set()
    return {key: _filled(item) for key, item in value.items() if item is not None or key in kept}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


def _objects(value: Any, name: str) -> list[Any]:
    value = parsed(value or [], name) or []
    objects = [parsed(item, name) for item in value] if isinstance(value, list) else [value]
    if not all(isinstance(item, Mapping) or callable(item) for item in objects):
        raise ValueError(f"{name!r} must be a list of JSON objects")
    return objects


def _calls(value: Any) -> list[dict[str, Any]]:
    """OpenAI's form has the arguments as JSON text, which servers parse before the template sees it."""
    calls = []
    for call in _objects(value, "tool_calls"):
        if not isinstance(function := call.get("function", call), Mapping):
            raise ValueError("a tool call's 'function' must be a JSON object")
        function = dict(function)
        function["arguments"] = parsed(function.get("arguments") or {}, "arguments")
        calls.append({**call, "function": function} if "function" in call else function)
    return calls
