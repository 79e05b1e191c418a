"""The drafter for `draft="self"`, and prompt lookup in its place where it cannot run."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from ..config import SpeculativeConfig, uses_lookup
from ..drafters.base import Drafter, Draw
from ..drafters.draft import Draft
from ..drafters.lookup import LookupDrafter
from ..drafters.rows import Rows
from ..kernels.faults import loading
from ..models.target import Target
from . import obstacles
from .layers import Layer, layers_of
from .module_steps import Step, module_steps


def self_drafters(
    target: Target, draw: Draw, config: SpeculativeConfig, fall_back: Callable[[str], None]
) -> list[Drafter]:
    """It does not include the lookup that `config` asks for in any case."""
    model, layers = target.model, layers_of(target.model)
    needs_lookup = config.lookup is None and not uses_lookup(config)
    reason = obstacles.in_call(target, config) or obstacles.in_model(model, layers)
    if reason := reason or obstacles.in_placement(model, layers):
        fall_back(reason)
        return [LookupDrafter()] if needs_lookup else []
    drafter = SelfDrafter(target, layers, draw)
    return [drafter, _Understudy(drafter)] if needs_lookup else [drafter]


class SelfDrafter(Drafter):
    """It keeps no text: each round starts from the target's cache, so it never reads the prompt."""

    name = obstacles.NAME

    def __init__(self, target: Target, layers: list[Layer], draw: Draw) -> None:
        self.has_failed = False
        self._target = target
        self._layers = layers
        self._draw = draw

    def propose(self, rows: Rows, draft: Draft) -> None:
        self.has_failed = True  # unless it gets to the end
        model, fused = self._parts
        with model.with_tables(), contextlib.ExitStack() as ending:
            step = fused and fused.open(self._target, draft.room)
            step = step or ending.enter_context(module_steps(model.view, self._target))
            while not rows.end_in(draft) and draft.wants_more():
                self._add_column(step, draft)
        self.has_failed = False

    def _add_column(self, step: Step, draft: Draft) -> None:
        self._draw(draft, step(draft.ids))

    @functools.cached_property
    def _parts(self) -> tuple[Any, Any]:
        """The rounded model, and its fused steps if it has any. They need Numba, and may take seconds to make."""
        with loading():
            from ..kernels.stack import Unsuitable
            from .fused_steps import FusedSteps
            from .rounding import rounded_model

        model = rounded_model(self._target.model, self._layers)
        try:
            return model, FusedSteps(model.view)
        except Unsuitable:
            return model, None


class _Understudy(LookupDrafter):
    """At a fixed length, lookup drafts only once the copy has failed."""

    def __init__(self, drafter: SelfDrafter) -> None:
        super().__init__()
        self._drafter = drafter

    def propose(self, rows: Rows, draft: Draft) -> None:
        if self._drafter.has_failed:
            super().propose(rows, draft)
