"""Choosing prompts and putting them in batches."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...prompts import Example
from ...prompts.templated import mark_templated
from ...runners import compat


@dataclass
class Batch:
    label: str
    inputs: dict[str, Any]

    @property
    def is_text(self) -> bool:
        return "input_ids" in self.inputs

    @property
    def main_input(self) -> Tensor:
        return self.inputs["input_ids" if self.is_text else "input_features"]

    @property
    def length(self) -> int:
        return self.main_input.shape[-1]


def select(examples: Sequence[Example], count: int) -> list[Example]:
    """Take from each category in turn, as files are often sorted by it."""
    groups: dict[str | None, list[Example]] = {}
    for example in examples:
        groups.setdefault(example.category, []).append(example)
    in_turn = itertools.chain.from_iterable(itertools.zip_longest(*groups.values()))
    return [example for example in in_turn if example is not None][:count]


def make_batches(
    examples: Sequence[Example],
    size: int,
    target: Any,
    tokenizer: Any,
    new_tokens: int,
    template_kwargs: Mapping[str, Any] | None = None,
) -> list[Batch]:
    """Whole batches only: a smaller last one would run at another speed."""
    examples = mark_templated(examples, tokenizer, template_kwargs)
    batches: list[Batch] = []
    for start in range(0, len(examples) - size + 1, size):
        group = examples[start : start + size]
        label = "+".join(dict.fromkeys(example.category or "prompt" for example in group))
        rows = [example.encode(tokenizer, template_kwargs) for example in group]
        for example, row in zip(group, rows, strict=True):
            _require_room(compat.base_model(target), example.origin, len(row), new_tokens)
        batches.append(Batch(f"{len(batches) + 1} {label}", padded(rows, target, padding_id(tokenizer))))
    return batches


def padding_id(tokenizer: Any) -> int:
    return next((token for token in (tokenizer.pad_token_id, tokenizer.eos_token_id) if token is not None), 0)


def padded(rows: Sequence[list[int]], target: Any, padding: int) -> dict[str, Tensor]:
    """On the target's device. A decoder continues from the right edge; an encoder counts from the left."""
    device = compat.input_device(compat.base_model(target))
    ids = [torch.tensor(row, device=device) for row in rows]
    side = "right" if target.config.is_encoder_decoder else "left"
    pad = functools.partial(pad_sequence, batch_first=True, padding_side=side)
    return dict(input_ids=pad(ids, padding_value=padding), attention_mask=pad(list(map(torch.ones_like, ids))))


def _require_room(model: Any, origin: str, prompt_tokens: int, new_tokens: int) -> None:
    if model.main_input_name != "input_ids":
        raise ValueError(f"the prompts are text, but {type(model).__name__} reads {model.main_input_name}")
    needed = max(prompt_tokens, new_tokens) if model.config.is_encoder_decoder else prompt_tokens + new_tokens
    if (context := compat.context_size(model)) and needed > context:
        raise ValueError(
            f"{origin}: a prompt of {prompt_tokens} tokens and {new_tokens} new ones "
            f"do not fit the target's context of {context}"
        )
