"""The few tokens that a head has logits for."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..losses import log_probs
from ..samples import Sample, cached_top
from ..scoring import Reference


def likeliest_ids(samples: Sequence[Sample], vocab_size: int, count: int) -> Tensor:
    """The `count` tokens to which the target gave most probability along the answers, in rising order.

    Tokens that it never considered come lowest id first, which in most tokenizers is commonest first.
    """
    mass = torch.zeros(vocab_size, dtype=torch.float64)
    for sample in samples:
        tokens, values = cached_top([sample])
        mass.index_add_(0, tokens.flatten(), values[:, :-1].flatten().double().exp())
    return mass.argsort(descending=True, stable=True)[:count].sort().values


def reduced_reference(samples: Sequence[Sample], places: Tensor, ids: Tensor) -> Reference:
    """The target's cached probabilities at `places`, given that the token is one of `ids`.

    Tokens are indices into `ids`. Any other has the index after the last, and no probability.
    """
    tokens, values = (part.to(ids.device) for part in cached_top(samples))
    indices = torch.searchsorted(ids, tokens)
    is_other = ids[indices.clamp(max=len(ids) - 1)] != tokens
    indices = indices.masked_fill(is_other, len(ids))
    values = log_probs(values.masked_fill(torch.nn.functional.pad(is_other, (0, 1)), -torch.inf), 1.0)
    return lambda chunk: (values[places[chunk]], indices[places[chunk]])
