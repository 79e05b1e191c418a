"""A tokenised prompt with its answer, and the order in which they are read."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor

Item = TypeVar("Item")
_BATCHES_SORTED_TOGETHER = 16


@dataclass(frozen=True)
class Sample:
    """Only the answer's tokens are supervised."""

    prompt: tuple[int, ...]
    answer: tuple[int, ...] = ()
    top_tokens: Tensor | None = field(default=None, compare=False)  # [answer, k]
    top_log_probs: Tensor | None = field(default=None, compare=False)  # [answer, k + 1]
    states: Callable[[], Tensor] | None = field(default=None, compare=False)  # gives [length - 1, taps * hidden]

    @property
    def tokens(self) -> tuple[int, ...]:
        return self.prompt + self.answer

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.answer)


def cached_top(samples: Sequence[Sample]) -> tuple[Tensor, Tensor]:
    """The samples' `top_tokens` and `top_log_probs`, end to end."""
    tokens = torch.cat([sample.top_tokens for sample in samples if sample.top_tokens is not None])
    values = torch.cat([sample.top_log_probs for sample in samples if sample.top_log_probs is not None])
    return tokens.long(), values


def batched(items: Sequence[Item], size: int) -> list[Sequence[Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


class SimilarLengths(torch.utils.data.Sampler[int]):
    """A shuffle whose batches need little padding. It depends only on seed and epoch, so a resumed run repeats it."""

    def __init__(self, samples: list[Sample], batch_size: int, seed: int, epoch: Callable[[], int]) -> None:
        self._lengths = [sample.length for sample in samples]
        self._batch_size = batch_size
        self._seed = seed
        self._epoch = epoch

    def __len__(self) -> int:
        return len(self._lengths)

    def __iter__(self) -> Iterator[int]:
        shuffler = random.Random(f"{self._seed} {self._epoch()}")
        order = shuffler.sample(range(len(self)), len(self))
        whole = len(order) - len(order) % self._batch_size
        groups = batched(order[:whole], self._batch_size * _BATCHES_SORTED_TOGETHER)
        by_length = [index for group in groups for index in sorted(group, key=self._lengths.__getitem__)]
        batches = batched(by_length, self._batch_size)
        shuffler.shuffle(batches)
        return iter([index for batch in batches for index in batch] + order[whole:])
