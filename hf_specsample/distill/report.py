"""What a distillation gained, on prompts that it did not train on."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tqdm.auto import tqdm

from .. import compat
from ..plugin.dispatch import last_stats
from ..plugin.entry import generate
from .evaluation import Totals, mean
from .samples import Sample

_LEAST_GAIN = 0.01  # in overlap
_LEAST_SPEEDUP = 1.05  # smaller differences come and go between runs


@dataclass
class Speed:
    tokens: int = 0
    rounds: int = 0
    seconds: float = 0.0

    @property
    def tokens_per_round(self) -> float:
        return self.tokens / self.rounds

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds


def race(
    target: Any, drafts: Sequence[Any], samples: Sequence[Sample], settings: dict[str, Any], draft_length: int
) -> list[Speed]:
    """The real decoder with each of `drafts` (None: no draft), prompt reading included.

    The drafts take turns on each prompt, and coupled sampling gives them all the same text to produce.
    """
    speeds, device = [Speed() for _ in drafts], compat.input_device(compat.base_model(target))

    def decode(draft: Any, sample: Sample, seed: int, speed: Speed, **changes: Any) -> None:
        ids = torch.tensor([sample.prompt], device=device)
        config = dict(
            draft_length=0 if draft is None else draft_length, verification="coupled", lookup=False, seed=seed
        )
        inputs = dict(input_ids=ids, attention_mask=torch.ones_like(ids), assistant_model=draft)
        began = time.perf_counter()
        output = generate(target, **inputs, speculative_config=config, **settings | changes).cpu()
        speed.seconds += time.perf_counter() - began
        tokens = output.shape[1] - (1 if "decoder_start_token_id" in settings else ids.shape[1])
        stats = last_stats(target)
        speed.tokens += tokens
        speed.rounds += stats.rounds if stats and stats.rounds else tokens

    for draft in drafts:  # a first call checks the models and compiles kernels
        decode(draft, samples[0], 0, Speed(), max_new_tokens=min(settings["max_new_tokens"], 8))
    for seed, sample in enumerate(tqdm(samples, "Timing the decoder")):
        for draft, speed in zip(drafts, speeds, strict=True):
            decode(draft, sample, seed, speed)
    return speeds


@dataclass
class Report:
    before: list[Totals]
    after: list[Totals]
    speeds: list[Speed]  # with no draft, before and after; empty if not timed
    timed_prompts: int
    draft_length: int

    @property
    def gain(self) -> float:
        return mean(self.after) - mean(self.before)

    @property
    def standard_error(self) -> float:
        """Of the gain, between prompts: the tokens of one answer are not independent."""
        if (count := len(self.before)) < 2:
            return math.inf
        gain, pairs = self.gain, zip(self.before, self.after, strict=True)
        squares = sum((new.overlap - old.overlap - gain * old.tokens) ** 2 for old, new in pairs)
        return math.sqrt(squares * count / (count - 1)) / sum(total.tokens for total in self.before)

    def __str__(self) -> str:
        rows = [
            ["", "no draft", "before", "after"],
            ["overlap", "", f"{mean(self.before):.3f}", f"{mean(self.after):.3f}"],
        ]
        scope = f"Overlap is over {sum(t.tokens for t in self.before)} tokens of {len(self.before)} held-out prompts."
        if self.speeds:
            rows.append(["tokens a round", *(f"{speed.tokens_per_round:.2f}" for speed in self.speeds)])
            rows.append(["tokens a second", *(f"{speed.tokens_per_second:.1f}" for speed in self.speeds)])
            scope += f" The decoder ran on {self.timed_prompts} of them, drafting {self.draft_length} tokens a round."
        lines = [f"| {row[0]:<15} | " + " | ".join(f"{cell:>8}" for cell in row[1:]) + " |" for row in rows]
        lines.insert(1, f"|{'-' * 17}|" + f"{'-' * 9}:|" * 3)
        return "\n".join([*lines, "", scope, self._on_overlap(), *self._on_speed()])

    def _on_overlap(self) -> str:
        if math.isinf(self.standard_error):
            return f"Result: no gain shown. Overlap moved by {self.gain:+.3f}, but one held-out prompt proves nothing."
        change = f"{self.gain:+.3f} (standard error {self.standard_error:.3f})"
        if self.gain >= max(_LEAST_GAIN, 2 * self.standard_error):
            return f"Result: overlap gained {change}."
        return f"Result: no gain. Overlap moved by {change}; keep the draft that you started from."

    def _on_speed(self) -> list[str]:
        if not self.speeds:
            return []
        plain, before, after = (speed.tokens_per_second for speed in self.speeds)
        line = f"Speed: {after / before:.2f} times the old draft's"
        # Both drafts cost the same a step, so speed without longer rounds is the clock's noise.
        longer_rounds = self.speeds[2].tokens_per_round > self.speeds[1].tokens_per_round
        line += "" if longer_rounds and after / before >= _LEAST_SPEEDUP else " (no gain)"
        line += f", {after / plain:.2f} times that of no draft"
        return [line + ("." if after / plain >= _LEAST_SPEEDUP else ": at this length, the draft does not pay here.")]
