"""What a distillation gained, on prompts that it did not train on."""

import math
from dataclasses import dataclass

from ..tools.text.tables import markdown
from .evaluation import Totals, mean
from .timing import Speed

_LEAST_GAIN = 0.01  # in overlap
_STANDARD_ERRORS = 2
_LEAST_SPEEDUP = 1.05  # smaller differences come and go between runs


@dataclass
class Report:
    before: list[Totals]
    after: list[Totals]
    speeds: list[Speed]  # with no draft, before and after; empty if not timed
    timed_prompts: int
    draft_length: int
    kept_start: bool = False  # the draft that training began with was saved, in place of the trained one

    @property
    def gain(self) -> float:
        return mean(self.after) - mean(self.before)

    @property
    def standard_error(self) -> float:
        """Of the gain, between prompts: the tokens of one answer are not independent."""
        if (count := len(self.before)) < 2:
            return math.inf
        gain = self.gain
        pairs = zip(self.before, self.after, strict=True)
        squares = sum((new.overlap - old.overlap - gain * old.tokens) ** 2 for old, new in pairs)
        return math.sqrt(squares * count / (count - 1)) / sum(total.tokens for total in self.before)

    def __str__(self) -> str:
        rows = [
            ["", "no draft", "before", "after"],
            ["overlap", "", f"{mean(self.before):.3f}", f"{mean(self.after):.3f}"],
            *_speed_rows(self.speeds),
        ]
        measured = _scope(self.before, self.timed_prompts, self.draft_length)
        return "\n".join([markdown(rows), "", measured, self._on_overlap(), *self._on_speed()])

    def _on_overlap(self) -> str:
        if self.kept_start:
            return f"Result: no gain. Overlap moved by {self.gain:+.3f}, so the draft is saved as it was before."
        if math.isinf(self.standard_error):
            return f"Result: no gain shown. Overlap moved by {self.gain:+.3f}, but one held-out prompt proves nothing."
        change = f"{self.gain:+.3f} (standard error {self.standard_error:.3f})"
        if self.gain >= max(_LEAST_GAIN, _STANDARD_ERRORS * self.standard_error):
            return f"Result: overlap gained {change}."
        return f"Result: no gain. Overlap moved by {change}; keep the draft that you started from."

    def _on_speed(self) -> list[str]:
        if not self.speeds:
            return []
        _, before, after = (speed.tokens_per_second for speed in self.speeds)
        line = f"Speed: {after / before:.2f} times the old draft's"
        # Both drafts cost the same a step, so speed without longer rounds is the clock's noise.
        longer_rounds = self.speeds[2].tokens_per_round > self.speeds[1].tokens_per_round
        line += "" if longer_rounds and after / before >= _LEAST_SPEEDUP else " (no gain)"
        return [f"{line}, {_against_no_draft(self.speeds[0], self.speeds[2])}"]


@dataclass
class HeadReport:
    totals: list[Totals]
    curve: list[tuple[int, float]]  # answer tokens trained on, and the overlap then
    speeds: list[Speed]  # with no draft and with the head; empty if not timed
    timed_prompts: int
    draft_length: int

    def __str__(self) -> str:
        curve = [["tokens trained on", "overlap"], *([f"{tokens:,}", f"{value:.3f}"] for tokens, value in self.curve)]
        rows = [["", "no draft", "head"], ["overlap", "", f"{mean(self.totals):.3f}"], *_speed_rows(self.speeds)]
        lines = [markdown(curve), "", markdown(rows), "", _scope(self.totals, self.timed_prompts, self.draft_length)]
        if self.speeds:
            lines.append(f"Speed: {_against_no_draft(*self.speeds)}")
        return "\n".join(lines)


def _speed_rows(speeds: list[Speed]) -> list[list[str]]:
    if not speeds:
        return []
    return [
        ["tokens a round", *(f"{speed.tokens_per_round:.2f}" for speed in speeds)],
        ["tokens a second", *(f"{speed.tokens_per_second:.1f}" for speed in speeds)],
    ]


def _scope(totals: list[Totals], timed_prompts: int, draft_length: int) -> str:
    text = f"Overlap is over {sum(total.tokens for total in totals)} tokens of {len(totals)} held-out prompts."
    if timed_prompts:
        text += f" The decoder ran on {timed_prompts} of them, drafting {draft_length} tokens a round."
    return text


def _against_no_draft(plain: Speed, drafted: Speed) -> str:
    ratio = drafted.tokens_per_second / plain.tokens_per_second
    ending = "." if ratio >= _LEAST_SPEEDUP else ": at this length, the draft does not pay here."
    return f"{ratio:.2f} times that of no draft{ending}"
