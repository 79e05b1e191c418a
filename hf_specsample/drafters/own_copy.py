"""The target as its own draft: a 4-bit copy of its matrices drafts on its KV store."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from ..config import SpeculativeConfig
from ..kernels.faults import loading
from ..lazy import lazy
from ..notices import Unfit
from ..runners.base import Prepared, Runner
from ..runners.choice import on_cpu, on_modules
from ..runners.cuda import four_bits
from ..runners.reader import Reader
from ..runners.stock import StockRunner
from ..runners.texts import Excerpt
from . import copy_obstacles
from .base import Drafter, Draw
from .draft import Draft


class SelfDrafter(Drafter):
    """It keeps no text: each round starts from what the target has read, so it never reads the prompt."""

    name = copy_obstacles.NAME

    def __init__(self, call: Prepared, target: Callable[[], Reader], draw: Draw, config: SpeculativeConfig) -> None:
        """`target` gives the target's reader."""
        self._model = call.model
        self._is_on_card = copy_obstacles.is_on_card(call.model)
        self._target = target
        self._draw = draw
        self._on_store: Runner | None = None
        if reason := copy_obstacles.in_call(call, config) or self._obstacle():
            raise Unfit(reason)

    def propose(self, draft: Draft) -> None:
        target, is_clean = self._target(), False
        reader = target.twin(self._runner(target.runner, draft.room))
        try:
            with self._rounded.with_tables():
                while not draft.has_ended() and draft.wants_more():
                    self._step(reader, draft)
            is_clean = not draft.broken
        finally:
            reader.keep({text: target.read[text] for text in draft.texts})
            if not is_clean:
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
        if self._on_store is None and not self._is_on_card:
            with contextlib.suppress(Unfit):
                self._on_store = on_cpu(view, target.store)
        self._on_store = self._on_store or on_modules(view, target.store)
        return self._on_store

    def _obstacle(self) -> str | None:
        return copy_obstacles.in_target(self._model)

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
