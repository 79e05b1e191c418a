"""Each row's decided tokens, on the host. Rows are committed in lock-step, so some are ahead of the output."""

import sys
from collections import deque

import torch
from torch import Tensor

from ..drafters.base import UNDECIDED, Proposal
from ..stats import Origin, SpeculativeStats


class Ledger:
    def __init__(self, prompt: Tensor, padding: int | None, stats: SpeculativeStats) -> None:
        """`padding` fills finished rows; with None they go on being sampled, as in plain `generate`."""
        self.rows: list[list[int]] = prompt.tolist()
        self._length = prompt.shape[1]
        self._padding = padding
        self._stats = stats
        self._padded = [False] * len(self.rows)
        # For each token that waits to be committed: where it came from, and its place in that round's draft.
        self._waiting: list[deque[tuple[Origin, int]]] = [deque() for _ in self.rows]

    def blank_proposal(self, ids: Tensor, room: int) -> Proposal:
        """An empty draft after the committed `ids`, which may grow to `room` tokens."""
        ahead = [
            sys.maxsize if padded else len(waiting) for padded, waiting in zip(self._padded, self._waiting, strict=True)
        ]
        proposal = Proposal(ids, self._length, self.rows, ahead)
        if any(ahead):
            decided = [
                (row[self._length :] + [self._padding if padded else UNDECIDED] * (room + 1))[: room + 1]
                for row, padded in zip(self.rows, self._padded, strict=True)
            ]
            proposal.decided = torch.tensor(decided, device="cpu").to(ids.device, non_blocking=True)
        return proposal

    def decide(self, row: int, token: int, origin: Origin, place: int) -> None:
        if not self._padded[row]:
            self.rows[row].append(token)
            self._waiting[row].append((origin, place))

    def has_column(self) -> bool:
        return all(padded or waiting for padded, waiting in zip(self._padded, self._waiting, strict=True))

    def take_column(self) -> tuple[list[int], list[Origin]]:
        origins: list[Origin] = []
        for row, padded, waiting in zip(self.rows, self._padded, self._waiting, strict=True):
            if padded and self._padding is not None:
                row.append(self._padding)
            origin, place = waiting.popleft() if waiting else ("bonus", 0)
            origins.append(origin)
            if origin == "accepted":
                self._stats.accepted += 1
                self._stats.accepted_by_position[place] += 1
        self._length += 1
        self._stats.new_tokens += 1
        return [row[self._length - 1] for row in self.rows], origins

    def finish(self, finished: list[bool]) -> None:
        for row, done in enumerate(finished):
            if done and self._padding is not None and not self._padded[row]:
                self._padded[row] = True
                self._waiting[row].clear()
                del self.rows[row][self._length :]

    def count_draft(self, proposal: Proposal) -> None:
        self._stats.rounds += 1
        self._stats.drafted += sum(max(proposal.length - ahead, 0) for ahead in proposal.ahead)
        by_position = self._stats.accepted_by_position
        by_position.extend([0] * (proposal.length - len(by_position)))
