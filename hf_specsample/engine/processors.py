"""Logits processors: which may see a rejected prefix, and applying them to several columns at once."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import transformers as tf
from torch import Tensor

from ..runners import compat
from ..sampling.nucleus import outside_nucleus

Processor = Callable[[Tensor, Tensor], Tensor]
Block = tuple[list[int], Tensor]  # some rows of a request, by their index in it, and their ids

_WORTH_A_FAST_PATH = 2048  # tokens in the vocabulary
# These read the scores alone. Each has a setting that can be an input of a graph, but for the size of a top-k.
_WARPERS = {tf.TemperatureLogitsWarper: "temperature", tf.TopPLogitsWarper: "top_p", tf.MinPLogitsWarper: "min_p"}
_WARPERS |= {tf.TopKLogitsWarper: ""}
_BY_ROW = (tf.EncoderRepetitionPenaltyLogitsProcessor, tf.EncoderNoRepeatNGramLogitsProcessor)


def is_stateless(processor: Processor) -> bool:
    """Any other must see committed columns only, once each and in order."""
    return type(processor) in compat.STATELESS_PROCESSORS


def is_warper(processor: Processor) -> bool:
    return type(processor) in _WARPERS


def needs_all_rows(processor: Processor) -> bool:
    return not is_stateless(processor) or type(processor) in _BY_ROW


def apply(processors: Iterable[Processor], ids: Any, scores: Tensor) -> Tensor:
    """From logits to scores, for one column of some rows."""
    for processor in processors:
        scores = _top_p(processor, ids, scores) if type(processor) is tf.TopPLogitsWarper else processor(ids, scores)
    return scores


def apply_to_columns(processors: Iterable[Processor], texts: Callable[[], list[Block]], scores: Tensor) -> Tensor:
    """For `scores` of [rows, n, vocab]. `texts` gives the ids before the last column, in blocks of rows."""
    rows, count, _ = scores.shape
    for processor in processors:
        if is_warper(processor):
            scores = apply([processor], None, scores.flatten(0, 1)).unflatten(0, (rows, count))
            continue
        blocks = []
        for (indices, ids), block in zip(texts(), scores.split([len(ids) for _, ids in texts()]), strict=True):
            first, own = ids.shape[1] - count + 1, _for_rows(processor, indices)
            blocks.append(torch.stack([own(ids[:, : first + at], block[:, at]) for at in range(count)], 1))
        scores = blocks[0] if len(blocks) == 1 else torch.cat(blocks)
    return scores


def settings_of(warpers: Sequence[Any]) -> Tensor:
    """Their numbers that a graph takes as an input."""
    return torch.tensor([getattr(warper, _WARPERS[type(warper)], 0.0) for warper in warpers], device="cpu").float()


def signature_of(warpers: Sequence[Any]) -> tuple[Any, ...]:
    """All else about them."""
    return tuple(
        (type(one), *(item for item in vars(one).items() if item[0] != _WARPERS[type(one)])) for one in warpers
    )


def warp(warpers: Sequence[Any], settings: Tensor, scores: Tensor) -> Tensor:
    """Apply `warpers` with other `settings`, to `scores` of any shape. Nothing is read back from the device."""
    flat = scores.flatten(0, -2)
    for warper, setting in zip(map(copy.copy, warpers), settings, strict=True):
        setattr(warper, _WARPERS[type(warper)], setting)
        flat = warper(None, flat)
    return flat.view_as(scores)


def _for_rows(processor: Any, indices: list[int]) -> Processor:
    """A repetition penalty knows how much padding each row of its batch has."""
    is_penalty = type(processor) is tf.RepetitionPenaltyLogitsProcessor
    padding = processor.prompt_ignore_length if is_penalty else None
    if not isinstance(padding, Tensor) or indices == list(range(len(padding))):
        return processor
    own = copy.copy(processor)
    own.prompt_ignore_length = torch.stack([padding[index] for index in indices])
    return own


def _top_p(warper: Any, ids: Tensor, scores: Tensor) -> Tensor:
    numpy_can_read = scores.is_cpu and scores.dtype == torch.float32 and not scores.requires_grad
    fast = numpy_can_read and scores.shape[1] >= _WORTH_A_FAST_PATH
    removed = outside_nucleus(scores, warper.top_p, warper.min_tokens_to_keep) if fast else None
    if fast and removed is None and len(scores) > 1:  # most rows have no tie at the cut
        return torch.cat([_top_p(warper, ids, row) for row in scores.split(1)])
    return warper(ids, scores) if removed is None else scores.masked_fill(removed, warper.filter_value)
