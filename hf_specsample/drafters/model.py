"""Drafting with a smaller model that shares the target's tokenizer."""

import torch
from torch import Tensor

from ..models.reader import Reader
from ..sampling.vocabulary import align
from .base import Draw, Guess, Proposal


class ModelDrafter:
    def __init__(self, reader: Reader, draw: Draw, width: int, earlier: Tensor) -> None:
        """`width` is that of the target's logits. `earlier`, [batch, n], is text that precedes the call's ids."""
        self._reader, self._draw, self._width, self._earlier = reader, draw, width, earlier

    def start(self, ids: Tensor) -> None:
        self._logits(ids)

    def propose(self, proposal: Proposal) -> Guess:
        return self._draw(proposal.ids, align(self._logits(proposal.ids).to(proposal.ids.device), self._width))

    def rewind(self, length: int) -> None:
        self._reader.rewind(self._earlier.shape[1] + length)

    def _logits(self, ids: Tensor) -> Tensor:
        return self._reader.logits(torch.cat([self._earlier, ids], 1))
