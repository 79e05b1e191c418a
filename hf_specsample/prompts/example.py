"""One prompt, and how a model sees it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Example:
    """A prompt.

    Attributes:
        messages: `{"role", "content"}` turns up to and including the last user turn.
        answer: The reply that came with it, if any.
        category: Its group in a benchmark, if any.
        origin: Where it was read, for error messages.
        form: Whether it came as a "chat" or as bare "text". "templated" is text that has the chat template in it.
    """

    messages: list[dict[str, str]]
    answer: str | None = None
    category: str | None = None
    origin: str = field(default="a prompt", compare=False)
    form: Literal["chat", "text", "templated"] = field(default="chat", compare=False)

    def __post_init__(self) -> None:
        for turn in self.messages:
            for text in turn.values():
                require_whole_characters(str(text), self.origin)

    @classmethod
    def asking(cls, text: str, origin: str = "the prompt") -> "Example":
        return cls([{"role": "user", "content": text}], origin=origin)

    def encode(
        self, tokenizer: Any, template_kwargs: Mapping[str, Any] | None = None, *, raw: bool = False
    ) -> list[int]:
        """The prompt as it is served: under the chat template if there is one and not `raw`, else as plain text."""
        is_chat = has_template(tokenizer) and not raw
        if is_chat and self.form != "templated":
            text = self._templated(tokenizer, template_kwargs or {})
        else:
            text = "\n".join(turn["content"] for turn in self.messages)
        # A template writes the special tokens itself.
        tokens = tokenizer(text, add_special_tokens=not is_chat, verbose=False)["input_ids"]
        if not tokens:
            raise ValueError(f"{self.origin}: the prompt has no tokens")
        return list(tokens)

    def _templated(self, tokenizer: Any, template_kwargs: Mapping[str, Any]) -> str:
        try:
            return tokenizer.apply_chat_template(
                self.messages, add_generation_prompt=True, tokenize=False, **template_kwargs
            )
        except Exception as error:  # a template may raise anything
            raise ValueError(f"{self.origin}: the chat template refuses this conversation: {error}") from error


def has_template(tokenizer: Any) -> bool:
    return bool(getattr(tokenizer, "chat_template", None))


def require_whole_characters(text: str, origin: str) -> None:
    """JSON can spell half of a surrogate pair, which no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = ascii(text[error.start])
        raise ValueError(f"{origin}: {half} is only half of a character. Complete or remove it") from None
