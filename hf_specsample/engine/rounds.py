"""The round: draft, score, verify, keep."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ..drafters.base import Drafter
from ..drafters.draft import UNDECIDED, Draft
from ..runners.base import Scored
from ..runners.devices import upload
from ..runners.texts import no_tokens
from ..stats import SpeculativeStats
from .parts import parts_of
from .planning.planner import Planner, Pricing
from .processors import needs_all_rows
from .rows import Reply, Rows
from .target import Target
from .walk import Column, Spoilt, walk

_NO_TOKEN = -1


class Rounds:
    """Its methods yield each column as it is committed. Whoever reads them ends a request, with `Rows.finish`."""

    def __init__(
        self,
        target: Target,
        drafters: Sequence[Drafter],
        planner: Planner,
        stats: SpeculativeStats,
        *,
        in_step: bool = False,
        isolates: bool = False,
    ) -> None:
        """`in_step` keeps all rows in lock-step. With `isolates`, an error in sampling ends only its own requests."""
        self.replies: list[Reply] = []  # those that the target holds, or has yet to read
        self.unread: list[Reply] = []  # of those, the ones whose prompt it has not finished
        self._requests: list[Rows] = []  # theirs, which a reply does not keep alive
        self._target, self._drafters, self._planner, self._stats = target, drafters, planner, stats
        self._in_step, self._isolates = in_step, isolates
        self._has_drafted = False
        self._vocab = 0

    def add(self, rows: Rows) -> None:
        self._in_step |= len(rows.replies) > 1 and any(map(needs_all_rows, rows.sampler.processors))
        self._requests.append(rows)
        self.replies += rows.replies
        self.unread += rows.replies

    def to_the_end(self) -> Iterator[Column]:
        """For requests that are all there from the start. Their prompts count as one round."""
        self._stats.rounds += 1
        while self.unread:
            yield from self.read()
        while self.replies:
            yield from self.round()

    def read(self, budget: int | None = None, among: Sequence[Reply] = ()) -> Iterator[Column]:
        """One pass over prompts, of about `budget` tokens at most. The first token of each waits for nothing else."""
        self._planner.begin()
        texts, ends = self._target.next_prompts(among or self.unread, budget, waits=not self._is_in_step)
        read = dict(zip(texts, ends, strict=True))
        self.unread = [text for text in self.unread if read.get(text, -1) < text.prompt]
        draft = self._empty_draft(texts, np.array(ends, np.int64), 0)
        scored = self._target.read(draft)
        self._vocab = scored.logits.shape[-1]
        yield from self._settle(draft, scored)

    def round(self) -> Iterator[Column]:
        for reply in self.replies if self._is_in_step else ():  # one whose request is done must still be fed
            reply.tokens.extend([0] * (self._common_column() - len(reply.tokens)) if reply.rows.done else [])
        self._target.prepare()
        replies, starts = self._next_rows()
        room = min(self._target.room(start) for start in set(starts.tolist()))
        room = min(room, max(reply.rows.ending.max_length for reply in replies) - int(starts.min()) - 1)
        if room and not self._has_drafted:
            self._has_drafted = True
            is_batch = len(replies) > 1 and not self._is_in_step and not self._isolates
            self._in_step |= is_batch and any(drafter.needs_lock_step() for drafter in self._drafters)
        empty = functools.partial(self._empty_draft, replies, starts)
        draft = self._of_leader(self._planner.draft(empty, room, self._pricing()), empty, room)
        self._count(draft)
        yield from self._settle(draft, self._target.score(draft))

    def _settle(self, draft: Draft, scored: Scored) -> Iterator[Column]:
        while True:
            try:
                yield from self._verify(draft, scored)
                break
            except Spoilt:  # leave out draft tokens from the end, until the logits are numbers
                draft.cut(np.minimum(draft.lengths, draft.length - 1))
                scored = self._target.score_after_nan(draft)
        self._keep(draft)
        for drafter in self._drafters:
            drafter.observe(draft, scored)
        self._planner.observe(draft, scored)
        self.let_go()

    def _verify(self, draft: Draft, scored: Scored) -> Iterator[Column]:
        highest = scored.logits.amax() if draft.length else None
        pairs = enumerate(zip(draft.texts, draft.starts, strict=True))
        due = [index for index, (text, start) in pairs if start >= text.prompt and not text.rows.done]  # type: ignore[attr-defined]
        for part in parts_of(draft, due, lambda index, reply: max(reply.rows.length - draft.starts[index], 0)):
            try:
                for column in walk(part, scored, draft.drafter, highest, self._target.ranks, in_step=self._is_in_step):
                    yield column
                    # The user's code has run. If it changed the target, the later columns are the old model's.
                    if not column.rows.done and self._target.has_changed():
                        return self._forget_ahead()
            except Exception as error:
                if not self._isolates or isinstance(error, Spoilt):
                    raise
                failed = [reply for reply in part.replies if reply.failure is not None]
                for reply in failed or part.replies:
                    reply.rows.fail(error)
                yield from self._catch_up()

    def _catch_up(self) -> Iterator[Column]:
        """Commit what the failure of another request in their part has left waiting."""
        for rows in self._requests:
            while rows.has_column():
                yield Column(rows, *rows.commit(), None)

    def _keep(self, draft: Draft) -> None:
        """The newest token of a row goes in with the next pass."""
        common = self._common_column() if self._is_in_step else None
        for text, start, length in zip(draft.texts, draft.starts.tolist(), draft.lengths.tolist(), strict=True):
            known = min(len(text.tokens), text.end) if common is None else common  # type: ignore[attr-defined]
            text.settled = start if start < text.prompt else min(known - 1, start + length)
        self._target.keep(draft.texts)

    def let_go(self) -> None:
        """In lock-step, only once all have ended. The latest to have joined go first, which moves no other."""
        if self._is_in_step:
            ended = self.replies if all(reply.rows.done for reply in self.replies) else []
        else:
            reading = {reply.rows for reply in self.unread if not reply.rows.done}  # they may copy from a sibling
            ended = [reply for reply in self.replies if reply.has_ended and reply.rows not in reading]
        self._target.leave(ended[::-1])
        for drafter in self._drafters:
            for reply in ended[::-1]:
                drafter.leave(reply)
        gone = set(ended)
        self.replies, self.unread = ([one for one in own if one not in gone] for own in (self.replies, self.unread))
        self._requests = list(dict.fromkeys(reply.rows for reply in self.replies))

    def _forget_ahead(self) -> None:
        self._in_step = True
        self.replies = [reply for rows in self._requests for reply in rows.replies]
        for reply in self.replies:
            reply.forget_ahead()

    @property
    def _is_in_step(self) -> bool:
        return self._in_step or self._target.reader.runner.is_lock_step

    def _pricing(self) -> Pricing:
        samplers = {reply.rows.sampler for reply in self.replies}
        may_discard = all(sampler.ignores_draft for sampler in samplers)
        return Pricing(
            may_discard=may_discard,
            in_step=self._is_in_step,
            rows_run_ahead=not any(sampler.is_stateful for sampler in samplers),
            by_row=may_discard and not self._is_in_step and self._target.reader.runner.skips_padding,
            waits_for_all=not self._isolates,
        )

    def _common_column(self) -> int:
        """In lock-step, that at which the next draft begins."""
        requests = {reply.rows for reply in self.replies}
        return min((rows.length for rows in requests if not rows.done), default=max(rows.length for rows in requests))

    def _next_rows(self) -> tuple[list[Reply], np.ndarray]:
        """The rows of this round, and the column at which each one's draft begins."""
        if self._is_in_step:
            return self.replies, np.full(len(self.replies), self._common_column())
        unread = set(self.unread)
        replies = [reply for reply in self.replies if reply not in unread and self._may_go_on(reply)]
        replies.sort(key=lambda reply: self._target.reader.rows[reply].index)  # type: ignore[attr-defined]
        return replies, np.array([len(reply.tokens) for reply in replies])

    def _may_go_on(self, reply: Reply) -> bool:
        """A row that is ahead waits at a boundary too: plain `generate` may never get there, or may raise there."""
        lead = len(reply.tokens) - reply.rows.length
        return not lead or (lead < reply.rows.longest_lead(self._vocab) and self._target.room(len(reply.tokens)) > 0)

    def _empty_draft(self, replies: Sequence[Any], starts: np.ndarray, room: int) -> Draft:
        """In lock-step, a row that is ahead drafts its own decided tokens."""
        device = self._target.device
        left = np.array([0 if reply.has_ended else reply.rows.ending.max_length for reply in replies]) - starts - 1
        wanted, decided = np.arange(room) < left[:, None], None
        if self._is_in_step:
            known = np.full((len(replies), room + 1), UNDECIDED)
            for row, reply, start in zip(known, replies, starts.tolist(), strict=True):
                ahead = reply.tokens[start : start + room + 1]
                row[: len(ahead)] = ahead
                if reply.is_padded:
                    row[:] = reply.rows.ending.padding
            wanted &= known[:, :room] == UNDECIDED
            decided = None if (known == UNDECIDED).all() else upload(torch.from_numpy(known), device)
        stops = sorted({token for reply in replies for token in reply.rows.ending.stops})
        tokens = no_tokens(len(replies), device)
        return Draft(
            replies, starts, tokens, vocab=self._vocab, wanted=wanted, decided=decided, stops=stops, planned=room
        )

    def _count(self, draft: Draft) -> None:
        stats = self._stats
        stats.rounds += 1
        stats.drafted += int((draft.wanted & (np.arange(draft.room) < draft.lengths[:, None])).sum())
        stats.accepted_by_position.extend([0] * (draft.length - len(stats.accepted_by_position)))

    def _of_leader(self, draft: Draft, empty: Any, room: int) -> Draft:
        """With a sharded target only the first rank drafts. The others need its tokens to feed their shards."""
        ranks = self._target.ranks
        if not ranks.sharded or not room:
            return draft
        tokens = ranks.agree(torch.nn.functional.pad(draft.tokens, (0, room - draft.length), value=_NO_TOKEN))
        name = ranks.agree_on(draft.drafter)
        if not ranks.leads:
            tokens = tokens[:, tokens[0] != _NO_TOKEN]
            draft = empty(room)
            draft.add(tokens, torch.ones_like(tokens))
            draft.drafter = name
        return draft
