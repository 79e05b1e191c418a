"""One prompt, and how a model sees it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Message = dict[str, Any]


@dataclass(frozen=True)
class Example:
    """A prompt.

    Attributes:
        messages: `{"role", "content"}` turns, up to and including the last of a user or a tool.
        answer: The reply that came with it, if any. One that calls tools is its whole message.
        category: Its group in a benchmark, if any.
        origin: Where it was read, for error messages.
        form: Whether it came as a "chat" or as bare "text". "templated" is text that has the chat template in it.
        template_kwargs: Its own arguments for the chat template, such as `tools`. They go before the caller's.
    """

    messages: list[Message]
    answer: str | Message | None = None
    category: str | None = None
    origin: str = field(default="a prompt", compare=False)
    form: Literal["chat", "text", "templated"] = field(default="chat", compare=False)
    template_kwargs: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_whole_characters([self.messages, self.template_kwargs], self.origin)

    @classmethod
    def asking(cls, text: str, origin: str = "the prompt") -> "Example":
        return cls([{"role": "user", "content": text}], origin=origin)

    def encode(
        self, tokenizer: Any, template_kwargs: Mapping[str, Any] | None = None, *, raw: bool = False
    ) -> list[int]:
        """The prompt as it is served: under the chat template if there is one and not `raw`, else as plain text."""
        is_chat = bool(templates_of(tokenizer, template_kwargs)) and not raw
        if is_chat and self.form != "templated":
            text = self._templated(tokenizer, template_kwargs)
        elif self.form != "templated" and self._needs_template():
            raise ValueError(f"{self.origin}: it has tools or documents, and the target has no chat template for them")
        else:
            text = "\n".join(turn["content"] for turn in self.messages)
        # A template writes the special tokens itself.
        tokens = tokenizer(text, add_special_tokens=not is_chat, verbose=False)["input_ids"]
        if not tokens:
            raise ValueError(f"{self.origin}: the prompt has no tokens")
        return list(tokens)

    def answer_text(self, tokenizer: Any, template_kwargs: Mapping[str, Any] | None = None) -> str:
        """The given answer as the model would write it, without the token that ends it."""
        if not isinstance(self.answer, dict):
            return self.answer or ""
        prompt = self._templated(tokenizer, template_kwargs)
        whole = self._templated(tokenizer, template_kwargs, self.answer)
        if not whole.startswith(prompt):
            raise ValueError(
                f"{self.origin}: the chat template rewrites the prompt once tool calls follow it, "
                "so they cannot be its given answer. Let the target write the answers"
            )
        return whole.removeprefix(prompt).rstrip().removesuffix(tokenizer.eos_token or "")

    def _needs_template(self) -> bool:
        has_calls = any("tool_calls" in turn or not isinstance(turn["content"], str) for turn in self.messages)
        return has_calls or "tools" in self.template_kwargs or "documents" in self.template_kwargs

    def _templated(self, tokenizer: Any, template_kwargs: Mapping[str, Any] | None, *reply: Message) -> str:
        arguments = {**(template_kwargs or {}), **self.template_kwargs}
        try:
            return tokenizer.apply_chat_template(
                [*self.messages, *reply], add_generation_prompt=not reply, tokenize=False, **arguments
            )
        except Exception as error:  # a template may raise anything
            raise ValueError(f"{self.origin}: the chat template refuses this conversation: {error}") from error


def templates_of(tokenizer: Any, template_kwargs: Mapping[str, Any] | None) -> str:
    """The text of every chat template that may be applied, to search in. Empty if there is none."""
    templates = [getattr(tokenizer, "chat_template", None), (template_kwargs or {}).get("chat_template")]
    return "".join(str(template) for template in templates if template)


def require_whole_characters(value: Any, origin: str) -> None:
    """JSON can spell half of a surrogate pair, which no tokenizer takes."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = ascii(text[error.start])
        raise ValueError(f"{origin}: {half} is only half of a character. Complete or remove it") from None
