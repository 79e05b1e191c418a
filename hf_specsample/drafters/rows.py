"""The text of each row. Rows are committed in lock-step, and only this file knows which have run ahead."""

import sys
from collections import deque

import numpy as np
import torch
from torch import Tensor

from ..runners.devices import upload
from ..stats import Origin, SpeculativeStats
from .draft import UNDECIDED, Draft


class Rows:
    def __init__(
        self,
        prompt: Tensor,
        stats: SpeculativeStats,
        *,
        padding: int | None = None,
        ends: int | list[int] | None = None,
        max_length: int | None = None,
    ) -> None:
        """`padding` fills finished rows; with None they go on being sampled, as in plain `generate`.

        `ends` are the end-of-sequence tokens.
        """
        self.ids = prompt  # [batch, length], the committed tokens
        self.texts: list[list[int]] = prompt.tolist()  # on the host: each row's committed tokens, then decided ones
        self.max_length = max_length or sys.maxsize
        self.vocab = sys.maxsize  # the target's, once it has read the prompt
        self._padding = padding
        self._ends = np.asarray([] if ends is None else ends)
        self._stats = stats
        self._finished = [False] * len(prompt)
        # For each decided token that waits to be committed: its origin, and its place in the draft that it met.
        self._waiting: list[deque[tuple[Origin, int]]] = [deque() for _ in self.texts]

    @property
    def length(self) -> int:
        return self.ids.shape[1]

    @property
    def done(self) -> bool:
        return all(self._finished)

    @property
    def may_end_early(self) -> bool:
        return self._padding is not None

    def draft(self, room: int) -> Draft:
        """An empty draft of at most `room` columns. A row that is ahead drafts its own decided tokens."""
        decided = np.full((len(self.texts), room + 1), UNDECIDED)
        for row, text in enumerate(self.texts):
            ahead = text[self.length : self.length + room + 1]
            decided[row, : len(ahead)] = ahead
            if self._is_padded(row):
                decided[row] = self._padding
        is_open = decided == UNDECIDED
        on_device = None if is_open.all() else upload(torch.from_numpy(decided), self.ids.device)
        return Draft(self.ids, self.length, self.vocab, is_open[:, :room], on_device, planned=room)

    def end_in(self, draft: Draft) -> bool:
        """Whether `draft` ends every row. A model is often sure of what follows its reply, and would draft on."""
        if not self.may_end_early or not draft.ids.is_cpu:  # elsewhere, to look would wait for the device
            return False
        has_end = np.isin(draft.tokens.numpy(), self._ends).any(1)
        return bool(has_end.any() and (has_end | ~draft.open.any(1)).all())

    def count_round(self, draft: Draft) -> None:
        self._stats.rounds += 1
        self._stats.drafted += int(draft.open[:, : draft.length].sum())
        by_position = self._stats.accepted_by_position
        by_position.extend([0] * (draft.length - len(by_position)))

    def decide(self, row: int, tokens: list[int], drafted: list[int], place: int) -> None:
        """`tokens` follow the committed ones in `row`, whose draft is `drafted`. The first stands at `place` in it."""
        if self._is_padded(row):
            return
        for index in range(len(self._waiting[row]), len(tokens)):
            origin: Origin = "bonus"
            if place + index < len(drafted):
                origin = "accepted" if tokens[index] == drafted[place + index] else "recovered"
            self.texts[row].append(tokens[index])
            self._waiting[row].append((origin, place + index))

    def has_column(self) -> bool:
        """Whether every row has its next token."""
        return all(waiting or self._is_padded(row) for row, waiting in enumerate(self._waiting))

    def commit(self) -> tuple[list[int], list[Origin]]:
        """Move on by a column. Returns its tokens and their origins."""
        origins: list[Origin] = []
        for row, waiting in enumerate(self._waiting):
            if self._is_padded(row) and self._padding is not None:
                self.texts[row].append(self._padding)
            origin, place = waiting.popleft() if waiting else ("bonus", 0)
            origins.append(origin)
            if origin == "accepted":
                self._stats.accepted += 1
                self._stats.accepted_by_position[place] += 1
        tokens = [text[self.length] for text in self.texts]
        column = torch.tensor(tokens, device="cpu")[:, None]
        self.ids = torch.cat([self.ids, upload(column, self.ids.device)], 1)
        self._stats.new_tokens += 1
        return tokens, origins

    def finish(self, stopped: list[bool]) -> None:
        """The stopping criteria's word on the last committed column."""
        for row in np.flatnonzero(stopped).tolist():
            self._finished[row] = True
            if self._is_padded(row):
                self._waiting[row].clear()
                del self.texts[row][self.length :]

    def forget_ahead(self) -> None:
        """Take back the tokens that are decided and not yet committed."""
        for text, waiting in zip(self.texts, self._waiting, strict=True):
            waiting.clear()
            del text[self.length :]

    def _is_padded(self, row: int) -> bool:
        return self._finished[row] and self._padding is not None
