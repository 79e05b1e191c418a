"""One prompt, and how a model sees it."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Example:
    """A prompt.

    Attributes:
        messages: `{"role", "content"}` turns up to and including the last user turn.
        answer: The reply that came with it, if any.
        category: Its group in a benchmark, if any.
        origin: Where it was read, for error messages.
    """

    messages: list[dict[str, str]]
    answer: str | None = None
    category: str | None = None
    origin: str = field(default="a prompt", compare=False)

    def encode(self, tokenizer: Any) -> list[int]:
        """The prompt as it is served: under the chat template if there is one, else as plain text."""
        if not getattr(tokenizer, "chat_template", None):
            return list(tokenizer("\n".join(turn["content"] for turn in self.messages), verbose=False)["input_ids"])
        try:
            text = tokenizer.apply_chat_template(self.messages, add_generation_prompt=True, tokenize=False)
        except Exception as error:  # a template may raise anything
            raise ValueError(f"{self.origin}: the chat template refuses this conversation: {error}") from error
        return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
