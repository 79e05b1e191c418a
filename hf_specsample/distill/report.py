"""What a distillation gained, on prompts that it did not train on."""

import math
from collections.abc import Sequence
from typing import Any

from ..tools.text.tables import markdown
from .evaluation import Totals, mean
from .timing import Speed

_LEAST_GAIN = 0.01  # in overlap
_STANDARD_ERRORS = 2
_LEAST_SPEEDUP = 1.05  # smaller differences come and go between runs


def figures(
    totals: dict[str, list[Totals]], speeds: Sequence[Speed] = (), timed_prompts: int = 0, draft_length: int = 0
) -> str:
    """A table of the drafts that `totals` names. `speeds` begin with that of no draft, and are empty if not timed."""
    rows = [["", "no draft", *totals], ["overlap", "", *(f"{mean(column):.3f}" for column in totals.values())]]
    answers = next(iter(totals.values()))
    scope = f"Overlap is over {sum(total.tokens for total in answers)} tokens of {len(answers)} held-out prompts."
    if speeds:
        rows.append(["tokens a round", *(f"{speed.tokens_per_round:.2f}" for speed in speeds)])
        rows.append(["tokens a second", *(f"{speed.tokens_per_second:.1f}" for speed in speeds)])
        scope += f" The decoder ran on {timed_prompts} of them, drafting {draft_length} tokens a round."
        scope += f"\nSpeed: {_on_speed(speeds)}"
    return f"{markdown(rows)}\n\n{scope}"


def verdict(before: list[Totals], after: list[Totals], *, kept_start: bool = False) -> str:
    """With `kept_start`, the draft that training began with was saved in place of the trained one."""
    gain = mean(after) - mean(before)
    if kept_start:
        return f"Result: no gain. Overlap moved by {gain:+.3f}, so the draft is saved as it was before."
    if (count := len(before)) < 2:
        return f"Result: no gain shown. Overlap moved by {gain:+.3f}, but one held-out prompt proves nothing."
    # The error is taken between prompts: the tokens of one answer are not independent.
    squares = sum((new.overlap - old.overlap - gain * old.tokens) ** 2 for old, new in zip(before, after, strict=True))
    error = math.sqrt(squares * count / (count - 1)) / sum(total.tokens for total in before)
    change = f"{gain:+.3f} (standard error {error:.3f})"
    if gain >= max(_LEAST_GAIN, _STANDARD_ERRORS * error):
        return f"Result: overlap gained {change}."
    return f"Result: no gain. Overlap moved by {change}; keep the draft that you started from."


def curve(log_history: list[dict[str, Any]], tokens_per_epoch: int) -> str:
    """At each evaluation: the answer tokens trained on so far, and the held-out overlap."""
    logged = (entry for entry in log_history if "eval_overlap" in entry)
    rows = ([f"{round(entry['epoch'] * tokens_per_epoch):,}", f"{entry['eval_overlap']:.3f}"] for entry in logged)
    return markdown([["tokens trained on", "overlap"], *rows])


def _on_speed(speeds: Sequence[Speed]) -> str:
    plain, old, new = speeds[0], speeds[-2], speeds[-1]
    text = ""
    if old is not plain:  # a head has no old one
        ratio = new.tokens_per_second / old.tokens_per_second
        # Both drafts cost the same a step, so speed without longer rounds is the clock's noise.
        is_gain = new.tokens_per_round > old.tokens_per_round and ratio >= _LEAST_SPEEDUP
        text = f"{ratio:.2f} times the old draft's{'' if is_gain else ' (no gain)'}, "
    ratio = new.tokens_per_second / plain.tokens_per_second
    ending = "." if ratio >= _LEAST_SPEEDUP else ": at this length, the draft does not pay here."
    return f"{text}{ratio:.2f} times that of no draft{ending}"
