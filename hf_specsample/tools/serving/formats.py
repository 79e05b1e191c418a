"""What a reply may be: text, JSON or tool calls. That gives its grammar, and the way to parse it."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...runners import compat
from . import grammars
from .errors import ApiError
from .fields import Conversation
from .grammars import CALL, Grammar
from .parsing import COMMON_CALLS, CONTENT, END_OF_THINKING, REASONING, THINK, TOOL_CALLS, Delta, Syntax, kind_of
from .served import Served

_NOT_SHOWN = ("type", "strict", "defer_loading")  # of a tool's fields, to the model


class Format:
    def __init__(self, request: Conversation, wanted: Mapping[str, Any], param: str) -> None:
        """`wanted` is the format of the content, and `param` the field that holds it."""
        self._schema = None if wanted["type"] == "text" else _inner(wanted).get("schema", dict(type="object"))
        self._param = param
        given = request.model_dump(include={"tools", "tool_choice"}, exclude_none=True)
        functions, choice = list(map(_inner, given["tools"])), given["tool_choice"]
        mode, names = _chosen(choice, given["tools"])
        if unknown := names - {function["name"] for function in functions}:
            raise ApiError("tool_choice", f"{min(unknown)!r} is not among the tools")
        self._must_call = mode in ("required", "function")
        if self._must_call and not names:
            raise ApiError("tool_choice", "it needs tools")
        self._has_one_call = mode == "function" or not request.parallel_tool_calls
        self._is_narrowed = bool(names) and isinstance(choice, dict)
        self._callable = [function for function in functions if function["name"] in names]
        # As a chat template takes them. The model is told only of those that it may call.
        shown = [{key: value for key, value in one.items() if key not in _NOT_SHOWN} for one in self._callable]
        self.offered = [dict(type="function", function=function) for function in shown]

    def for_prompt(self, served: Served, prompt: str) -> tuple[Syntax | None, Grammar | None]:
        syntax = self._free_syntax(served, prompt)
        if self._must_call or self._schema is not None:
            return self._forced(served, syntax)
        strict = [function for function in self._callable if function.get("strict")]
        if not strict and not self._is_narrowed:
            return syntax if len(syntax.fields) > 1 or served.response_template else None, None
        own = syntax.fields[TOOL_CALLS]
        if CALL in own.get("open", own.get("open_pattern", "")) and own.get("transform") == COMMON_CALLS["transform"]:
            return syntax, served.grammars.compile(grammars.text_or_calls(self._callable), "tools")
        return syntax._replace(allows=self._check(served, strict)), None

    def _free_syntax(self, served: Served, prompt: str) -> Syntax:
        """That of a reply in the model's own words."""
        if served.response_template is None:
            thinks = THINK in str(served.processor.chat_template)
            fields = self._common_fields(END_OF_THINKING if thinks else None)
            begun = THINK if thinks and prompt.rstrip().endswith(THINK) else ""
        else:
            fields = {TOOL_CALLS: COMMON_CALLS} | served.response_template["fields"]
            fields = {name: field for name, field in fields.items() if self._callable or name != TOOL_CALLS}
            begun = compat.begun_reply(served.response_template, prompt)
        syntax = Syntax(fields, begun, self.offered, has_one_call=self._has_one_call)
        # The parser may hold the prompt's last white space back, and then give it out as the reply's.
        stripped = syntax._replace(begun=begun.rstrip())
        return stripped if stripped.open_field() == syntax.open_field() else syntax

    def _forced(self, served: Served, free: Syntax) -> tuple[Syntax, Grammar]:
        """Every model writes a forced call in the common form. It reasons first only if the prompt has begun that."""
        forms = [grammars.only_calls(self._callable)] if self._callable else []
        if not self._must_call:
            forms.append(grammars.json_form(self._schema, self._param))
        form, end = grammars.either(*forms), None
        if (field := free.open_field()) and kind_of(field) == REASONING:
            close = free.fields[field].get("close", END_OF_THINKING)
            end = close if isinstance(close, str) else close[0]
            form = grammars.after_reasoning(end, form)
        fields = self._common_fields(end)
        param = "tools" if self._must_call else f"{self._param} or tools" if self._callable else self._param
        return free._replace(fields=fields, begun=THINK if end else ""), served.grammars.compile(form, param)

    def _common_fields(self, end_of_reasoning: str | None) -> dict[str, Any]:
        fields: dict[str, Any] = {CONTENT: {}}
        if end_of_reasoning:
            fields[REASONING] = dict(open=THINK, close=end_of_reasoning)
        return fields | ({TOOL_CALLS: COMMON_CALLS} if self._callable else {})

    def _check(self, served: Served, strict: Sequence[Mapping[str, Any]]) -> Any:
        """For a model with a form of its own, whose calls can only be judged once they are written."""
        forms = {one["name"]: grammars.call_form(one)["content"] | dict(any_order=True) for one in strict}
        compiled = {name: served.grammars.compile(form, "tools") for name, form in forms.items()}
        names = {function["name"] for function in self._callable}

        def allows(call: Delta) -> bool:
            return call.name in names and (call.name not in compiled or compiled[call.name].accepts(call.text))

        return allows


def _chosen(choice: Any, tools: list[Any]) -> tuple[str, set[str]]:
    """The mode of a `tool_choice`, and the names that it allows."""
    if isinstance(choice, str):
        mode, tools = choice, [] if choice == "none" else tools
    elif choice["type"] == "function":
        mode, tools = "function", [choice]
    else:
        mode, tools = _inner(choice)["mode"], _inner(choice)["tools"]
    return mode, {_inner(tool)["name"] for tool in tools}


def _inner(given: Mapping[str, Any]) -> Any:
    """A chat nests a thing's fields under the name of its type, and a response does not."""
    return given.get(given["type"], given)
