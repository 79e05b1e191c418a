"""Logits processors, split into those that may see a rejected prefix and those that may not."""

import functools
from collections.abc import Callable, Iterable

import torch
import transformers as tf
from torch import Tensor

from ..sampling.nucleus import outside_nucleus

Processor = Callable[[Tensor, Tensor], Tensor]

# Matched by exact type: a subclass may keep state.
_STATELESS_NAMES = """
    EncoderNoRepeatNGramLogitsProcessor EncoderRepetitionPenaltyLogitsProcessor EpsilonLogitsWarper EtaLogitsWarper
    ExponentialDecayLengthPenalty ForcedBOSTokenLogitsProcessor ForcedEOSTokenLogitsProcessor
    InfNanRemoveLogitsProcessor LogitNormalization MinLengthLogitsProcessor MinNewTokensLengthLogitsProcessor
    MinPLogitsWarper NoBadWordsLogitsProcessor NoRepeatNGramLogitsProcessor RepetitionPenaltyLogitsProcessor
    SequenceBiasLogitsProcessor SuppressTokensAtBeginLogitsProcessor SuppressTokensLogitsProcessor
    TemperatureLogitsWarper TopHLogitsWarper TopKLogitsWarper TopPLogitsWarper TypicalLogitsWarper
    WhisperTimeStampLogitsProcessor
"""
_STATELESS = {getattr(tf, name, None) for name in _STATELESS_NAMES.split()}
_WORTH_A_FAST_PATH = 2048  # tokens in the vocabulary


class Processors:
    """Both models' way from logits to scores. Each call takes one column of the whole batch."""

    def __init__(self, processors: Iterable[Processor]) -> None:
        steps = [(_fastest(step), type(step) in _STATELESS) for step in processors]
        self._all = [step for step, _ in steps]
        self._stateless = [step for step, stateless in steps if stateless]

    @property
    def stateful(self) -> bool:
        """Whether `for_target` must see committed columns only, once each and in order."""
        return len(self._stateless) < len(self._all)

    def for_target(self, ids: Tensor, logits: Tensor) -> Tensor:
        return _apply(self._all, ids, logits)

    def for_draft(self, ids: Tensor, logits: Tensor) -> Tensor:
        return _apply(self._stateless, ids, logits)


def _apply(steps: list[Processor], ids: Tensor, scores: Tensor) -> Tensor:
    for step in steps:
        scores = step(ids, scores)
    return scores


def _fastest(step: Processor) -> Processor:
    return functools.partial(_top_p, step) if type(step) is tf.TopPLogitsWarper else step


def _top_p(warper: tf.TopPLogitsWarper, ids: Tensor, scores: Tensor) -> Tensor:
    numpy_can_read = scores.is_cpu and scores.dtype == torch.float32 and not scores.requires_grad
    fast = numpy_can_read and scores.shape[1] >= _WORTH_A_FAST_PATH
    removed = outside_nucleus(scores, warper.top_p, warper.min_tokens_to_keep) if fast else None
    return warper(ids, scores) if removed is None else scores.masked_fill(removed, warper.filter_value)
