"""What a speculative call did."""

from dataclasses import dataclass, field
from typing import Literal

# accepted: drafted and kept. recovered: the target's replacement for a rejected token.
# bonus: the target's token after a fully accepted draft, or after none.
Origin = Literal["accepted", "recovered", "bonus"]


@dataclass
class SpeculativeStats:
    """The counts and times of one call.

    Attributes:
        new_tokens: Tokens generated; in a batch, those of the longest row.
        rounds: Passes of the target, the one over the prompt included.
        drafted: Tokens proposed, summed over the rows.
        accepted: Proposed tokens that reached the output, summed over the rows.
        accepted_by_position: `accepted`, split by the token's place in its draft.
        draft_seconds: Time spent drafting, reading the prompt included.
        target_seconds: Time spent scoring and verifying, reading the prompt included.
        verification: The rule that ran, or None if stock `generate` took the call.
        fallback: None, or why all or part of the call went without speculation.
        total_tokens: Tokens generated, summed over the rows.
        cached_tokens: Prompt tokens that the target did not have to read.
        scored_tokens: Tokens put through the target, prompts and padding included.
        drafters: `accepted`, by the drafter.
        unused: For a drafter that has no token in the output, why.
        runner: What ran the target, and why nothing faster did. None if stock `generate` took the call.
    """

    new_tokens: int = 0
    rounds: int = 0
    drafted: int = 0
    accepted: int = 0
    accepted_by_position: list[int] = field(default_factory=list)
    draft_seconds: float = 0.0
    target_seconds: float = 0.0
    verification: str | None = None
    fallback: str | None = None
    runner: str | None = None
    total_tokens: int = 0
    cached_tokens: int = 0
    scored_tokens: int = 0
    drafters: dict[str, int] = field(default_factory=dict)
    unused: dict[str, str] = field(default_factory=dict)

    @property
    def acceptance_rate(self) -> float:
        return self.accepted / self.drafted if self.drafted else 0.0

    @property
    def tokens_per_round(self) -> float:
        return self.new_tokens / self.rounds if self.rounds else 0.0

    def __str__(self) -> str:
        if self.fallback and not self.rounds:
            return f"no speculation: {self.fallback}"
        tokens = max(self.total_tokens, self.new_tokens)
        runner, _, passed_over = (self.runner or "").partition("; ")
        line = f"{tokens} tokens in {self.rounds} rounds ({tokens / max(self.rounds, 1):.2f} a round)"
        line += f" on the {runner} runner" if runner else ""
        line += f", {self._acceptance()}, draft {self.draft_seconds:.2f} s, target {self.target_seconds:.2f} s"
        notes = [self.fallback and f"fell back: {self.fallback}", *self.unused.values(), passed_over]
        return "; ".join([f"{line}, rule {self.verification}" if self.drafted else line, *filter(None, notes)])

    def _acceptance(self) -> str:
        if not self.drafted:
            return "nothing drafted"
        earned = sorted(self.drafters.items(), key=lambda item: -item[1])
        shares = "".join(f", {count} from {drafter}" for drafter, count in earned if drafter)
        return f"{self.accepted} of {self.drafted} drafted tokens accepted ({self.acceptance_rate:.0%}{shares})"
