"""The round: draft, score, verify, keep."""

from collections.abc import Iterator, Sequence

import torch

from ..drafters.base import Drafter
from ..drafters.draft import Draft
from ..drafters.rows import Rows
from ..runners.ranks import Ranks
from .planning.planner import Planner
from .sampler import Column, Sampler
from .target import Target

_NO_TOKEN = -1


def rounds(
    target: Target, drafters: Sequence[Drafter], planner: Planner, sampler: Sampler, rows: Rows, ranks: Ranks
) -> Iterator[Column]:
    """Yields each column of tokens as it is committed. Whoever reads them ends the rounds, with `rows.finish`."""
    # The pass over the prompt is a round with an empty draft, so the first token waits for nothing else.
    draft = rows.draft(0)
    scored = target.read()
    rows.vocab = scored.logits.shape[-1]
    while True:
        rows.count_round(draft)
        yield from _while_unchanged(sampler.verify(rows, draft, scored), target, rows)
        if rows.length == draft.start:  # a draft token spoilt the pass with NaN
            scored = target.score_up_to_nan(draft.ids, scored)
            yield from _while_unchanged(sampler.verify(rows, draft, scored), target, rows)
        target.batch.keep(rows.length - 1)  # the newest token goes in with the next pass
        for drafter in drafters:
            drafter.observe(rows, scored)
        planner.observe(rows, scored)
        if rows.done:
            return

        room = min(target.room(rows.ids), rows.max_length - rows.length - 1)
        draft = _of_leader(planner.draft(rows, room), rows, room, ranks)
        scored = target.score(draft.ids)


def _while_unchanged(columns: Iterator[Column], target: Target, rows: Rows) -> Iterator[Column]:
    """The user's code runs for each column. If it changes the target, the later columns are the old model's."""
    for column in columns:
        yield column
        if not rows.done and target.has_changed():
            rows.forget_ahead()
            return


def _of_leader(draft: Draft, rows: Rows, room: int, ranks: Ranks) -> Draft:
    """With a sharded target only the first rank drafts. The others need its tokens to feed their shards."""
    if not ranks.sharded or not room:
        return draft
    tokens = ranks.agree(torch.nn.functional.pad(draft.tokens, (0, room - draft.length), value=_NO_TOKEN))
    if not ranks.leads:
        tokens = tokens[:, tokens[0] != _NO_TOKEN]
        draft = rows.draft(room)
        draft.add(tokens, torch.ones_like(tokens))
    return draft
