"""The target's hidden states that a head reads, joined along their width."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..runners import compat
from .samples import Sample
from .scoring import Scorer, frozen, padded


def read_states(target: Scorer, samples: Sequence[Sample], taps: Sequence[int]) -> list[Tensor]:
    """For each sample, [tokens, taps * hidden]. The last token is never read, and has none."""
    ids, mask = padded([sample.tokens[:-1] for sample in samples])
    ids = target.readable(ids)
    output_layer = compat.base_model(target.model).get_output_embeddings()
    with frozen(target.model), output_layer.register_forward_pre_hook(lambda _, args: args[0][:, -1:]):
        outputs = target.model(
            input_ids=ids, attention_mask=mask.to(ids.device), use_cache=False, output_hidden_states=True
        )
    states = _joined(outputs, taps)[:, -ids.shape[1] :]  # a tuned prompt adds positions in front
    return [row[: sample.length - 1] for row, sample in zip(states, samples, strict=True)]


@contextlib.contextmanager
def tapping(model: Any, taps: Sequence[int]) -> Iterator[list[Tensor]]:
    """A list that gains the states of each pass in this block, [batch, columns, taps * hidden]."""
    passes: list[Tensor] = []

    def ask(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, kwargs | dict(output_hidden_states=True)

    def note(_: Any, args: Any, outputs: Any) -> None:
        passes.append(_joined(outputs, taps))

    base = compat.base_model(model)
    with contextlib.ExitStack() as hooks:
        if taps:
            hooks.enter_context(base.register_forward_pre_hook(ask, with_kwargs=True))
            hooks.enter_context(base.register_forward_hook(note))
        yield passes


def _joined(outputs: Any, taps: Sequence[int]) -> Tensor:
    return torch.cat([outputs.hidden_states[tap].cpu() for tap in taps], -1)
