"""Drafting by copying what followed the longest earlier match of the text's end."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .base import Guess, Proposal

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
        state, new = self._last, self._state({}, 0, self.size, self.size)
        while state >= 0 and token not in self._next[state]:
            self._next[state][token] = new
            state = self._link[state]
        if state >= 0:
            self._link[new] = self._split(state, token)
        self._last, suffix = new, self._link[new]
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


class LookupDrafter:
    def __init__(self, width: int) -> None:
        """Ids from `width` up, such as image placeholders, are not the target's to write."""
        self._width = width
        self._matchers: list[Matcher] = []
        self._tokens, self._confidence = np.zeros((0, 0), np.int64), np.zeros((0, 0))

    def start(self, ids: Tensor) -> None:
        self._read(ids.tolist())

    def preview(self, proposal: Proposal, columns: int) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that `propose` will give this round and its confidence, 0 where it has none: [batch, columns]."""
        self._read(proposal.rows)
        tokens, confidence = np.zeros((len(proposal.rows), columns), np.int64), np.zeros((len(proposal.rows), columns))
        for index, (row, matcher, ahead) in enumerate(zip(proposal.rows, self._matchers, proposal.ahead, strict=True)):
            length, end = matcher.match
            for step in range(columns - ahead if length else 0):
                token = row[end + step % (len(row) - end)]  # a copy that overlaps itself repeats
                if not 0 <= token < self._width:
                    break
                tokens[index, ahead + step] = token
                confidence[index, ahead + step] = (length + step) / (length + step + _EVEN_ODDS)
        self._tokens, self._confidence = tokens, confidence
        return tokens, confidence

    def propose(self, proposal: Proposal) -> Guess | None:
        place = proposal.length
        if place >= self._tokens.shape[1] or not self._confidence[:, place:].any():
            return None
        return Guess(torch.from_numpy(self._tokens[:, place]), torch.from_numpy(self._confidence[:, place]))

    def rewind(self, length: int) -> None:
        """It reads decided tokens only, so there is nothing to take back."""

    def _read(self, rows: Sequence[Sequence[int]]) -> None:
        self._matchers = self._matchers or [Matcher() for _ in rows]
        for row, matcher in zip(rows, self._matchers, strict=True):
            for token in row[matcher.size :]:
                matcher.add(token)
