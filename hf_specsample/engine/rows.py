"""The rows of one request. Each decides its tokens at its own pace, and they are committed a whole column at a time."""

import sys
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..runners.devices import upload
from ..runners.texts import Text
from ..sampling.noise import SharedNoise
from ..stats import Origin, SpeculativeStats

LONGEST_LEAD = 128  # columns; a row that is so far ahead of the committed ones waits
_SHORTEST_LEAD = 8
_NOISE_BYTES = 256 << 20  # that a lead may hold


class Ending(NamedTuple):
    """What the stopping criteria are sure to do."""

    stops: Sequence[int] = ()  # the end-of-sequence tokens
    max_length: int = sys.maxsize
    padding: int | None = None  # it fills finished rows; with None they go on being sampled, as in plain `generate`


class Source(NamedTuple):
    """Of a decided token."""

    origin: Origin = "bonus"
    column: int = 0  # in the draft that it met
    drafter: str = ""


class Reply(Text):
    """A prompt, its committed tokens, and then those that are only decided."""

    def __init__(self, rows: "Rows", index: int, tokens: Sequence[int], mask: np.ndarray | None) -> None:
        super().__init__(tokens, mask)
        self._rows, self.index = weakref.ref(rows), index  # a cycle would keep the model and the noise after the call
        self.waiting: deque[Source] = deque()  # for each decided token
        self.is_finished = False  # by the stopping criteria
        self.end = sys.maxsize  # the column at which its padding begins
        self.failure: tuple[int, Tensor] | None = None  # a column whose scores are no distribution, and those

    @property
    def rows(self) -> "Rows":
        rows = self._rows()
        assert rows is not None
        return rows

    @property
    def is_padded(self) -> bool:
        return self.is_finished and self.rows.ending.padding is not None

    @property
    def has_ended(self) -> bool:
        """Whether it needs no more tokens."""
        ending, length = self.rows.ending, len(self.tokens)
        has_stop = length > self.prompt and self.tokens[-1] in ending.stops
        return self.rows.done or self.is_padded or has_stop or length >= ending.max_length or self.failure is not None

    @property
    def predicted(self) -> Sequence[int]:
        """What the user expects it to be."""
        return self.rows.predicted[self.index]

    def earlier(self) -> Text | None:
        texts = self.rows.earlier()
        return texts and texts[self.index]  # type: ignore[return-value]

    def decide(self, column: int, tokens: Sequence[int], drafted: Sequence[int], first: int, drafter: str) -> None:
        """`tokens` are for the columns from `column` on, which is the one at `first` in the draft `drafted`."""
        for index in range(len(self.tokens) - column, len(tokens)):
            if self.has_ended:
                return
            origin: Origin = "bonus"
            if first + index < len(drafted):
                origin = "accepted" if tokens[index] == drafted[first + index] else "recovered"
            self.tokens.append(tokens[index])
            self.waiting.append(Source(origin, first + index, drafter))

    def forget_ahead(self) -> None:
        self.waiting.clear()
        del self.tokens[self.rows.length :]
        self.settled, self.failure = min(self.settled, self.rows.length), None


class Rows:
    def __init__(
        self,
        prompts: Sequence[Sequence[int]],
        sampler: Any,
        stats: SpeculativeStats,
        *,
        masks: np.ndarray | None = None,
        ending: Ending = Ending(),  # noqa: B008
        noise: SharedNoise,
        earlier: Callable[[], list[Text] | None] = lambda: None,
        hidden: int = 0,
        predicted: Sequence[Sequence[int]] | None = None,
    ) -> None:
        """`prompts` have one length. Their first `hidden` columns are padding that processors and criteria do not see.

        `noise` begins at the column after them. `earlier` gives what precedes each in the target's cache.
        """
        self.sampler, self.ending, self.earlier, self.hidden = sampler, ending, earlier, hidden
        self.replies = [Reply(self, row, ids, None if masks is None else masks[row]) for row, ids in enumerate(prompts)]
        self.predicted = predicted or [()] * len(prompts)
        self.length = len(prompts[0])  # the committed columns
        self.done = False
        self.error: Exception | None = None  # which ended them, where other requests carry on
        self.noise = noise
        self._stats = stats

    def ids(self, device: torch.device) -> Tensor:
        """[rows, columns], the committed tokens."""
        ids = np.stack([np.array(reply.tokens[self.hidden : self.length]) for reply in self.replies])
        return upload(torch.from_numpy(ids), device)

    def new_tokens(self) -> list[list[int]]:
        return [reply.tokens[reply.prompt : self.length].tolist() for reply in self.replies]

    def noise_at(self, column: int, logits: Tensor) -> Tensor:
        """[rows, vocab], for any `logits` of that vocab. A committed column's is gone, and the next one's stands in."""
        column = self.length if self.done else max(column, self.length)
        return self.noise.at(column, torch.Size([len(self.replies), logits.shape[-1]]), logits.device)

    def longest_lead(self, vocab: int) -> int:
        if not self.sampler.shares_noise:
            return LONGEST_LEAD
        return min(max(_NOISE_BYTES // (4 * vocab * len(self.replies)), _SHORTEST_LEAD), LONGEST_LEAD)

    def has_column(self) -> bool:
        """Whether every row has its next token. Raises as plain `generate` does if one can have none."""
        for reply in self.replies:
            if reply.failure is not None and reply.failure[0] == self.length and not self.done:
                torch.multinomial(reply.failure[1].softmax(-1).cpu(), 1)
        return not self.done and all(reply.waiting or reply.is_padded for reply in self.replies)

    def commit(self) -> tuple[list[int], list[Origin]]:
        """Move on by a column. Returns its tokens and their origins."""
        stats, origins = self._stats, []
        for reply in self.replies:
            if reply.is_padded and self.ending.padding is not None:
                reply.tokens.append(self.ending.padding)
            origin, column, drafter = reply.waiting.popleft() if reply.waiting else Source()
            origins.append(origin)
            stats.total_tokens += not reply.is_padded
            if origin == "accepted":
                stats.accepted += 1
                stats.accepted_by_position[column] += 1
                stats.drafters[drafter] = stats.drafters.get(drafter, 0) + 1
        self.length += 1
        self.noise.advance(self.length)
        return [reply.tokens[self.length - 1] for reply in self.replies], origins

    def finish(self, stopped: Sequence[bool]) -> None:
        """The stopping criteria's word on the last committed column."""
        for reply, is_stopped in zip(self.replies, stopped, strict=True):
            if is_stopped and not reply.is_finished:
                reply.is_finished = True
                if reply.is_padded:
                    reply.end = self.length
                    reply.forget_ahead()
        self.done = all(reply.is_finished for reply in self.replies)

    def fail(self, error: Exception) -> None:
        self.error, self.done = error, True
