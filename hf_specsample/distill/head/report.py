"""What a new head achieves on prompts that it did not train on, and how it got there."""

from dataclasses import dataclass

from ...tools.text.tables import markdown
from ..evaluation import Totals, mean
from ..report import against_no_draft, scope, speed_rows
from ..timing import Speed


@dataclass
class HeadReport:
    totals: list[Totals]
    curve: list[tuple[int, float]]  # answer tokens trained on, and the overlap then
    speeds: list[Speed]  # with no draft and with the head; empty if not timed
    timed_prompts: int
    draft_length: int

    def __str__(self) -> str:
        curve = [["tokens trained on", "overlap"], *([f"{tokens:,}", f"{value:.3f}"] for tokens, value in self.curve)]
        rows = [["", "no draft", "head"], ["overlap", "", f"{mean(self.totals):.3f}"], *speed_rows(self.speeds)]
        lines = [markdown(curve), "", markdown(rows), "", scope(self.totals, self.timed_prompts, self.draft_length)]
        if self.speeds:
            lines.append(f"Speed: {against_no_draft(*self.speeds)}")
        return "\n".join(lines)
