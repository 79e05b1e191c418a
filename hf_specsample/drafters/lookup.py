"""Prompt lookup: drafting by copying what followed the longest earlier match of the text's end."""

import itertools
import weakref
from collections import defaultdict, deque
from collections.abc import Iterator, MutableMapping, Sequence

from ..runners.texts import Text
from .copying import CopyingDrafter, Guess
from .draft import Draft

_PLACES = 8  # that are kept for a pair of tokens
_LONGEST_MATCH = 32  # in a sibling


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

    def match_after(self, tokens: Sequence[int]) -> tuple[int, int]:
        """Like `match`, if `tokens` were to follow. They are not added, so it is a match in what came before them."""
        state, length = self._last, self.size
        for token in tokens:
            while state and token not in self._next[state]:
                state = self._link[state]
                length = self._longest[state]
            if token in self._next[state]:
                state, length = self._next[state][token], length + 1
        return (length, self._end[state]) if tokens else self.match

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


class Siblings:
    """The replies to one prompt, which repeat each other. A pair of tokens leads to its latest places."""

    def __init__(self) -> None:
        self._places: dict[tuple[int, int], deque[tuple[Text, int]]] = defaultdict(lambda: deque(maxlen=_PLACES))
        self._noted: dict[Text, int] = {}

    def note(self, text: Text) -> None:
        for end in range(self._noted.get(text, max(text.prompt, 2)), len(text.tokens)):
            self._places[text.tokens[end - 2], text.tokens[end - 1]].append((text, end))
        self._noted[text] = max(len(text.tokens), 2)

    def match(self, text: Text) -> tuple[int, Sequence[int]]:
        """The length of the longest match of its end in another reply, and what followed there."""
        best: tuple[int, Sequence[int]] = 0, ()
        for other, end in self._places.get((text.tokens[-2], text.tokens[-1]), ()) if len(text.tokens) > 1 else ():
            # A match that runs into the prompt says little: the two were drawn independently from there.
            most = min(end - other.prompt, len(text.tokens) - text.prompt, _LONGEST_MATCH)
            length = next(
                (back for back in range(most) if other.tokens[end - 1 - back] != text.tokens[-1 - back]), most
            )
            if other is not text and length > best[0]:
                best = length, other.tokens[end:]
        return best


class LookupDrafter(CopyingDrafter):
    name = "prompt lookup"

    def __init__(self, *, is_standby: bool = False) -> None:
        self.is_standby = is_standby
        self._matchers: dict[Text, tuple[Matcher, Siblings]] = {}
        self._siblings: MutableMapping[bytes, Siblings] = weakref.WeakValueDictionary()  # by the prompt

    def propose(self, draft: Draft) -> None:
        for text in draft.texts:
            if text not in self._matchers:
                self._matchers[text] = (
                    Matcher(),
                    self._siblings.setdefault(text.unpadded(text.prompt).tobytes(), Siblings()),
                )
            self._matchers[text][1].note(text)
        super().propose(draft)

    def leave(self, text: Text) -> None:
        if text in self._matchers:
            self._matchers.pop(text)[1].note(text)

    def _guesses(self, text: Text, drafted: Sequence[int]) -> Iterator[Guess]:
        """The tokens that followed the longest match."""
        matcher, siblings = self._matchers[text]
        for token in text.tokens[matcher.size :]:
            matcher.add(token)
        own, end = matcher.match_after(drafted)
        length, following = (0, ()) if drafted else siblings.match(text)
        if own and own >= length:  # a copy that overlaps itself repeats
            length, following = own, itertools.cycle(itertools.chain(text.tokens[end:], drafted))  # type: ignore[assignment]
        for matched, token in enumerate(following, length):
            yield token, _confidence(matched)


def _confidence(matched: int) -> float:
    """In recorded replies, matches of 1, 2, 4 and 10 or more tokens went on 16, 45, 70 and 96% of the time."""
    return (matched**2 - 0.8) / (matched**2 + 6)
