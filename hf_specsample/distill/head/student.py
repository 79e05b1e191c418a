"""A new head as the trainer sees it: what it learns from, its losses, and its logits beside the target's."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...drafters.heads.eagle3_network import Eagle3Head
from ..arguments import HeadTrainingArguments
from ..losses import LOSSES
from ..samples import Sample
from ..scoring import CHUNK, Scorer, compare
from ..taps import states_of
from .unrolling import Unrolled
from .vocabulary import reduced_reference

_STEP_WEIGHT = 0.7  # against the step before: a step counts only if all the earlier ones are accepted


class HeadScorer:
    """Stands in for a draft's `Scorer`, with the head's first step. It takes samples from `after_first_token`."""

    def __init__(self, head: Eagle3Head, target: Scorer) -> None:
        assert head.settings.taps and head.lm_head is not None
        self.head, self.model = head, Unrolled(head)
        self.taps = head.settings.taps
        self._target, self._output_layer = target, head.lm_head

    def hidden(self, samples: Sequence[Sample]) -> Tensor:
        return self.model(samples, states_of(samples, self._target, self.taps), 1)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        """Over the target's vocabulary."""
        own = self._output_layer(hidden)
        whole = own.new_full((len(own), self._target.vocab_size), -torch.inf)
        return whole.index_copy(1, self.head.target_ids(), own)

    def losses(
        self, samples: Sequence[Sample], wrapper: Any, args: HeadTrainingArguments, autocast: Callable[[], Any]
    ) -> Tensor:
        """For each answer token, a weighted mean over the steps that predict it. `wrapper` is the model under DDP."""
        states, ids = states_of(samples, self._target, self.taps), self.head.target_ids()
        with autocast():
            hidden, steps, places = wrapper(samples, states, args.unroll_steps)
            (values,) = compare(
                [LOSSES[args.loss]],
                self._output_layer,
                hidden,
                reduced_reference(samples, places, ids),
                vocab_size=len(ids) + 1,  # the last stands for every token that the head lacks
                temperature=args.temperature,
                chunk_size=CHUNK * self._target.vocab_size // len(ids),
            )
        weights = _STEP_WEIGHT**steps / sum(_STEP_WEIGHT**step for step in range(args.unroll_steps))
        return values.new_zeros(sum(len(sample.answer) for sample in samples)).index_add(0, places, values * weights)


def after_first_token(samples: Sequence[Sample]) -> list[Sample]:
    """Each answer's first token joins its prompt: the target has chosen it before a head can draft."""
    moved = []
    for sample in samples:
        if len(sample.answer) > 1:
            tokens, values = (top if top is None else top[1:] for top in (sample.top_tokens, sample.top_log_probs))
            moved.append(Sample(sample.prompt + sample.answer[:1], sample.answer[1:], tokens, values, sample.states))
    if not moved:
        raise ValueError("every answer ends at its first token, which leaves a head nothing to predict")
    return moved
