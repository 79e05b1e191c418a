"""The target as its own draft: a 4-bit copy of its matrices drafts on its KV store. Where it cannot, lookup does."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from ..config import SpeculativeConfig, uses_lookup
from ..kernels.faults import loading
from ..lazy import lazy
from ..notices import Unfit
from ..runners.base import Prepared, Runner
from ..runners.choice import on_cpu, on_modules
from ..runners.cpu.obstacles import in_family
from ..runners.cpu.swap import is_inference
from ..runners.cuda import four_bits
from ..runners.reader import Reader
from ..runners.stock import StockRunner
from ..runners.texts import Excerpt
from . import copy_obstacles
from .base import Drafter, Draw
from .draft import Draft
from .lookup import LookupDrafter


def self_drafters(
    call: Prepared,
    target: Callable[[], Reader],
    draw: Draw,
    config: SpeculativeConfig,
    fall_back: Callable[[str], None],
) -> list[Drafter]:
    """It does not include the lookup that `config` asks for in any case."""
    if reason := copy_obstacles.why_not(call, config):
        fall_back(reason)
        return [LookupDrafter()] if _needs_lookup(config) else []
    return with_understudy(SelfDrafter(call.model, target, draw), config)


def with_understudy(drafter: "SelfDrafter", config: SpeculativeConfig) -> list[Drafter]:
    return [drafter, _Understudy(drafter)] if _needs_lookup(config) else [drafter]


def _needs_lookup(config: SpeculativeConfig) -> bool:
    return config.lookup is None and not uses_lookup(config)


class SelfDrafter(Drafter):
    """It keeps no text: each round starts from what the target has read, so it never reads the prompt."""

    name = copy_obstacles.NAME

    def __init__(self, model: Any, target: Callable[[], Reader], draw: Draw) -> None:
        """`target` gives the target's reader."""
        self.has_failed = False
        self._model = model
        self._is_on_card = copy_obstacles.is_on_card(model)
        self._target = target
        self._draw = draw
        self._on_store: Runner | None = None

    def propose(self, draft: Draft) -> None:
        self.has_failed = True  # unless it gets to the end
        target = self._target()
        reader = target.twin(self._runner(target.runner, draft.room))
        try:
            with self._rounded.with_tables():
                while not draft.has_ended() and draft.wants_more():
                    self._step(reader, draft)
            self.has_failed = False
        finally:
            reader.keep({text: target.read[text] for text in draft.texts})
            if draft.broken or self.has_failed:
                reader.runner.store.scrub()

    def _step(self, reader: Reader, draft: Draft) -> None:
        """One pass. It gives a token, and one more for each of a cascade's guesses that equals what is drawn."""
        if (guesses := draft.guesses) is None:
            return self._draw(draft, reader.run(draft).logits[:, -1])
        ahead = Excerpt(draft.texts, draft.starts, torch.cat([draft.tokens, guesses], 1))
        logits = reader.run(ahead, guesses.shape[1] + 1).logits.unbind(1)
        self._draw(draft, logits[0])
        for guess, following in zip(guesses.unbind(1), logits[1:], strict=True):
            has_missed = (draft.tokens[:, -1] != guess).cpu().numpy() & draft.wanted[:, draft.length - 1]
            if has_missed.any() or draft.has_ended():
                break
            self._draw(draft, following)
        reader.keep(dict(zip(draft.texts, (draft.starts + draft.length - 1).tolist(), strict=True)))

    def _runner(self, target: Runner, room: int) -> Runner:
        view = self._rounded.view
        if isinstance(target, StockRunner):
            if reason := copy_obstacles.in_cache(target.store.cache):  # it may get its layers only from the prompt
                raise TypeError(reason)
            return target.twin(view, room)
        if self._on_store is None and not self._is_on_card and is_inference() and not in_family(view):
            with contextlib.suppress(Unfit):
                self._on_store = on_cpu(view, target.store)
        self._on_store = self._on_store or on_modules(view, target.store)
        return self._on_store

    @lazy
    def _rounded(self) -> Any:
        return made_copy(self._model)


def made_copy(model: Any) -> Any:
    """It needs Numba or bitsandbytes, and may take seconds to make."""
    if copy_obstacles.is_on_card(model):
        return four_bits.rounded_model(model)
    with loading():
        from ..runners.cpu.rounding import rounded_model

    return rounded_model(model, bits=4)


class _Understudy(LookupDrafter):
    """At a fixed length, lookup drafts only once the copy has failed."""

    def __init__(self, drafter: SelfDrafter) -> None:
        super().__init__()
        self._drafter = drafter

    def propose(self, draft: Draft) -> None:
        if self._drafter.has_failed:
            super().propose(draft)
