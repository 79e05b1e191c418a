"""Recognising text that has been through the chat template already, as the `text` column of many data sets has."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .. import notices
from ..differences import shared_length
from .example import Example, templates_of

_MARK = "hfspecsampleturn"  # the content of each turn of a made-up chat, which shows what the template puts around it
_CHAT = [{"role": role, "content": _MARK} for role in ("user", "assistant", "user")]


@dataclass(frozen=True)
class _Markers:
    """What a template writes around the turns. Space around it is left out. The examples are ChatML's."""

    start: str  # the beginning-of-text token, if the template begins with it
    question: str  # <|im_start|>user
    question_end: str  # <|im_end|>
    reply: str  # <|im_end|>\n<|im_start|>assistant
    reply_end: str  # <|im_end|>
    served_end: str  # all that follows the last question when it is served


def mark_templated(
    examples: Sequence[Example], tokenizer: Any, template_kwargs: Mapping[str, Any] | None = None
) -> list[Example]:
    """`examples`, with those that must not be templated again marked so. Warns if there are any."""
    markers = _markers(tokenizer, template_kwargs or {}) if templates_of(tokenizer, template_kwargs) else None
    if markers is None:
        return list(examples)
    marked = [_marked(example, markers) for example in examples]
    if origins := [example.origin for example in marked if example.form == "templated"]:
        notices.warn(
            f"{len(origins)} of {len(examples)} prompts have the chat template in them already (the first: "
            f"{origins[0]}), so it is not applied again. If they only quote it, give them as lists of messages"
        )
    return marked


def _marked(example: Example, markers: _Markers) -> Example:
    if example.form != "text" or (prompt := _served(example.messages[-1]["content"], markers)) is None:
        return example
    if not prompt.startswith(markers.start):
        prompt = markers.start + prompt
    return dataclasses.replace(example, messages=[{"role": "user", "content": prompt}], form="templated")


def _served(text: str, markers: _Markers) -> str | None:
    """`text` up to where the model's reply begins. None if it is not in the template."""
    asked, found, reply = text.rpartition(markers.reply)
    is_answered = bool(markers.reply_end) and markers.reply_end in reply
    after_reply = reply.partition(markers.reply_end)[2] if found and is_answered else ""
    if _ends_in_question(after_reply if found else text, markers):
        return text.rstrip().removesuffix(markers.question_end) + markers.served_end
    if not found or markers.question not in asked:
        return None
    # A text file or a table loses the space that a prompt ends in.
    is_stripped = text.endswith(markers.served_end.strip())
    return asked + markers.served_end if is_answered or is_stripped else text


def _ends_in_question(text: str, markers: _Markers) -> bool:
    return bool(markers.question_end) and text.rstrip().endswith(markers.question_end) and markers.question in text


def _markers(tokenizer: Any, template_kwargs: Mapping[str, Any]) -> _Markers | None:
    """None for a template that leaves no mark to know it by."""

    def around(turns: int, *, served: bool = False) -> list[str]:
        text = tokenizer.apply_chat_template(
            _CHAT[:turns], add_generation_prompt=served, tokenize=False, **template_kwargs
        )
        return text.split(_MARK)

    try:
        opening, before_reply, before_question, served_end = around(3, served=True)
        after_question = around(1)[-1]
        after_reply = around(2)[-1]
    except Exception:  # a template may refuse several turns, in any way
        return None
    # A served prompt may end in more than an earlier reply begins with, such as the start of a thought, or in less.
    reply = before_reply[: shared_length(before_reply, served_end)].strip()
    if not reply:
        return None
    reply_end = after_reply[: shared_length(after_reply, before_question)]
    bos = tokenizer.bos_token or ""
    return _Markers(
        start=bos if opening.startswith(bos) else "",
        question=before_question.removeprefix(reply_end).strip().removeprefix(bos),
        question_end=after_question.strip(),
        reply=reply,
        reply_end=reply_end.strip(),
        served_end=served_end.lstrip(),
    )
