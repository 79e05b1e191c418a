"""Overlap on held-out prompts, over the whole vocabulary, along answers that the target wrote."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from accelerate.utils import gather_object

from .arguments import DraftTrainingArguments
from .losses import LOSSES, overlap
from .samples import Sample, batched
from .scoring import Scorer, compare, frozen, live_reference


@dataclass(frozen=True)
class Totals:
    """Sums over one answer."""

    tokens: int
    overlap: float
    loss: float


def mean(totals: Sequence[Totals], name: str = "overlap") -> float:
    return sum(getattr(total, name) for total in totals) / sum(total.tokens for total in totals)


class HeldOut:
    """Keeps the target's last hidden states, so that later evaluations run only its output layer."""

    def __init__(self, samples: list[Sample], target: Scorer, args: DraftTrainingArguments, accelerator: Any) -> None:
        self._target, self._args = target, args
        batches = batched(samples, args.per_device_eval_batch_size)
        self._batches = batches[accelerator.process_index :: accelerator.num_processes]
        with frozen(target.model):
            self._states = [(hidden.cpu(), hidden.device) for hidden in map(target.hidden, self._batches)]

    def measure(self, draft: Any) -> list[Totals]:
        """`draft` is a `Scorer` or a `HeadScorer`. One entry a prompt, the same in every process."""
        measures = [overlap, LOSSES[self._args.loss]]
        temperature = self._args.temperature
        totals = []
        with frozen(draft.model):
            for batch, (states, device) in zip(self._batches, self._states, strict=True):
                reference = live_reference(self._target, states.to(device), temperature)
                values = compare(
                    measures,
                    draft.logits,
                    draft.hidden(batch),
                    reference,
                    vocab_size=self._target.vocab_size,
                    temperature=temperature,
                )
                parts = values.split([len(sample.answer) for sample in batch], -1)
                totals += [Totals(part.shape[-1], *part.sum(-1).tolist()) for part in parts]
        return list(gather_object(totals))
