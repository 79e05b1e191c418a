"""Prompt lookup: drafting by copying what followed the longest earlier match of the text's end."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from .base import Drafter
from .draft import Draft
from .rows import Rows

_EVEN_ODDS = 3  # a match of this length is taken to continue half of the time, until measured


class Matcher:
    """A suffix automaton (Blumer et al. 1985): each token is added in amortised constant time.

    A state stands for the substrings that end at the same places. The whole text's state links to that of its
    longest suffix that also ends somewhere earlier.
    """

    def __init__(self) -> None:
        self.size = 0
        self._next: list[dict[int, int]] = [{}]
        self._link = [-1]
        self._longest = [0]
        self._end = [0]  # one place where the state's substrings end, a recent one if known
        self._last = 0
        self.match = (0, 0)  # the length of the longest suffix that occurred before, and where that occurrence ends

    def add(self, token: int) -> None:
        self.size += 1
        state = self._last
        new = self._state({}, 0, self.size, self.size)
        while state >= 0 and token not in self._next[state]:
            self._next[state][token] = new
            state = self._link[state]
        if state >= 0:
            self._link[new] = self._split(state, token)
        self._last = new
        suffix = self._link[new]
        self.match = self._longest[suffix], self._end[suffix]
        self._end[suffix] = self.size

    def _split(self, state: int, token: int) -> int:
        """The state whose longest substring is `state`'s followed by `token`, made if need be."""
        old = self._next[state][token]
        if self._longest[old] == self._longest[state] + 1:
            return old
        new = self._state(dict(self._next[old]), self._link[old], self._longest[state] + 1, self._end[old])
        while state >= 0 and self._next[state].get(token) == old:
            self._next[state][token] = new
            state = self._link[state]
        self._link[old] = new
        return new

    def _state(self, transitions: dict[int, int], link: int, longest: int, end: int) -> int:
        self._next.append(transitions)
        self._link.append(link)
        self._longest.append(longest)
        self._end.append(end)
        return len(self._next) - 1


class LookupDrafter(Drafter):
    name = "prompt lookup"
    is_free = True

    def __init__(self) -> None:
        self._matchers: list[Matcher] = []

    def propose(self, rows: Rows, draft: Draft) -> None:
        self._matchers = self._matchers or [Matcher() for _ in rows.texts]
        tokens = np.zeros(draft.open.shape, np.int64)
        confidence = np.zeros(draft.open.shape, np.float32)
        for row, (text, matcher) in enumerate(zip(rows.texts, self._matchers, strict=True)):
            guesses = self._copy(text, matcher, draft.vocab)
            for place, guess in zip(np.flatnonzero(draft.open[row]), guesses, strict=False):
                tokens[row, place], confidence[row, place] = guess
        if confidence.any():
            length = np.flatnonzero(confidence.any(0))[-1] + 1
            draft.add(torch.from_numpy(tokens[:, :length]), torch.from_numpy(confidence[:, :length]))

    def _copy(self, text: Sequence[int], matcher: Matcher, vocab: int) -> Iterator[tuple[int, float]]:
        """The tokens that followed the match, each with the confidence in it."""
        for token in text[matcher.size :]:
            matcher.add(token)
        length, end = matcher.match
        if not length:
            return
        for matched in itertools.count(length):
            token = text[end + (matched - length) % (len(text) - end)]  # a copy that overlaps itself repeats
            if not 0 <= token < vocab:  # such as an image's placeholder, which the target cannot write
                return
            yield token, matched / (matched + _EVEN_ODDS)
