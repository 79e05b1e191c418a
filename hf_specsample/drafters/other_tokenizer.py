"""Drafting with a model that has another tokenizer, through text (Timor et al. 2025, arXiv 2502.05202).

The draft continues the text greedily, and the continuation is split into the target's tokens, each a one-hot draft.
Only the end of the text is ever tokenised again, and only for the draft: the target's tokens stand as they are.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..differences import shared_length
from ..runners.texts import Text
from .base import Drafter
from .draft import Draft
from .draft_model import DraftModel, DraftOptions
from .model import Follower

_LOOK_BACK = 6  # tokens of context: tokenizers treat the start of a text specially, and merge across a cut
_LONGEST_CHARACTER = 4  # tokens
_MOST_STEPS = 8  # of the draft for one token of the target
_DEPTH = 32 * _MOST_STEPS  # the most of its tokens that the draft takes back without reading the text again
_LEAST_CONFIDENCE = 1e-6  # 0 would mean that there is no guess
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class OtherTokenizerDrafter(Drafter):
    name = "the draft"

    def __init__(
        self,
        draft: torch.nn.Module,
        tokenizers: tuple[Any, Any],
        options: DraftOptions,
        relative_size: Callable[[], float],
    ) -> None:
        """`tokenizers` are the target's and the draft's."""
        options = options._replace(depth=_DEPTH, height=1)
        # Rows advance by different numbers of the draft's tokens, so each has its own cache.
        self._translators: dict[Text, _Translator] = defaultdict(
            lambda: _Translator(Follower(DraftModel(draft, options)), *tokenizers)
        )
        self._relative_size = functools.cache(relative_size)
        self._read: dict[Text, int] = {}

    def backlog(self, texts: Sequence[Text]) -> float:
        return sum(len(text.tokens) - self._read.get(text, 0) for text in texts) * self._relative_size()

    def propose(self, draft: Draft) -> None:
        self._read |= {text: len(text.tokens) for text in draft.texts}
        while draft.wants_more():
            tokens, confidence = zip(*(self._guess(row, draft) for row in range(len(draft.texts))), strict=True)
            if not any(confidence):
                return
            draft.add(torch.tensor(tokens, device="cpu")[:, None], torch.tensor(confidence, device="cpu")[:, None])

    def leave(self, text: Text) -> None:
        self._translators.pop(text, None)
        self._read.pop(text, None)

    def _guess(self, row: int, draft: Draft) -> tuple[int, float]:
        if not draft.wanted[row, draft.length]:
            return 0, 1.0
        text = draft.texts[row]
        guess = self._translators[text].guess(text.tokens.tolist(), int(draft.wanted[row, : draft.length].sum()))
        return guess if guess and guess[0] < draft.vocab else (0, 0.0)


class _Translator:
    """One row's text in both tokenizers."""

    def __init__(self, reader: Follower, tokenizer: Any, draft_tokenizer: Any) -> None:
        self._reader = reader
        self._tokenizer = tokenizer
        self._draft_tokenizer = draft_tokenizer
        self._translated = 0  # how many of the target's tokens `_context` spells
        self._context: list[int] = []  # in the draft's tokens
        self._fed = torch.zeros((1, 0), dtype=torch.long, device="cpu")
        self._continuation: list[int] = []  # in the draft's tokens
        self._unspent: list[float] = []  # the draft's probabilities for the part of it not yet handed out
        self._given: list[int] = []  # this round's guesses

    def guess(self, tokens: Sequence[int], place: int) -> tuple[int, float] | None:
        """The target's token at `place` after the decided `tokens`; places are asked for in order."""
        if place == 0:
            self._catch_up(tokens)
        if not self._context or place != len(self._given):
            return None
        following = self._continued(tokens)
        for _ in range(_MOST_STEPS):
            if len(following) > place + 1:  # the last token may still merge with what comes next
                break
            probability, token = self._feed().float().softmax(-1).max(-1)
            if probability.isnan():
                raise FloatingPointError("its logits held NaN")
            self._continuation.append(int(token))
            self._unspent.append(float(probability))
            following = self._continued(tokens)
        if len(following) <= place or following[:place] != self._given:
            return None
        self._given.append(following[place])
        spent, self._unspent = self._unspent[:-1], self._unspent[-1:]
        return following[place], max(math.prod(spent), _LEAST_CONFIDENCE)

    def _catch_up(self, tokens: Sequence[int]) -> None:
        self._continuation.clear()
        self._given.clear()
        self._unspent.clear()
        end, text = _complete_text(self._tokenizer, tokens, self._translated)
        cut = _character_start(self._draft_tokenizer, self._context, len(self._context))
        self._context[cut:] = self._retokenised(cut, text)
        self._translated = end
        kept = min(cut, self._fed.shape[1]) + shared_length(self._fed[0, cut:].tolist(), self._context[cut:])
        kept = min(kept, max(len(self._context) - 1, 0))
        self._reader.keep(kept)
        self._fed = self._fed[:, :kept]

    def _retokenised(self, cut: int, text: str) -> list[int]:
        """The draft's tokens from `cut` on, with `text` added."""
        tokenizer, tail = self._draft_tokenizer, self._context[cut:]
        if not self._context:
            return tokenizer.encode(text) if text else []
        again = _encode(tokenizer, _decode(tokenizer, tail) + text)
        return _spliced(tail, again) if cut else tail[: _leading_specials(tokenizer, tail)] + again

    def _continued(self, tokens: Sequence[int]) -> list[int]:
        """The draft's continuation as tokens that follow the target's `tokens`."""
        anchor = self._context[_character_start(self._draft_tokenizer, self._context, len(self._context)) :]
        _, text = _complete_text(self._draft_tokenizer, anchor + self._continuation, len(anchor))
        if not text:
            return []
        tail = tokens[_character_start(self._tokenizer, tokens, self._translated) : self._translated]
        written = _decode(self._tokenizer, tail)
        before, after = _encode(self._tokenizer, written), _encode(self._tokenizer, written + text)
        following = after[len(before) :] if after[: len(before)] == before else _encode(self._tokenizer, text)
        begun = list(tokens[self._translated :])  # the first tokens of a character
        return following[len(begun) :] if following[: len(begun)] == begun else []

    def _feed(self) -> Tensor:
        fed = self._fed.shape[1]
        unread = self._context[fed:] + self._continuation[max(fed - len(self._context), 0) :]
        self._fed = torch.cat([self._fed, torch.tensor([unread], dtype=torch.long, device="cpu")], 1)
        return self._reader.logits(self._fed)[0, : len(self._draft_tokenizer)]


