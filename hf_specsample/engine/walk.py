"""Walking along a scored draft: each row decides its tokens, and whole columns are committed."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from ..runners.base import Scored
from ..runners.ranks import Ranks
from ..stats import Origin
from .parts import Part
from .rows import Rows
from .sampler import Verdict


class Column(NamedTuple):
    """One committed token for each row of a request."""

    rows: Rows
    tokens: list[int]
    origins: list[Origin]
    record: "Record | None"  # unless its rows decided them in different passes


class Record(NamedTuple):
    """Where to find what plain `generate` would have recorded beside a column."""

    verdict: Verdict
    place: int  # among the verdict's columns
    scored: Scored
    column: int  # among the logits of `scored`


class Spoilt(Exception):
    """A draft token put NaN into the pass. Nothing has been decided from it."""


def walk(
    part: Part, scored: Scored, drafter: str, highest: Tensor | None, ranks: Ranks, *, in_step: bool
) -> Iterator[Column]:
    """`in_step` says that the rows of a request were all fed from one column, and must have one pass's logits for each.

    The whole draft is judged at once, unless a processor keeps state: it must never see a prefix that is then rejected.
    `highest` is the greatest logit of a pass with a draft, which shows any NaN.
    """
    sampler, requests = part.sampler, part.requests
    first, width = max(requests[0].length - part.starts[0], 0), min(part.length + 1, scored.logits.shape[1])
    span = 1 if sampler.is_stateful else max(width - first, 1)
    if sampler.is_stateful:
        requests[0].noise.give_back()  # a processor that draws random numbers must find them in their usual order
        if highest is not None and ranks.agree(highest.isnan()):
            raise Spoilt
    logits = part.of(scored.logits).to(part.tokens.device)
    graphs = scored.graphs if logits.device == scored.logits.device else None  # the ids may be on the host
    for start in range(first, width, span):
        judged = logits if span == logits.shape[1] else logits[:, start : start + span]
        verdict = sampler.verify(part, judged, range(start, start + span), highest, graphs)
        if verdict.is_spoilt:
            raise Spoilt
        _decide(part, verdict, start, drafter)
        for rows in requests:
            yield from _commit(rows, part, verdict, start, scored, in_step=in_step or len(rows.replies) == 1)
        if sampler.is_stateful and (requests[0].done or not _was_fed(part, verdict, start + 1)):
            return


def _decide(part: Part, verdict: Verdict, first: int, drafter: str) -> None:
    for row, (reply, start) in enumerate(zip(part.replies, part.starts, strict=True)):
        tokens, drafted, invalid = verdict.tokens[row], verdict.drafted[row], verdict.invalid[row]
        reply.decide(start + first, tokens, drafted, first, drafter)
        count = len(tokens)
        is_needed = reply.is_padded or not reply.has_ended
        if count < len(invalid) and invalid[count] and tokens == drafted[first : first + count] and is_needed:
            reply.failure = start + first + count, verdict.scores[row, count].clone()


def _commit(rows: Rows, part: Part, verdict: Verdict, first: int, scored: Scored, *, in_step: bool) -> Iterator[Column]:
    start = part.starts[part.replies.index(rows.replies[0])] if in_step else 0
    while True:
        column = rows.length - start
        # The next logits hold only if every row committed the token that the target was fed.
        if (
            in_step
            and len(rows.replies) > 1
            and not (column - first < len(verdict.invalid[0]) and _was_fed(part, verdict, column))
        ):
            return
        if not rows.has_column():
            return
        yield Column(rows, *rows.commit(), Record(verdict, column - first, scored, column) if in_step else None)


def _was_fed(part: Part, verdict: Verdict, count: int) -> bool:
    """Whether each row's text has the first `count` tokens of its draft."""
    rows = zip(part.replies, part.starts, verdict.drafted, strict=True)
    return count <= part.length and all(
        one.tokens[start : start + count].tolist() == own[:count] for one, start, own in rows
    )
