"""Vocabularies of different padded sizes."""

import torch
from torch import Tensor


def align(logits: Tensor, width: int) -> Tensor:
    """A draft's `logits` cut or padded to the target's `width`. The target's own are never cut."""
    missing = width - logits.shape[-1]
    return torch.nn.functional.pad(logits, (0, missing), value=-torch.inf) if missing else logits


def embeddable(ids: Tensor, size: int) -> Tensor:
    """`ids` with a stand-in for each that a draft with `size` embeddings has no row for."""
    return ids.masked_fill((ids >= size) | (ids < 0), 0)
