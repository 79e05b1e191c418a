"""The target: it reads prompts, scores drafts, and says how long those may be."""

import weakref
from collections.abc import MutableMapping, Sequence
from typing import Any

from ..runners import compat
from ..runners.base import Scored, Taps
from ..runners.cpu.swap import scoring
from ..runners.ranks import Ranks
from ..runners.reader import Reader
from ..runners.texts import Excerpt, Text
from ..stats import SpeculativeStats
from .limits import Limits


class Target:
    """Over a store that is ours alone, and with no code of the user's between its passes.

    `CallTarget` adds what a call of `generate` needs.
    """

    def __init__(self, model: Any, reader: Reader, taps: Taps, stats: SpeculativeStats, longest: int) -> None:
        """`longest` is the most tokens in a draft."""
        self.reader = reader
        self.device = compat.input_device(model)  # of the ids
        self.ranks = Ranks(model)
        self.fallback: str | None = None  # why no more drafts may be scored
        self.cached: MutableMapping[Text, int] = weakref.WeakKeyDictionary()  # the tokens that each joined with
        self._model, self._taps, self._stats, self._longest = model, taps, stats, longest
        self._limits = Limits(model)

    def next_prompts(self, texts: Sequence[Text], budget: int | None, *, waits: bool) -> tuple[list[Text], list[int]]:
        """Which of the unread `texts` go into the next pass, and up to which column. `waits` is as for a wave."""
        reused, wave, ends = self.reader.reused, [], []
        for text in self.reader.wave(texts, self.device, waits=waits, budget=budget):
            read = text.count(self.reader.read[text])
            self.cached.setdefault(text, read)
            end = self.reader.forks.get(text, text.prompt)
            count = text.count(end) - read
            if budget is None or budget > 0:
                wave.append(text)
                ends.append(end if budget is None or count <= budget else text.column_after(read + budget))
            budget = budget and max(budget - count, 0)
        self._stats.cached_tokens += self.reader.reused - reused
        return wave, ends

    def read(self, prompts: Excerpt) -> Scored:
        return self._run(prompts, 1)

    def prepare(self) -> None:
        """Before each round."""

    def room(self, length: int) -> int:
        """How many draft tokens may follow `length` columns of a text."""
        if not self._longest or self.fallback:
            return 0
        room, self.fallback = self._limits.room(length, self._surplus())
        return min(room, self._longest)

    def score(self, draft: Excerpt) -> Scored:
        """A pass over each row's newest token and the draft after it."""
        with scoring():
            return self._run(draft, draft.length + 1)

    def score_after_nan(self, draft: Excerpt) -> Scored:
        """Again, as the latest pass held NaN."""
        self.fallback = "the target's logits held NaN"
        self.keep(draft.texts)
        self.reader.runner.store.scrub()
        return self.score(draft)

    def keep(self, texts: Sequence[Text]) -> None:
        self.reader.keep({text: text.settled for text in texts})

    def leave(self, texts: Sequence[Text]) -> None:
        for text in texts:
            if text in self.reader.rows:
                self.keep([text])
                self.reader.leave(text)

    def has_changed(self) -> bool:
        """Whether the user's code has just changed the model. Logits from before then no longer hold."""
        return False

    def _run(self, excerpt: Excerpt, logits: int) -> Scored:
        scored = self.reader.run(excerpt, logits, self._taps)
        self._stats.scored_tokens += scored.size
        return scored

    def _surplus(self) -> int:
        """How many more tokens the cache holds than the ids do, as after a prompt of embeddings."""
        return 0