def _decode(tokenizer: Any, tokens: Sequence[int]) -> str:
    return tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def _encode(tokenizer: Any, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False)


def _character_start(tokenizer: Any, tokens: Sequence[int], end: int) -> int:
    """A place a few tokens before `end` that is not inside a character."""
    start = max(end - _LOOK_BACK, 0)
    for place in range(start, max(start - _LONGEST_CHARACTER, -1), -1):
        if not _decode(tokenizer, tokens[place:end]).startswith(_INCOMPLETE):
            return place
    return start


def _complete_text(tokenizer: Any, tokens: Sequence[int], start: int) -> tuple[int, str]:
    """The text of `tokens[start:end]`, and `end`, which leaves out a character that is still incomplete."""
    first = max(start - _LOOK_BACK, 0)
    known = len(_decode(tokenizer, tokens[first:start]))
    for end in range(len(tokens), max(len(tokens) - _LONGEST_CHARACTER, start - 1), -1):
        text = _decode(tokenizer, tokens[first:end])[known:]
        if not text.endswith(_INCOMPLETE):
            return end, text
    return len(tokens), _decode(tokenizer, tokens[first:])[known:]


def _spliced(old: list[int], new: list[int]) -> list[int]:
    """`new` spells `old` and more, but as the start of a text: keep `old` up to the first token that they share."""
    for place, token in enumerate(old):
        if token in new[: place + 2]:
            return old[:place] + new[new.index(token) :]
    return new


def _leading_specials(tokenizer: Any, tokens: list[int]) -> int:
    return next((place for place, token in enumerate(tokens) if token not in tokenizer.all_special_ids), len(tokens))
