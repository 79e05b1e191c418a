"""The text of tokens that come one at a time."""

import functools
from typing import Any

from tokenizers import Tokenizer
from tokenizers.decoders import Decoder, DecodeStream
from tokenizers.models import WordLevel


class Pieces:
    """Each token's share of the text. A character split across tokens goes to the one that completes it."""

    def __init__(self, tokenizer: Any) -> None:
        self._backend = getattr(tokenizer, "backend_tokenizer", None) or _backend_for(tokenizer)
        self._stream = DecodeStream(skip_special_tokens=True)
        self._held: list[int] = []

    def add(self, token: int) -> str:
        self._held.append(token)
        try:
            piece = self._stream.step(self._backend, token)
        except Exception:  # a stray byte changed how earlier ones decode; tokenizers has no narrower type for it
            return self.flush()
        if piece:
            self._held.clear()
        return piece or ""

    def flush(self) -> str:
        """What is still held back, such as half a character at the end."""
        held, self._held = self._held, []
        # The next token's leading space depends on there being one before it.
        self._stream = DecodeStream(held[-1:], skip_special_tokens=True)
        return self._backend.decode(held, skip_special_tokens=True)


@functools.lru_cache(maxsize=1)  # the demo asks at each redraw
def _backend_for(tokenizer: Any) -> Tokenizer:
    """`DecodeStream` takes only a Rust tokenizer, so one that is not, such as ByT5's, is dressed as one."""
    backend = Tokenizer(WordLevel({str(token): token for token in range(len(tokenizer))}))
    backend.decoder = Decoder.custom(_OwnDecoder(tokenizer))
    return backend


class _OwnDecoder:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def decode_chain(self, numerals: list[str]) -> list[str]:
        tokens = [int(numeral) for numeral in numerals]
        return [self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)]
