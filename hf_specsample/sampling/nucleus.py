"""Top-p without an index sort, which on a CPU costs as much as a whole draft step."""

import numpy as np
import torch
from torch import Tensor


def outside_nucleus(scores: Tensor, top_p: float, keep: int) -> Tensor:
    """The tokens that top-p removes from float32 CPU `scores`, [batch, vocab]; at least `keep` stay.

    The sums are taken in ascending order and ties go by index, as after a stable sort, so no bit differs.
    """
    values = scores.numpy()
    ascending = np.sort(values)
    mass = torch.from_numpy(ascending).softmax(-1).cumsum(-1)
    removed = np.empty(values.shape, bool)
    for row, count in enumerate((mass[:, :-keep] <= 1 - top_p).sum(-1).tolist()):
        edge = ascending[row, count]
        np.less(values[row], edge, out=removed[row])
        if ties := count - np.count_nonzero(removed[row]):
            removed[row, np.flatnonzero(values[row] == edge)[:ties]] = True
    return torch.from_numpy(removed)
