"""The cuda runner: the modules runner, with each shape of pass captured once as a graph and then replayed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ...notices import is_out_of_memory, survived
from ...sampling.distance import distance
from .. import compat
from ..base import Feed, Scored
from ..devices import upload
from ..modules import ModulesRunner, Network, PassCache
from ..store import KVStore
from . import capture
from .pool import GraphedStore, pool_of, power_of_two

_WIDEST = 32  # columns; a wider pass keeps the device busy without a graph
_FEWEST_SLOTS = 512  # that attention reads; from here they double
_SAME = 0.01  # the distance between a graph's logits and the eager pass's, whose kernels are the same

Result = tuple[Tensor, dict[int, Tensor]]


class Graph(NamedTuple):
    replay: capture.Step
    inputs: Sequence[Tensor]  # the table, the ids and any states
    taps: Sequence[int]  # of the outputs after the logits

    def __call__(self, inputs: Sequence[Tensor]) -> Result:
        for buffer, value in zip(self.inputs, inputs, strict=True):
            buffer.copy_(value)
        logits, *states = (output.clone() for output in self.replay())  # the next replay overwrites them
        return logits, dict(zip(self.taps, states, strict=True))


class CudaRunner(ModulesRunner):
    """After any failure it carries on as the modules runner."""

    store: GraphedStore

    def __init__(self, network: Network, store: KVStore, owner: nn.Module, *borrowed: nn.Module) -> None:
        """Its own store is one that is kept for `owner`, with as many rows as `store`, and `store` itself if it can be.

        `borrowed` are other modules that `network` reads.
        """
        self._pool = pool_of(owner, *borrowed)
        self._refusal = self._pool.refusal
        self._network_key = getattr(network, "depth", 0)  # the layers of one head share its pool
        super().__init__(network, self._pool.lend(self, store), compat.input_device(owner))

    @property
    def name(self) -> str:
        return "cuda" if self._refusal is None else f"modules; not cuda: {self._refusal}"

    @property
    def is_graphed(self) -> bool:  # type: ignore[override]
        return self._refusal is None

    def run(self, feed: Feed) -> Scored:
        with capture.plain_modes(self._device):
            return super().run(feed)

    def _pass(self, feed: Feed, span: slice, visible: dict[int, int]) -> Result:
        if self._refusal is not None or feed.width > _WIDEST:
            return super()._pass(feed, span, visible)
        layouts, wide = self.store.layouts, _widened(feed, power_of_two(feed.width))
        slots = {
            window: min(power_of_two(max(count, _FEWEST_SLOTS)), layouts[window].slots)
            for window, count in visible.items()
        }
        inputs = [
            upload(self._table(wide, span), self._device),
            wide.ids,
            *([] if wide.states is None else [wide.states]),
        ]
        shape = self._network_key, span.start, span.stop, wide.width, wide.logits, repr(feed.taps), *slots.values()
        shape += tuple(part.shape[2:] for part in inputs)

        def step(table: Tensor, ids: Tensor, states: Tensor | None = None) -> Result:
            return self._network(wide._replace(ids=ids, states=states), PassCache(self.store, span, table, slots))

        graph = self.store.graphs().get(shape)
        result = None if graph is None else self._guarded("replaying a graph", lambda: graph(inputs))
        if result is None:
            result = eager = step(*inputs)
            if graph is None and (graph := self._guarded("its capture", lambda: self._capture(step, inputs, eager))):
                self.store.add_graph(shape, graph)
        return result[0][:, -feed.logits :], {tap: part[:, -feed.width :] for tap, part in result[1].items()}

    def _capture(self, step: Any, inputs: Sequence[Tensor], expected: Result) -> Graph:
        """It is captured on padding alone, which leaves the store as it is, and checked on the true `inputs`."""
        buffers = [torch.zeros_like(value) for value in inputs]

        def flat_step() -> tuple[Tensor, ...]:
            logits, states = step(*buffers)
            return logits, *states.values()

        graph = Graph(capture.captured(flat_step, self._device), buffers, list(expected[1]))
        logits, states = graph(inputs)
        pairs = zip([logits, *states.values()], [expected[0], *expected[1].values()], strict=True)
        if any(distance(actual.float(), wanted.float()) > _SAME for actual, wanted in pairs):
            step(*inputs)  # the keys and values that it wrote are in doubt too
            raise capture.Unfit("its graph gives other logits than its eager pass")
        return graph

    def _guarded(self, culprit: str, action: Any) -> Any:
        try:
            return action()
        except capture.Unfit as error:
            self._refusal = self._pool.refusal = str(error)
        except Exception as error:
            self._refusal = survived(culprit, error)
            self._pool.refusal = None if is_out_of_memory(error) else self._refusal  # there may be room next time
        self.store.graphs().clear()
        return None


def why_not_captured(*parts: nn.Module) -> str | None:
    modules = nn.ModuleList(parts)
    if not capture.is_on(compat.input_device(parts[0])):
        return f"{capture.SWITCH} is 0"
    if compat.hooks(None) or any(map(compat.hooks, modules.modules())):
        return "a graph would skip its hooks"
    if any(map(compat.is_compiled_by_user, modules.modules())):
        return "it is compiled already"
    if len({weight.device for weight in modules.parameters()}) > 1:
        return "its weights are not all on one GPU"
    return None


def _widened(feed: Feed, width: int) -> Feed:
    """With padding on the left, so that a few graphs serve all widths."""
    missing = width - feed.width
    logits = 1 if feed.logits == 1 else width
    if not missing:
        return feed._replace(logits=logits)
    return feed._replace(
        ids=nn.functional.pad(feed.ids, (missing, 0)),
        real=np.pad(feed.real, ((0, 0), (missing, 0))),
        states=None if feed.states is None else nn.functional.pad(feed.states, (0, 0, missing, 0)),
        logits=logits,
    )
