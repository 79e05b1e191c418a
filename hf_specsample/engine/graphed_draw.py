"""The draft's draw as a graph. Its noise is drawn outside, so that a seed gives the numbers in their usual order."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers as tf
from torch import Tensor

from ..memory import lock
from ..notices import survived
from ..runners.cuda import capture
from ..sampling.choice import Choice, Choose

# They read the scores alone. Any other processor also reads the text, which grows.
_CAPTURED = (tf.TemperatureLogitsWarper, tf.TopKLogitsWarper, tf.TopPLogitsWarper, tf.MinPLogitsWarper)
_MOST_GRAPHS = 8


def replayed(choose: Choose, graphs: dict[Any, Any], processors: Sequence[Any], rule: str) -> Choose:
    """`choose`, which applies `processors` and `rule`, through a graph that is kept in `graphs`."""
    if not all(type(processor) in _CAPTURED for processor in processors):
        return choose
    settings = rule, *((type(processor), *vars(processor).items()) for processor in processors)

    def replaying(ids: Tensor, logits: Tensor, noise: Tensor | None) -> Choice:
        if not capture.is_on(logits.device):
            return choose(ids, logits, noise)
        inputs = [logits] if noise is None else [logits, noise]
        key = settings, len(inputs), logits.shape, logits.dtype, capture.queue(logits.device)
        with lock():  # the buffers serve all threads
            if key not in graphs:
                if len(graphs) >= _MOST_GRAPHS:
                    del graphs[next(iter(graphs))]
                graphs[key] = _graph_of(choose, ids, inputs)
            try:
                if graphs[key] is not None:
                    replay, buffers = graphs[key]
                    return _run(replay, buffers, inputs)
            except RuntimeError as error:
                survived("replaying the draft's draw", error)
                graphs[key] = None
        return choose(ids, logits, noise)

    return replaying


def _graph_of(choose: Choose, ids: Tensor, inputs: list[Tensor]) -> tuple[capture.Step, list[Tensor]] | None:
    def on(logits: Tensor, noise: Tensor | None = None) -> Choice:
        return choose(ids, logits, noise)

    try:
        with capture.plain_modes(ids.device):
            buffers = [value.flip(-1) for value in inputs]  # so that the check is on other values
            replay = capture.captured(lambda: on(*buffers), ids.device)
        actual, expected = _run(replay, buffers, inputs), on(*inputs)
    except Exception as error:
        survived("capturing the draft's draw", error)
        return None
    # The rule weighs a token by the distribution that comes with it, so this is a matter of exactness.
    agrees = torch.equal(actual.token, expected.token) and torch.allclose(actual.probs, expected.probs)
    return (replay, buffers) if agrees else None


def _run(replay: capture.Step, buffers: list[Tensor], inputs: list[Tensor]) -> Choice:
    for buffer, value in zip(buffers, inputs, strict=True):
        buffer.copy_(value)
    return Choice(*(output.clone() for output in replay()))
