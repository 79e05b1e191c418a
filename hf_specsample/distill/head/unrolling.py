"""A head's steps from every column of a batch of answers at once, as it would take them while drafting."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...drafters.heads.eagle3_network import Eagle3Head, attention
from ..samples import Sample


class Unrolled(nn.Module):
    """The module that is trained. Its state is the head's, so that each checkpoint is a saved head."""

    def __init__(self, head: Eagle3Head) -> None:
        super().__init__()
        self.head = head

    def forward(self, samples: Sequence[Sample], states: Sequence[Tensor], steps: int) -> tuple[Tensor, Tensor, Tensor]:
        """What `lm_head` reads, [rows, hidden]; each row's step; and its place among the batch's answer tokens.

        A draft starts before each answer token. Its later steps read the head's own states and the true tokens.
        Samples lie end to end, so that no product is spent on padding.
        """
        head, device = self.head, self.head.device
        layer: Any = head.layers[0]
        assert head.embed_tokens is not None
        # Pair t is the target's state at t with the token at t + 1. It predicts the token at t + 2.
        pairs = [sample.length - 2 for sample in samples]
        tokens = torch.tensor([token for sample in samples for token in sample.tokens[1:-1]], device=device)
        positions = torch.cat([torch.arange(count) for count in pairs]).to(device)
        owners = torch.arange(len(samples)).repeat_interleave(torch.tensor(pairs)).to(device)
        left = torch.tensor(pairs, device=device)[owners] - positions  # this pair and the later ones of its sample
        answers = torch.tensor([len(sample.answer) for sample in samples], device=device)
        is_start = left <= answers[owners]
        places = is_start.cumsum(0) - 1

        # Each is converted first, as bfloat16 autocast refuses to join float16.
        carry = head.fuse(torch.cat([row[:-1].to(device, head.dtype) for row in states])[None])
        starts = torch.arange(len(tokens), device=device)  # for each row, the pair that its draft started from
        memory: list[list[tuple[Tensor, ...]]] = [[] for _ in samples]  # each step's starts, keys and values
        results = []
        for step in range(steps):
            embeddings = head.embed_tokens(tokens[starts + step]).to(head.dtype)[None]
            residual, queries, keys, values = layer.open(embeddings, carry, head.turns(positions[starts][None] + step))
            for kept, parts in zip(memory, _by_sample(owners[starts], len(samples), starts, keys, values), strict=True):
                kept.append(parts)
            if not step:  # of the prompt, only the keys and values are needed
                starts, residual, queries = starts[is_start], residual[:, is_start], queries[:, :, is_start]
            asked = zip(memory, _by_sample(owners[starts], len(samples), starts, queries), strict=True)
            attended = torch.cat([_attend(kept, own, part) for kept, (own, part) in asked if len(own)], 1)
            normed, carry = head.finish(layer.close(residual, attended))
            results.append((normed[0], torch.full_like(starts, step), places[starts] + step))
            goes_on = left[starts] > step + 1
            starts, carry = starts[goes_on], carry[:, goes_on]
            if not len(starts):
                break
        hidden, row_steps, row_places = map(torch.cat, zip(*results, strict=True))
        return hidden, row_steps, row_places

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.head.state_dict(*args, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        own = {name: tensor for name, tensor in state_dict.items() if name != "t2d"}  # another form of `d2t`
        return self.head.load_state_dict(own, *args, **kwargs)


def _attend(memory: list[tuple[Tensor, ...]], starts: Tensor, queries: Tensor) -> Tensor:
    """A draft sees the true pairs up to its start, and its own later steps."""
    (true, *drafted), keys, values = zip(*memory, strict=True)
    seen = torch.cat([true <= starts[:, None], *(own == starts[:, None] for own in drafted)], 1)
    return attention(queries, torch.cat(keys, 2), torch.cat(values, 2), seen)


def _by_sample(owners: Tensor, count: int, starts: Tensor, *heads: Tensor) -> list[tuple[Tensor, ...]]:
    """`starts`, [rows], and each of `heads`, [1, heads, rows, head size], cut into the rows of each sample."""
    sizes = owners.bincount(minlength=count).tolist()
    return list(zip(starts.split(sizes), *(tensor.split(sizes, 2) for tensor in heads), strict=True))
