"""Drafting from text that the user expects the reply to repeat, as when a file is rewritten with a few changes."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ..runners.texts import Text
from .copying import CopyingDrafter, Guess

# A place's score is in nats: what its matching tokens show, less the log of how far away it is.
_NATS_A_TOKEN = 2.0
_TELLING_RUN = 8  # a longer match shows no more, so of repeated passages the nearest is taken
_FIRM_RUN = 3  # a shorter one may be chance
_BACKWARDS = 4  # the reply is so much less likely to go back than to skip as far


class Alignment:
    """The place in `predicted` that a reply has reached."""

    def __init__(self, predicted: Sequence[int]) -> None:
        self.predicted = np.array(predicted, np.int64)
        self.size = 0  # of the reply
        self.place = 0  # of the token that is expected next
        self._runs = np.zeros(len(predicted) + 1, np.int64)  # before each place, the tokens that equal the reply's last
        self._runs[0] = _FIRM_RUN  # both begin here
        self._firm = 0, 0  # the size and the place at the end of the latest firm run

    @property
    def run(self) -> int:
        return int(self._runs[self.place])

    def after(self, tokens: Iterable[int]) -> "Alignment":
        """Once the reply has gained `tokens`. This one stays as it is."""
        later = copy.copy(self)
        for token in tokens:
            later._add(token)
        return later

    def _add(self, token: int) -> None:
        is_followed = self.run >= _FIRM_RUN and self.predicted[self.place : self.place + 1].tolist() == [token]
        self._runs = np.append(0, np.where(self.predicted == token, self._runs[:-1] + 1, 0))
        self.size += 1
        self.place = self.place + 1 if is_followed else self._likeliest_place()
        if self.run >= _FIRM_RUN:
            self._firm = self.size, self.place

    def _likeliest_place(self) -> int:
        """What came since the latest firm run was inserted, or replaces about as much, or the reply has jumped."""
        size, place = self._firm
        skipped = np.arange(len(self._runs)) - self._runs - place
        written = self.size - self._runs - size
        distance = np.where(skipped < 0, -_BACKWARDS * skipped, np.minimum(skipped, abs(skipped - written)))
        scores = _NATS_A_TOKEN * np.minimum(self._runs, _TELLING_RUN) - np.log1p(distance)
        return len(scores) - 1 - int(scores[::-1].argmax())  # at a tie, a replacement


def repeated(predicted: Sequence[int], reply: Iterable[int]) -> int:
    """How many tokens of `predicted` appear in `reply`, as parts of runs."""
    alignment, is_used = Alignment(predicted), np.zeros(len(predicted), bool)
    for token in reply:
        alignment = alignment.after([token])
        if alignment.run >= _FIRM_RUN:
            is_used[max(alignment.place - alignment.run, 0) : alignment.place] = True
    return int(is_used.sum())


class PredictionDrafter(CopyingDrafter):
    name = "the prediction"

    def __init__(self) -> None:
        self._alignments: dict[Text, Alignment] = {}

    def leave(self, text: Text) -> None:
        self._alignments.pop(text, None)

    def _guesses(self, text: Any, drafted: Sequence[int]) -> Iterator[Guess]:
        if not len(text.predicted):
            return
        known = self._alignments.get(text) or Alignment(text.predicted)
        known = self._alignments[text] = known.after(text.tokens[text.prompt + known.size :])
        known = known.after(drafted)
        for ahead, token in enumerate(known.predicted[known.place :]):
            matched = known.run + ahead
            yield token, (matched + 0.3) / (matched + 1.5)
