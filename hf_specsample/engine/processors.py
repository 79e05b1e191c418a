"""Logits processors, split into those that may see a rejected prefix and those that may not."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import transformers as tf
from torch import Tensor

from ..runners import compat
from ..sampling.nucleus import outside_nucleus

Processor = Callable[[Tensor, Tensor], Tensor]

_WORTH_A_FAST_PATH = 2048  # tokens in the vocabulary


def is_stateless(processor: Processor) -> bool:
    """Any other must see committed columns only, once each and in order."""
    return type(processor) in compat.STATELESS_PROCESSORS


def apply(processors: Iterable[Processor], ids: Tensor, scores: Tensor) -> Tensor:
    """From logits to scores, for one column of the whole batch."""
    for processor in processors:
        scores = _top_p(processor, ids, scores) if type(processor) is tf.TopPLogitsWarper else processor(ids, scores)
    return scores


def _top_p(warper: Any, ids: Tensor, scores: Tensor) -> Tensor:
    numpy_can_read = scores.is_cpu and scores.dtype == torch.float32 and not scores.requires_grad
    fast = numpy_can_read and scores.shape[1] >= _WORTH_A_FAST_PATH
    removed = outside_nucleus(scores, warper.top_p, warper.min_tokens_to_keep) if fast else None
    return warper(ids, scores) if removed is None else scores.masked_fill(removed, warper.filter_value)
