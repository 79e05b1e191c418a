"""Lengths that a pass over a draft must not cross."""

import sys
from typing import Any

from torch import Tensor

from ..runners import caches, compat


class Limits:
    """At a boundary a model raises or changes its position encoding, and must do so at the same token as ever."""

    def __init__(
        self, model: Any, positions: Tensor | None = None, cache: Any = None, prompt: int = 0, surplus: int = 0
    ) -> None:
        """`positions` are those of a prompt of that length, and `surplus` how many more tokens `cache` holds."""
        self._surplus = surplus
        # Models count by ids, by cache slots or by positions; embeddings, prefixes and padding set these apart.
        self._offsets = {0, max(surplus, 0)}
        if positions is not None:
            self._offsets.add(int(positions.max()) + 1 - prompt)
        context = compat.context_size(model)
        sizes = context, caches.capacity(cache), *compat.rope_switches(model)
        self._boundaries = {size - offset for size in sizes if size for offset in self._offsets}
        self._end = sys.maxsize, ""
        if context and any(rope["rope_type"] == "dynamic" for rope in compat.rope_settings(model)):
            self.end_at(context, f"past {context} tokens the target's dynamic RoPE changes with every token")
        for size in compat.sparse_budgets(model):
            self.end_at(size, f"past {size} tokens the target's sparse attention may pick other keys in a wide pass")

    def end_at(self, size: int, reason: str) -> None:
        """Past `size` tokens a wide pass differs from single steps."""
        self._end = min(self._end, (size - max(self._offsets), reason))

    def room(self, length: int, surplus: int) -> tuple[int, str | None]:
        """For a draft after `length` committed tokens; and why there will be none from here on, if so."""
        if length - 2 in self._boundaries and surplus < self._surplus:
            return 0, "the target dropped its cache where its position encoding changes"
        end, reason = self._end
        if length >= end:
            return 0, reason
        # The first step past a boundary goes alone too: a model may rebuild its cache there.
        coming = [boundary for boundary in self._boundaries if length <= boundary + 1]
        return max(min([end, *coming]) - length, 0), None
