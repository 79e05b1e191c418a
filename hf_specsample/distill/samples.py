"""Tokenised prompts: which are kept, which are held out, and in what order they are read."""

import random
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import compat
from ..models.limits import context_size
from ..prompts import Example
from ..prompts.records import to_example
from .arguments import DraftTrainingArguments

Item = TypeVar("Item")
_MOST_HELD_OUT = 64
_BATCHES_SORTED_TOGETHER = 16


@dataclass(frozen=True)
class Sample:
    """Only the answer's tokens are supervised."""

    prompt: tuple[int, ...]
    answer: tuple[int, ...] = ()
    top_tokens: Tensor | None = field(default=None, compare=False)  # [answer, k]
    top_log_probs: Tensor | None = field(default=None, compare=False)  # [answer, k + 1]

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.answer)


def batched(items: Sequence[Item], size: int) -> list[Sequence[Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def as_examples(rows: Iterable[Any], name: str) -> list[Example]:
    if rows is None or isinstance(rows, str | Mapping) or not hasattr(rows, "__len__"):
        raise TypeError(f"{name} must be a list or a Dataset of prompts (one split), not {type(rows).__name__}")
    examples = [row if isinstance(row, Example) else to_example(row, f"{name}[{i}]") for i, row in enumerate(rows)]
    if not examples:
        raise ValueError(f"{name} is empty")
    return examples


def require_answers(examples: list[Example]) -> None:
    for example in examples:
        if example.answer is None:
            raise ValueError(
                f"{example.origin}: no token to supervise, as no answer is given. Add an assistant turn or an "
                "'answer' column, or let the target write the answers"
            )


def prompt_limit(args: DraftTrainingArguments, models: Iterable[Any]) -> int:
    """The longest prompt that leaves every model room for a whole answer."""
    limit = args.max_prompt_length
    for model in map(compat.base_model, models):
        if (context := context_size(model)) is not None:
            if args.max_new_tokens >= context:
                raise ValueError(f"max_new_tokens={args.max_new_tokens} does not fit a context of {context} tokens")
            limit = min(limit, context - (0 if model.config.is_encoder_decoder else args.max_new_tokens))
    return limit


def encode(
    examples: list[Example], tokenizer: Any, limit: int, answer: Callable[[str], list[int]] | None = None
) -> list[Sample]:
    """Prompts over `limit` are left out, never cut: a cut prompt is not one that will be served."""
    samples, too_long = [], []
    for example in examples:
        if not (prompt := example.encode(tokenizer)):
            raise ValueError(f"{example.origin}: the prompt has no tokens")
        if len(prompt) > limit:
            too_long.append(example.origin)
        else:
            samples.append(Sample(tuple(prompt), tuple(answer(example.answer or "")) if answer else ()))
    if too_long:
        report = f"{len(too_long)} of {len(examples)} prompts are longer than {limit} tokens (the first: {too_long[0]})"
        if not samples:
            raise ValueError(f"{report}. Raise max_prompt_length, or lower max_new_tokens if the context is full")
        warnings.warn(f"{report} and are left out", stacklevel=2)
    return samples


def answer_tokens(text: str, *, tokenizer: Any, encoder_decoder: bool, most: int) -> list[int]:
    if encoder_decoder:
        return list(tokenizer(text_target=text, verbose=False)["input_ids"][:most])
    # The last token adds the position where the answer should end. It is never read, so any id would do.
    return [*tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"], tokenizer.eos_token_id or 0][:most]


def hold_out(samples: list[Sample], seed: int) -> list[Sample]:
    """A tenth of the distinct prompts."""
    prompts = sorted({sample.prompt for sample in samples})
    if len(prompts) < 2:
        raise ValueError("at least two different prompts are needed: one to train on and one to hold out")
    count = min(max(len(prompts) // 10, 1), _MOST_HELD_OUT)
    return [Sample(prompt) for prompt in random.Random(seed).sample(prompts, count)]


def without(samples: list[Sample], held_out: list[Sample]) -> list[Sample]:
    prompts = {sample.prompt for sample in held_out}
    if not (kept := [sample for sample in samples if sample.prompt not in prompts]):
        raise ValueError("every training prompt is also a held-out prompt, so none is left to train on")
    return kept


class SimilarLengths(torch.utils.data.Sampler[int]):
    """A shuffle whose batches need little padding. It depends only on seed and epoch, so a resumed run repeats it."""

    def __init__(self, samples: list[Sample], batch_size: int, seed: int, epoch: Callable[[], int]) -> None:
        self._lengths = [sample.length for sample in samples]
        self._batch_size, self._seed, self._epoch = batch_size, seed, epoch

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
