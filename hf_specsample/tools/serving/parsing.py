"""A reply's text as content, reasoning and tool calls, by a response template."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ...runners import compat
from .grammars import CALL, END_OF_CALL
from .scores import Logprob

CONTENT, REASONING, TOOL_CALLS = "content", "reasoning_content", "tool_calls"
THINK, END_OF_THINKING = "<think>", "</think>"
COMMON_CALLS = dict(
    open_pattern=rf"\s*{CALL}",
    close=END_OF_CALL,
    repeats=True,
    content="json",
    transform=dict(type="function", function="{content}"),
)


class Delta(NamedTuple):
    kind: str  # CONTENT, REASONING or TOOL_CALLS
    text: str  # for a call, all of its arguments
    name: str = ""  # of the function
    logprobs: Sequence[Logprob] = ()
    offsets: Sequence[int] = ()  # in the reply's text, of each of those tokens


class Syntax(NamedTuple):
    """How to read the replies to one prompt."""

    fields: dict[str, Any]  # of a response template
    begun: str  # what the prompt has written of the reply
    tools: Sequence[Any] = ()
    allows: Callable[[Delta], bool] = bool  # a call
    has_one_call: bool = False

    def parser(self) -> Any:
        return compat.response_parser(self.fields, self.begun, list(self.tools))

    def open_field(self) -> str | None:
        """That in which the prompt ends."""
        events = self.parser().initial_events
        return events[-1]["field"] if events and events[-1]["type"] != "region_close" else None


def kind_of(field: str | None) -> str | None:
    return REASONING if field in ("thinking", "reasoning") else field


class Parser:
    """A call that is cut short or malformed comes out as content, so that no client runs it."""

    def __init__(self, syntax: Syntax, clean: Callable[[str], str]) -> None:
        """`clean` takes out of a text what may be a delimiter, and is no content."""
        self._syntax, self._parser, self._clean = syntax, syntax.parser(), clean
        self.kind = kind_of(syntax.open_field())  # of the open region
        self.is_over = False
        self._unsent = ""
        self._previous = self.kind  # the kind of the latest delta

    def feed(self, text: str) -> list[Delta]:
        self._unsent += text
        return self._guarded(lambda: self._parser.feed(text))

    def end(self, *, is_cut: bool) -> list[Delta]:
        if is_cut and self.kind == TOOL_CALLS:
            return self._as_content()
        return self._guarded(lambda: self._parser.finalize()[1])

    def _guarded(self, events: Callable[[], list[dict[str, Any]]]) -> list[Delta]:
        try:
            return list(self._deltas(events()))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):  # the model may write anything
            self._parser, self.kind = self._syntax._replace(begun="").parser(), None
            return self._as_content()

    def _deltas(self, events: list[dict[str, Any]]) -> Iterator[Delta]:
        for event in events:
            kind, is_closed = kind_of(event["field"]), event["type"] == "region_close"
            self.kind = None if is_closed else kind
            if self.is_over:
                return
            if kind == TOOL_CALLS and is_closed:
                yield from self._calls(event["value"])
            elif kind in (CONTENT, REASONING) and "text" in event:
                self._unsent = self._unsent.partition(event["text"])[2]
                yield from self._text(kind, event["text"])
            elif kind == REASONING and is_closed:
                self._unsent, self._previous = self._unsent.rpartition(END_OF_THINKING)[2], REASONING

    def _text(self, kind: str, text: str) -> Iterator[Delta]:
        text = self._clean(text)
        if self._previous not in (None, kind):  # white space parts the regions
            text = text.lstrip()
        if text:
            self._previous = kind
            yield Delta(kind, text)

    def _calls(self, value: Any) -> list[Delta]:
        calls = [_call(one.get("function", one)) for one in (value if isinstance(value, list) else [value])]
        if not all(map(self._syntax.allows, calls)):
            raise ValueError("the arguments break a strict schema")
        self._unsent, self._previous, self.is_over = "", TOOL_CALLS, self._syntax.has_one_call
        return calls[:1] if self.is_over else calls

    def _as_content(self) -> list[Delta]:
        text, self._unsent, self._previous = self._unsent, "", CONTENT
        return [Delta(CONTENT, text)] if text else []


def _call(function: dict[str, Any]) -> Delta:
    name, arguments = function["name"], function.get("arguments", function.get("parameters", {}))
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise TypeError("a call has a name, and an object of arguments")
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    (name + text).encode()  # an escape may stand for half a character, which no reply can hold
    return Delta(TOOL_CALLS, text, name)
