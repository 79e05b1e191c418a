"""Drafting with a model that has another tokenizer, through text (Timor et al. 2025, arXiv 2502.05202).

The draft continues the text greedily, and the continuation is split into the target's tokens, each a one-hot draft.
Only the end of the text is ever tokenised again, and only for the draft: the target's tokens stand as they are.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..models.draft import DraftInputs
from ..models.reader import Reader
from .base import Guess, Proposal

_LOOK_BACK = 6  # tokens of context: tokenizers treat the start of a text specially, and merge across a cut
_LONGEST_CHARACTER = 4  # tokens
_MOST_STEPS = 8  # of the draft for one token of the target
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


def same_tokens(first: Any, second: Any) -> bool:
    """Whether both tokenizers give the same ids. One may have added tokens, such as a chat's markers, besides."""
    if first is second:
        return True
    small, large = sorted((first, second), key=len)
    few, many = small.get_vocab(), large.get_vocab()
    return few.items() <= many.items() and many.keys() - few.keys() <= large.get_added_vocab().keys()


class OtherTokenizerDrafter:
    def __init__(self, draft: torch.nn.Module, tokenizer: Any, draft_tokenizer: Any, width: int, *, fuse: bool) -> None:
        self._new_row = lambda: _Row(draft, tokenizer, draft_tokenizer, fuse)
        self._width = width
        self._rows: list[_Row] = []

    def start(self, ids: Tensor) -> None:
        self._rows = [self._new_row() for _ in ids]
        for row, tokens in zip(self._rows, ids.tolist(), strict=True):
            row.read_prompt(tokens)

    def propose(self, proposal: Proposal) -> Guess | None:
        # Rows advance by different numbers of draft tokens, so each has its own cache.
        self._rows = self._rows or [self._new_row() for _ in proposal.rows]
        guesses = [
            row.guess(tokens, proposal.length - ahead) if proposal.length >= ahead else (0, 1.0)
            for row, tokens, ahead in zip(self._rows, proposal.rows, proposal.ahead, strict=True)
        ]
        usable = [guess if guess and guess[0] < self._width else (0, 0.0) for guess in guesses]
        if not any(confidence for _, confidence in usable):
            return None
        tokens, confidence = zip(*usable, strict=True)
        return Guess(torch.tensor(tokens, device="cpu"), torch.tensor(confidence, device="cpu"))

    def rewind(self, length: int) -> None:
        """Each row finds what it can keep when it next reads the text."""


class _Row:
    def __init__(self, draft: torch.nn.Module, tokenizer: Any, draft_tokenizer: Any, fuse: bool) -> None:
        self._tokenizer, self._draft_tokenizer = tokenizer, draft_tokenizer
        self._reader = Reader(draft)
        self._reader.begin(DraftInputs(depth=32 * _MOST_STEPS), fuse=fuse)
        self._translated = 0  # how many of the target's tokens `_context` spells
        self._context: list[int] = []  # in the draft's tokens
        self._fed = torch.zeros((1, 0), dtype=torch.long, device="cpu")
        self._ahead: list[int] = []  # the draft's continuation
        self._unspent: list[float] = []  # the draft's probabilities for the part of it not yet handed out
        self._given: list[int] = []  # this round's guesses

    def read_prompt(self, tokens: Sequence[int]) -> None:
        self._catch_up(tokens)
        if self._context:
            self._feed()

    def guess(self, tokens: Sequence[int], place: int) -> tuple[int, float] | None:
        """The target's token at `place` after the decided `tokens`; places are asked for in order."""
        if place == 0:
            self._catch_up(tokens)
        if not self._context or place != len(self._given):
            return None
        following = self._translate_ahead(tokens)
        for _ in range(_MOST_STEPS):
            if len(following) > place + 1:  # the last token may still merge with what comes next
                break
            probability, token = self._feed().float().softmax(-1).max(-1)
            if probability.isnan():
                raise FloatingPointError("its logits held NaN")
            self._ahead.append(int(token))
            self._unspent.append(float(probability))
            following = self._translate_ahead(tokens)
        if len(following) <= place or following[:place] != self._given:
            return None
        self._given.append(following[place])
        spent, self._unspent = self._unspent[:-1], self._unspent[-1:]
        return following[place], max(math.prod(spent), 1e-6)

    def _catch_up(self, tokens: Sequence[int]) -> None:
        self._ahead, self._given, self._unspent = [], [], []
        end, text = _complete_text(self._tokenizer, tokens, self._translated)
        cut = _character_start(self._draft_tokenizer, self._context, len(self._context))
        self._context[cut:] = self._retokenised(cut, text)
        self._translated = end
        kept = min(cut, self._fed.shape[1]) + _common_length(self._fed[0, cut:].tolist(), self._context[cut:])
        kept = min(kept, max(len(self._context) - 1, 0))
        self._reader.rewind(kept)
        self._fed = self._fed[:, :kept]

    def _retokenised(self, cut: int, text: str) -> list[int]:
        """The draft's tokens from `cut` on, with `text` added."""
        tokenizer, tail = self._draft_tokenizer, self._context[cut:]
        if not self._context:
            return tokenizer.encode(text) if text else []
        again = _encode(tokenizer, _decode(tokenizer, tail) + text)
        return _spliced(tail, again) if cut else tail[: _leading_specials(tokenizer, tail)] + again

    def _translate_ahead(self, tokens: Sequence[int]) -> list[int]:
        """The draft's continuation as tokens that follow the target's `tokens`."""
        anchor = self._context[_character_start(self._draft_tokenizer, self._context, len(self._context)) :]
        _, text = _complete_text(self._draft_tokenizer, anchor + self._ahead, len(anchor))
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
        unread = self._context[fed:] + self._ahead[max(fed - len(self._context), 0) :]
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


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((place for place, (a, b) in pairs if a != b), min(len(first), len(second)))
