"""The target's hidden states that a head reads, joined along their width."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .samples import Sample
from .scoring import Scorer, frozen


def states_of(samples: Sequence[Sample], target: Scorer, taps: Sequence[int]) -> list[Tensor]:
    """For each sample, [tokens - 1, taps * hidden]: those that it brings, or else from a pass of the target."""
    if len(brought := [sample.states() for sample in samples if sample.states is not None]) == len(samples):
        return brought
    with frozen(target.model), tapping(target.model, taps) as passes:
        target.hidden(samples)
    columns = max(sample.length for sample in samples) - 1
    states = passes[0][:, -columns:]  # a tuned prompt adds positions in front
    return [row[: sample.length - 1] for row, sample in zip(states, samples, strict=True)]


@contextlib.contextmanager
def tapping(model: Any, taps: Sequence[int]) -> Iterator[list[Tensor]]:
    """A list that gains the states of each call of `model` in this block, [batch, columns, taps * hidden]."""
    passes: list[Tensor] = []

    def ask(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, kwargs | dict(output_hidden_states=True)

    def note(_: Any, args: Any, outputs: Any) -> None:
        passes.append(torch.cat([outputs.hidden_states[tap].cpu() for tap in taps], -1))

    with contextlib.ExitStack() as hooks:
        if taps:
            hooks.enter_context(model.register_forward_pre_hook(ask, with_kwargs=True))
            hooks.enter_context(model.register_forward_hook(note))
        yield passes
