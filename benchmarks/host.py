"""The torch operations that the host issues in a round, at the depth of an 8B. It needs no GPU.

The models are narrow, as only their depth counts. A tape stands in for each graph, and its replay counts as one.
"""

import os
import statistics
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

import hf_specsample
from hf_specsample.engine.rounds import Rounds
from hf_specsample.runners.cuda import capture
from hf_specsample.tools.text.tables import aligned

from . import tape
from .scripted import counting_prompts, scripted_head, scripted_pair, shape

DEPTHS = 32, 16  # of Llama 3.1 8B and Llama 3.2 1B
SAMPLED = dict(do_sample=True, temperature=0.8, top_p=0.95)


class Counter(TorchDispatchMode):
    """Views count too: they launch nothing, but the host still spends its time."""

    count = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return operation(*args, **kwargs or {})


def operations_a_round(target: Any, rows: int, *, graphs: bool = True, **call: Any) -> float:
    """The median over the rounds of a call, after two that have captured the graphs."""
    counter, counts = Counter(), []
    one_round, replay = Rounds.round, tape.Tape.__call__

    def counted_round(rounds: Rounds) -> Iterator[Any]:
        before = counter.count
        yield from one_round(rounds)
        counts.append(counter.count - before)

    def as_one(own: tape.Tape) -> Any:
        counter.count += 1
        with _disable_current_modes():
            return replay(own)

    call = counting_prompts(rows, 8, target) | dict(max_new_tokens=24) | call
    with tape.taped(), mock.patch.dict(os.environ, {capture.SWITCH: str(int(graphs))}):
        for _ in range(2):
            hf_specsample.generate(target, **call)
        with (
            counter,
            mock.patch.object(Rounds, "round", counted_round),
            mock.patch.object(tape.Tape, "__call__", as_one),
        ):
            hf_specsample.generate(target, **call)
    return statistics.median(counts)


def ways(depths: tuple[int, int] = DEPTHS) -> tuple[Any, dict[str, dict[str, Any]]]:
    """A target, and the arguments for each way of drafting."""
    target, draft = scripted_pair(*(shape(64, 64, depth, 2, 1, 300) for depth in depths), 0.8)
    drafts = {"no draft": None, "head": scripted_head(target, 0.8, 200), "draft": draft}
    return target, {
        name: dict(assistant_model=model, speculative_config=dict(draft_length=4 if model else 0, fast_kernels=False))
        for name, model in drafts.items()
    }


def main() -> None:
    torch.set_num_threads(1)
    target, calls = ways()
    table = [["four guesses a round", "rows", "greedy", "sampled", "greedy, no graphs"]]
    for name, call in calls.items():
        for rows in (1, 8):
            settings = dict(do_sample=False), SAMPLED, dict(do_sample=False, graphs=False)
            table.append(
                [name, str(rows), *(f"{operations_a_round(target, rows, **call, **own):.0f}" for own in settings)]
            )
    print(aligned(table))


if __name__ == "__main__":
    main()
