"""`distill --head` from end to end: train, save, reload, measure."""

import math
from dataclasses import dataclass
from typing import Any

from ...drafters.heads import eagle3_layouts
from ...drafters.heads.files import Saved
from ...runners import compat
from ..arguments import HeadTrainingArguments
from ..card import head_card
from ..evaluation import mean
from ..hashing import digest
from ..job import Job, narrowed
from ..report import HeadReport
from ..trainer import DraftTrainer
from .student import HeadScorer


@dataclass
class HeadJob(Job):
    args: HeadTrainingArguments

    def run(self, target: Any, draft: None, tokenizer: Any) -> HeadReport | None:
        trainer = self._trainer(None, target, tokenizer)
        head, base = trainer.head, compat.base_model(target)
        assert head is not None
        self._claim(trainer, (digest(head.settings), self.args.unroll_steps))
        self._say_disk_use(trainer)
        self._train(trainer)
        if main := trainer.is_world_process_zero():
            narrowed(head, base.dtype)
            self.output.stage()
            trainer.save_model(str(self.output.staging))
        trainer.accelerator.wait_for_everyone()

        # What is measured is what was saved, in the type it will be served in.
        saved = eagle3_layouts.load(Saved(str(self.output.staging))).to(head.device)
        totals = trainer._held_out.measure(HeadScorer(saved, trainer._target))
        if math.isnan(mean(totals)):
            raise ValueError("the training diverged, so no head is saved: lower --learning-rate, and add --overwrite")
        if not main:
            return None
        speeds, timed = self._race(trainer, [None, saved])
        report = HeadReport(totals, _curve(trainer), speeds, timed, self.draft_length)
        self.output.publish(head_card(target, self.args, str(report), trainer.answers_per_prompt))
        self.output.discard_training()
        return report

    def _say_disk_use(self, trainer: DraftTrainer) -> None:
        if self.args.cache_states and trainer.head is not None:
            answer = self.args.max_new_tokens
            tokens = sum(len(sample.prompt) + trainer.answers_per_prompt * answer for sample in trainer.train_dataset)
            size = trainer.head.fc.in_features * compat.base_model(trainer.target).dtype.itemsize
            self._say(
                trainer,
                f"The target's states take {size:,} bytes a token on disk, about {size * tokens / 1e9:.2f} GB if "
                "every answer is as long as it may be. --no-cache-states computes them afresh at each step instead.",
            )


def _curve(trainer: DraftTrainer) -> list[tuple[int, float]]:
    """At each evaluation: the answer tokens trained on so far, and the held-out overlap."""
    tokens = sum(len(sample.answer) for sample in trainer._head_samples)
    logged = (entry for entry in trainer.state.log_history if "eval_overlap" in entry)
    return [(round(entry["epoch"] * tokens), entry["eval_overlap"]) for entry in logged]
