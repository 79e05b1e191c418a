"""From one row of a data set to an `Example`."""

import math
from collections.abc import Mapping
from typing import Any

from .example import Example, Message
from .messages import fold, parsed, template_arguments, to_message

CHAT_COLUMNS = ("messages", "conversations", "turns")
PROMPT_COLUMNS = ("prompt", "text", *CHAT_COLUMNS)
_ANSWER_COLUMNS = ("answer", "completion", "response")
_ASKING = ("user", "tool", "ipython", "function")  # the roles that a model replies to
_QUOTED_NAME = 40  # the most characters that an error repeats
TOO_DEEP = "it is nested too deeply to read"


def wanted_columns(column: str | None) -> tuple[str, ...]:
    return PROMPT_COLUMNS if column is None else (fold(column),)


def missing_column(found: list[Any], column: str | None) -> str:
    names = ", ".join(repr(str(name)[:_QUOTED_NAME]) for name in found) or "none"
    wanted = f"column {column!r}" if column else f"prompt column ({', '.join(PROMPT_COLUMNS)})"
    return f"no {wanted}; found {names}. Name the one with the prompts in --column"


def to_example(record: Any, origin: str, column: str | None = None) -> Example:
    """`record` is a prompt, a conversation, or a mapping with either in one of its columns."""
    try:
        prompt, cells = _split(record, column)
        messages, answer = _conversation(prompt)
        if _is_text(cells.get("system")) and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": cells["system"]})
        answer = answer or _answer(cells)
        arguments = template_arguments(cells)
    except ValueError as error:
        raise ValueError(f"{origin}: {error}") from None
    except RecursionError:
        raise ValueError(f"{origin}: {TOO_DEEP}") from None
    return Example(messages, answer, _category(cells), origin, "text" if isinstance(prompt, str) else "chat", arguments)


def _split(record: Any, column: str | None) -> tuple[Any, dict[str, Any]]:
    """The prompt, and the other cells by their folded names."""
    if not isinstance(record, Mapping):
        return record, {}
    # pandas writes NaN for a gap.
    record = {key: None if isinstance(cell, float) and math.isnan(cell) else cell for key, cell in record.items()}
    name = _prompt_column(record, column)
    cells = {fold(key): value for key, value in record.items() if key != name}
    return _unpack(record[name], fold(name)), cells


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _prompt_column(record: Mapping[Any, Any], column: str | None) -> Any:
    if column is not None and column in record:
        return column
    names = [name for name in record if fold(name) in wanted_columns(column)]
    if not names:
        raise ValueError(missing_column(list(record), column))
    filled = [name for name in names if record[name] is not None]  # Arrow gives every row every column
    if len(filled) > 1:
        raise ValueError(f"{' and '.join(map(repr, filled))} could each be the prompt. Choose one with --column")
    return (filled or names)[0]


def _unpack(value: Any, name: str) -> Any:
    is_nested = isinstance(value, str) and name in CHAT_COLUMNS and value.lstrip().startswith("[")
    return parsed(value, name) if is_nested else value


def _conversation(value: Any) -> tuple[list[Message], str | Message | None]:
    if isinstance(value, list) and value and all(isinstance(turn, str) for turn in value):
        value = value[0]  # Spec-Bench's later turns follow answers that the file does not have
    if value is None or value == [] or (isinstance(value, str) and not value.strip()):
        raise ValueError("the prompt is empty")
    if isinstance(value, str):
        return [{"role": "user", "content": value}], None
    if not isinstance(value, list):
        raise ValueError(f"the prompt must be text or a list of messages, not {type(value).__name__}")
    messages = [to_message(turn) for turn in value]
    asked = [turn for turn in messages if turn["role"] == "user"]
    if not asked:
        raise ValueError("the conversation has no user turn")
    if not _is_text(asked[-1].get("content")):
        raise ValueError("the last user turn is empty")
    end = max(index for index, turn in enumerate(messages, 1) if turn["role"] in _ASKING)
    return messages[:end], _reply(messages[end:])


def _reply(messages: list[Message]) -> str | Message | None:
    if not messages or (first := messages[0])["role"] != "assistant":
        return None
    if "tool_calls" in first:
        return first
    return first["content"] if _is_text(first["content"]) else None


def _answer(cells: dict[str, Any]) -> str | Message | None:
    for value in map(cells.get, _ANSWER_COLUMNS):
        if _is_text(value):
            return value
        if isinstance(value, int | float):
            return str(value)
        if isinstance(value, list) and value and all(isinstance(turn, Mapping) and "role" in turn for turn in value):
            return _reply([to_message(turn) for turn in value])
    return None


def _category(cells: dict[str, Any]) -> str | None:
    if cells.get("category") is not None:
        return str(cells["category"]).strip() or None
    suite, slash, _ = str(cells.get("task_id")).partition("/")  # "HumanEval/12"
    return suite if slash else None
