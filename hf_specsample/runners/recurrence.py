"""What the KV store holds of a gated delta-net layer, so that a row can go back to any of its latest tokens.

A state cannot be rewound. So it is kept as it was some tokens ago, beside what each later token did to it:

    state = decay * state + key ⊗ update

A rewind then only shortens the row. Tokens are in rings, at `position % slots`; one more slot takes padding.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Sizes(NamedTuple):
    channels: int  # of the convolution
    taps: int
    heads: int
    key: int
    value: int


class Recurrence(NamedTuple):
    inputs: Tensor  # [rows, 1, slots + 1, channels], of the convolution, which also reads a few before the state
    updates: Tensor  # [rows, heads, slots + 1, key + value + 1] float32: the key, the update and the decay
    # [rows, heads, key + 1, value] float32. The last line begins with its position, so that one write changes both.
    states: Tensor
    sizes: Sizes

    @classmethod
    def empty(cls, rows: int, slots: int, sizes: Sizes, like: Tensor) -> "Recurrence":
        with torch.inference_mode(False):  # or they could not be written to outside that mode
            return cls(
                like.new_zeros(rows, 1, slots + 1, sizes.channels),
                like.new_zeros(rows, sizes.heads, slots + 1, sizes.key + sizes.value + 1, dtype=torch.float32),
                like.new_zeros(rows, sizes.heads, sizes.key + 1, sizes.value, dtype=torch.float32),
                sizes,
            )

    @property
    def slots(self) -> int:
        return self.inputs.shape[2] - 1

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self[:3]

    def of_rows(self, rows: slice | list[int]) -> "Recurrence":
        return Recurrence(self.inputs[rows], self.updates[rows], self.states[rows], self.sizes)

    def begin(self, inputs: Tensor, states: Tensor, lengths: list[int]) -> None:
        """From the last `inputs` of each row, [rows, taps, channels], and its state after `lengths` tokens."""
        ends = torch.tensor(lengths, device=states.device)[:, None]
        self.inputs[:, 0].scatter_(1, self._slots_before(ends, inputs.shape[1]), inputs)
        self.set_state(states.float(), ends)

    def copy_row(self, row: int, source: "Recurrence", own: int, length: int) -> None:
        """From the row `own` of `source`, which holds `length` tokens, and may have other rings."""
        positions = torch.arange(length - min(self.slots, source.slots), length, device=self.inputs.device)
        for ring, other in zip(self[:2], source[:2], strict=True):
            ring[row, :, positions % self.slots] = other[own, :, positions % source.slots]
        self.states[row] = source.states[own]

    def set_state(self, states: Tensor, positions: Tensor) -> None:
        """`states` is [rows, heads, key, value], and `positions` [rows, 1]."""
        line = positions[..., None, None].to(states).expand(-1, states.shape[1], 1, states.shape[3])
        self.states.copy_(torch.cat([states, line], 2))

    @property
    def positions(self) -> Tensor:
        """[rows, 1], of the states."""
        return self.states[:, 0, -1, :1].long()

    def state_at(self, lengths: Tensor) -> Tensor:
        """[rows, heads, key, value], after `lengths` tokens, [rows, 1]; or as it is, where it is further on."""
        positions = self.positions + torch.arange(self.slots, device=lengths.device)
        order = (positions % self.slots)[:, None, :, None].expand(-1, self.sizes.heads, -1, self.updates.shape[3])
        is_held = (positions < lengths)[:, None, :, None]
        keys, updates, decays = (
            self.updates.gather(2, order).where(is_held, 0).split([self.sizes.key, self.sizes.value, 1], 3)
        )
        return advanced(self.states[:, :, :-1], keys, updates, decays.where(is_held, 1).log())

    def inputs_before(self, lengths: Tensor, count: int) -> Tensor:
        """[rows, count, channels], zeros before a row's first token."""
        return self.inputs[:, 0].gather(1, self._slots_before(lengths, count))

    def _slots_before(self, lengths: Tensor, count: int) -> Tensor:
        positions = lengths + torch.arange(-count, 0, device=lengths.device)
        return (positions % self.slots)[..., None].expand(-1, -1, self.sizes.channels)


def advanced(states: Tensor, keys: Tensor, updates: Tensor, powers: Tensor) -> Tensor:
    """Over some tokens, [rows, heads, tokens, any], all at once. `powers` are the logarithms of their decays."""
    from_each = powers.flip(2).cumsum(2).flip(2)
    return states * from_each[:, :, :1].exp() + keys.mT @ (updates * (from_each - powers).exp())
