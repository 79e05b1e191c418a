"""A chat template's clock, stopped at the start of a run: cached answers and checkpoints are found by the prompts."""

import copy
import json
import re
from datetime import datetime
from pathlib import Path
from typing import Any

from accelerate.utils import broadcast_object_list

from .. import atomic
from ..prompts.example import templates_of

_CLOCK = "strftime_now"
_DIRECTIVE = re.compile(r"(?<!\{)%-?[A-Za-z]")


class StoppedClock:
    """`tokenizer` and `template_kwargs` are those given, or copies whose templates always see the same time."""

    def __init__(self, folder: Path, tokenizer: Any, template_kwargs: dict[str, Any]) -> None:
        self._path = folder / "_began.txt"  # uploads by `Trainer` skip names that begin with an underscore
        self._began: datetime | None = None
        self.tokenizer, self.template_kwargs = tokenizer, dict(template_kwargs)
        if _CLOCK not in templates_of(tokenizer, template_kwargs):
            return
        (began,) = broadcast_object_list([self._stored() or _now(tokenizer)])
        self._began = began
        self.tokenizer = copy.copy(tokenizer)
        self.tokenizer.chat_template = _stopped(tokenizer.chat_template, began)
        if "chat_template" in template_kwargs:
            self.template_kwargs["chat_template"] = _stopped(template_kwargs["chat_template"], began)

    def save(self) -> None:
        if self._began is not None:
            atomic.make_folder(self._path.parent)
            atomic.write({self._path: self._began.isoformat().encode()})

    def _stored(self) -> datetime | None:
        try:
            return datetime.fromisoformat(self._path.read_text(encoding="ascii"))
        except (OSError, ValueError):
            # The command writes this file as a run begins, and in 0.1.0 noted the date nowhere else.
            run = self._path.with_name("run.json")
            return datetime.fromtimestamp(run.stat().st_mtime) if run.is_file() else None


def _stopped(template: Any, moment: datetime) -> Any:
    """A template can be given only plain data, so a macro takes the place of the function."""
    if isinstance(template, dict):
        return {name: _stopped(text, moment) for name, text in template.items()}
    if not template or _CLOCK not in template:
        return template
    fields = {directive: moment.strftime(directive) for directive in _DIRECTIVE.findall(template)}
    filters = "".join(f" | replace('{directive}', {json.dumps(text)})" for directive, text in fields.items())
    # Jinja drops the line end after a block.
    return "{% macro " + _CLOCK + "(format) %}{{ format" + filters + " }}{% endmacro %}\n" + template


def _now(tokenizer: Any) -> datetime:
    """As a template sees it."""
    template = "{{ strftime_now('%Y-%m-%dT%H:%M:%S') }}"
    chat = [{"role": "user", "content": ""}]
    return datetime.fromisoformat(tokenizer.apply_chat_template(chat, chat_template=template, tokenize=False))
