"""Top-p without an index sort, which on a CPU costs as much as a whole draft step."""

import numpy as np
import torch
from torch import Tensor


def outside_nucleus(scores: Tensor, top_p: float, keep: int) -> Tensor | None:
    """The tokens that top-p removes from float32 CPU `scores`, [batch, vocab]; at least `keep` stay.

    The sums are taken in ascending order, as in transformers, so no bit differs. None if the cut falls between equal
    scores: which of them go then depends on torch's sort, which is not stable.
    """
    values = scores.numpy()
    ascending = np.sort(values)
    mass = torch.from_numpy(ascending).softmax(-1).cumsum(-1)
    removed = np.empty(values.shape, bool)
    for row, count in enumerate((mass[:, :-keep] <= 1 - top_p).sum(-1).tolist()):
        np.less(values[row], ascending[row, count], out=removed[row])
        if np.count_nonzero(removed[row]) != count:
            return None
    return torch.from_numpy(removed)
