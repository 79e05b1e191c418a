"""What a reply may be: text, JSON or tool calls. That gives its grammar, and the way to parse it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...runners import compat
from . import grammars
from .errors import ApiError
from .grammars import CALL, Grammar
from .parsing import COMMON_CALLS, CONTENT, END_OF_THINKING, REASONING, THINK, TOOL_CALLS, Delta, Syntax, kind_of
from .served import Served


@dataclass(frozen=True)
class Format:
    functions: Sequence[Mapping[str, Any]] = ()  # OpenAI's definitions
    mode: str = "auto"  # or "none", or "required"
    allowed: Sequence[str] | None = None  # the names that may be called; None for all
    is_parallel: bool = True
    schema: Any = None  # of the content
    param: str = "response_format"  # the field that holds the schema

    def __post_init__(self) -> None:
        names = {function["name"] for function in self.functions}
        if unknown := [name for name in self.allowed or () if name not in names]:
            raise ApiError("tool_choice", f"{unknown[0]!r} is not among the tools")
        if self.mode == "required" and not self._callable:
            raise ApiError("tool_choice", "it needs tools")

    @property
    def offered(self) -> list[dict[str, Any]]:
        """As a chat template takes them. The model is told only of those that it may call."""
        shown = [{key: value for key, value in one.items() if key != "strict"} for one in self._callable]
        return [dict(type="function", function=function) for function in shown]

    @property
    def _callable(self) -> list[Mapping[str, Any]]:
        functions = [] if self.mode == "none" else self.functions
        return [function for function in functions if self.allowed is None or function["name"] in self.allowed]

    def for_prompt(self, served: Served, prompt: str) -> tuple[Syntax | None, Grammar | None]:
        syntax = self._free_syntax(served, prompt)
        if self.mode == "required" or self.schema is not None:
            return self._forced(served, syntax)
        strict = [function for function in self._callable if function.get("strict")]
        if not strict and self.allowed is None:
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
        syntax = Syntax(fields, begun, self.offered, has_one_call=not self.is_parallel)
        # The parser may hold the prompt's last white space back, and then give it out as the reply's.
        stripped = syntax._replace(begun=begun.rstrip())
        return stripped if stripped.open_field() == syntax.open_field() else syntax

    def _forced(self, served: Served, free: Syntax) -> tuple[Syntax, Grammar]:
        """Every model writes a forced call in the common form. It reasons first only if the prompt has begun that."""
        forms = [grammars.only_calls(self._callable)] if self._callable else []
        if self.mode != "required":
            forms.append(grammars.json_form(self.schema, self.param))
        form, end = grammars.either(*forms), None
        if (field := free.open_field()) and kind_of(field) == REASONING:
            close = free.fields[field].get("close", END_OF_THINKING)
            end = close if isinstance(close, str) else close[0]
            form = grammars.after_reasoning(end, form)
        fields = self._common_fields(end)
        param = "tools" if self.mode == "required" else f"{self.param} or tools" if self._callable else self.param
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
