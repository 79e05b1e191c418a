"""A Llama-family draft on a CPU, as one kernel call a pass. An approximate draft costs acceptance, never exactness."""

from typing import Any

from torch import Tensor

from .base import Model, Scored


class FusedModel(Model):
    def __init__(self, text: Any, mask: Tensor | None) -> None:
        """`text` is the kernels' cache over an int8 copy of the draft, and `mask` is that of the prompt."""
        self._text = text
        self._mask = mask

    @property
    def length(self) -> int:
        return self._text.length

    @property
    def cache(self) -> Any:
        return self._text

    def read(self, ids: Tensor) -> Scored:
        return self.score(ids)

    def score(self, ids: Tensor) -> Scored:
        start = self.length
        return Scored(start, ids.shape[1], self._text.read(ids, self._mask)[:, None])

    def keep(self, length: int) -> None:
        self._text.keep(length)
