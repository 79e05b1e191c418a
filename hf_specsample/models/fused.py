"""The fast path for Llama-family drafts on a CPU."""

from typing import Any

from torch import Tensor, nn

from ..kernels.draft import fused_draft
from ..sampling.vocabulary import embeddable
from .draft import DraftInputs, Runner


def fused_runner(draft: nn.Module, previous: Runner | None) -> "FusedRunner | None":
    """A runner over the draft's current weights (`previous`, if it is one), or None if the draft does not suit."""
    weights = fused_draft(draft)
    if isinstance(previous, FusedRunner) and previous.weights is weights:
        return previous
    return None if weights is None else FusedRunner(weights)


class FusedRunner:
    def __init__(self, weights: Any) -> None:
        self.weights = weights
        self._text = weights.text()
        self._mask: Tensor | None = None

    def open(self, ids: Tensor, inputs: DraftInputs, known: int) -> Tensor:
        self._text.keep(known)
        self._mask = inputs.mask
        return self.logits(ids)

    def logits(self, ids: Tensor) -> Tensor:
        return self._text.read(embeddable(ids, self.weights.embedding_rows), self._mask)

    def rewind(self, length: int) -> bool:
        self._text.keep(length)
        return True
