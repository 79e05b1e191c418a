"""Drafting with a smaller model that shares the target's tokenizer."""

from torch import Tensor

from ..models.reader import Reader
from ..sampling.vocabulary import align
from .base import Draw, Guess, Proposal


class ModelDrafter:
    def __init__(self, reader: Reader, draw: Draw, width: int) -> None:
        """`width` is that of the target's logits."""
        self._reader, self._draw, self._width = reader, draw, width

    def start(self, ids: Tensor) -> None:
        if ids.shape[1]:  # a prompt of embeddings alone has no ids
            self._reader.logits(ids)

    def propose(self, proposal: Proposal) -> Guess | None:
        logits = self._reader.logits(proposal.ids)
        if logits is None:
            return None
        return self._draw(proposal.ids, align(logits.to(proposal.ids.device), self._width))

    def rewind(self, length: int) -> None:
        self._reader.rewind(length)
