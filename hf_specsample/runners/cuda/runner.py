"""The cuda runner: the modules runner, with each shape of pass captured once as a graph and then replayed."""

import contextlib
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import compat
from ..attention import attention_as, folding_groups
from ..base import Feed, Scored
from ..changes import functions_behind, users_modules
from ..cpu.swap import standing_in
from ..modules import ModulesRunner, Network, PassCache, Result
from ..store import KVStore
from ..texts import last_columns
from . import capture, experts
from .graphs import Graphs
from .pool import GraphedStore, bucket, pool_of, power_of_two, state_of

_WIDEST = 32  # columns, so a prompt gets no graph
_MOST_TOKENS = 512  # a larger pass keeps the device busy without one


class CudaRunner(ModulesRunner):
    """What a pass returns holds only until the next. After any failure it carries on as the modules runner."""

    store: GraphedStore

    def __init__(self, network: Network, store: KVStore, owner: nn.Module, *borrowed: nn.Module) -> None:
        """It runs over `store` if that is another cuda runner's, and otherwise over one like it, kept for `owner`.

        `borrowed` are other modules that `network` reads.
        """
        device, state = compat.input_device(owner), state_of(owner, *borrowed)
        if not isinstance(store, GraphedStore):
            store = pool_of(owner, state).lend(self, store, device)
        super().__init__(network, store, device)
        self._key = hash(state)
        self._experts = experts.stand_ins(owner)
        self._most_with_experts = experts.most_tokens(self._experts)
        self._graphs.try_again()
        store.sampling.try_again()

    @property
    def name(self) -> str:
        return "cuda" if self._refusal is None else f"modules; not cuda: {self._refusal}"

    @property
    def graphs(self) -> Graphs | None:
        return self.store.sampling if self._refusal is None else None

    @property
    def _graphs(self) -> Graphs:
        return self.store.graphs(self._key)

    @property
    def _refusal(self) -> str | None:
        return "the device is too full" if self.store.is_tight else self._graphs.refusal

    def run(self, feed: Feed) -> Scored:
        is_cast = torch.is_autocast_enabled(self._device.type)  # a draft's graphs must not depend on the caller's mode
        with torch.autocast(self._device.type, enabled=False) if is_cast else contextlib.nullcontext():
            return self.store.making_room(super().run, feed)

    def _suits(self, feed: Feed) -> bool:
        tokens = int(feed.real.any(1).sum()) * feed.width
        if self._experts and len(self.store.rows) * power_of_two(feed.width) > self._most_with_experts:
            return False
        return self._refusal is None and feed.width <= _WIDEST and tokens <= _MOST_TOKENS

    def _span(self, feed: Feed) -> slice:
        """A few numbers of rows serve for all."""
        span = super()._span(feed)
        if not self._suits(feed):
            return span
        return slice(0, min(power_of_two(span.stop), self.store.height))

    def _pass(self, feed: Feed, span: slice, visible: dict[int, int]) -> Result:
        if not self._suits(feed) or not self.store.layers:  # the first pass makes those
            return super()._pass(feed, span, visible)
        wide = _widened(feed, power_of_two(feed.width))
        slots = {window: min(bucket(count), self.store.layouts[window].slots) for window, count in visible.items()}

        def step(table: Tensor, ids: Tensor, states: Tensor | None = None) -> tuple[Tensor, ...]:
            """On zeros, every column is padding, which leaves the store as it is."""
            with attention_as(folding_groups()), standing_in(self._experts):
                cache = PassCache(self.store, span, table, slots)
                logits, tapped = self._network(wide._replace(ids=ids, states=states), cache)
            return logits, *tapped.values()

        key = getattr(self._network, "depth", 0), wide.logits, repr(feed.taps), *slots.values()
        inputs = self._table(wide, span), wide.ids, *([] if wide.states is None else [wide.states])
        logits, *states = self._graphs.run(key, step, *inputs)
        taps = feed.taps.layers or range(len(states))  # a head's states have no taps, and count from 0
        tapped = {tap: last_columns(part, feed.width) for tap, part in zip(taps, states, strict=True)}
        return last_columns(logits, feed.logits), tapped


def why_not_captured(*parts: Any) -> str | None:
    modules = nn.ModuleList(parts)
    if not capture.is_on(compat.input_device(parts[0])):
        return f"{capture.SWITCH} is 0"
    if compat.hooks(None) or any(map(compat.hooks, modules.modules())):
        return "a graph would skip its hooks"
    if any(map(compat.is_compiled_by_user, modules.modules())):
        return "it is compiled already"
    kinds = {type(module) for module in modules.modules()} - {nn.ModuleList}
    if any(map(users_modules, parts)) or not all(map(compat.is_upstream, functions_behind(kinds))):
        return "a graph would freeze the code that was added to it"
    devices = {weight.device for weight in modules.parameters()}
    if len(devices) > 1 or torch.device("meta") in devices:  # as offloaded ones say
        return "its weights are not all on one GPU"
    if not experts.most_tokens(experts.stand_ins(modules)):
        return "in a graph on this card, its large experts would be copied for each token"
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
