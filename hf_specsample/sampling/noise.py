"""Random numbers, and the noise that the draft and the target share under the coupled rule."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..memory import lock

_LEAST_NOISE = torch.finfo(torch.float32).tiny  # Apple GPUs can draw -0.0, and 0 / 0 would win the race


class Randomness:
    """Draws from `generator`, or from torch's global generator for the device."""

    def __init__(self, generator: torch.Generator | None = None) -> None:
        self._generator = generator

    def exponential(self, shape: torch.Size, device: torch.device) -> Tensor:
        with lock():
            noise = self._empty(shape, device).exponential_(generator=self._generator)
        return (noise.clamp_(min=_LEAST_NOISE) if noise.is_mps else noise).to(device)

    def uniform(self, shape: torch.Size, device: torch.device) -> Tensor:
        with lock():
            return self._empty(shape, device).uniform_(generator=self._generator).to(device)

    def undo_exponential(self, like: Tensor, before: Tensor) -> bool:
        """Go back to the state `before`, unless more than one draw has been made since.

        Whoever made another, such as plain `generate` in another thread, would see their numbers come again.
        """
        replay = torch.Generator(like.device if self._generator is None else self._generator.device)
        replay.set_state(before)
        Randomness(replay).exponential(like.shape, like.device)
        expected = replay.get_state().numpy().tobytes()
        with lock():
            # Unlike a comparison of tensors, one of bytes does not hand over to another thread.
            is_latest = self.state(like.device).numpy().tobytes() == expected
            if is_latest:
                self.restore(before, like.device)
        return is_latest

    def state(self, device: torch.device) -> Tensor:
        if self._generator is not None or device.type == "cpu":
            return (self._generator or torch.default_generator).get_state()
        return torch.get_device_module(device).get_rng_state(device)

    def restore(self, state: Tensor, device: torch.device) -> None:
        if self._generator is not None or device.type == "cpu":
            (self._generator or torch.default_generator).set_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)

    def _empty(self, shape: torch.Size, device: torch.device) -> Tensor:
        device = device if self._generator is None else self._generator.device
        return torch.empty(shape, dtype=torch.float32, device=device)


class _Draw(NamedTuple):
    noise: Tensor  # [batch, vocab]
    before: Tensor  # the generator's state


class SharedNoise:
    """One noise tensor for each output column, drawn in the order in which plain `generate` would draw them."""

    def __init__(self, randomness: Randomness, first: int = 0) -> None:
        self.randomness = randomness
        self._first = first  # the column of _ahead[0]
        self._ahead: list[_Draw] = []
        self._latest: tuple[torch.Size, torch.device] | None = None  # of a draw

    def at(self, column: int, shape: torch.Size, device: torch.device) -> Tensor:
        self._latest = shape, device
        while self._first + len(self._ahead) <= column:
            with lock():
                before = self.randomness.state(device)
                self._ahead.append(_Draw(self.randomness.exponential(shape, device), before))
        return self._ahead[column - self._first].noise

    def resume(self, column: int, like: Tensor) -> None:
        """Start afresh at `column`, unless it belongs to the draft for which noise has been drawn ahead."""
        same_shape = self._ahead and self._ahead[0].noise.shape == like.shape
        if not (same_shape and self._first <= column <= self._first + len(self._ahead)):
            self._first, self._ahead = column, []

    def advance(self, column: int) -> None:
        """Columns before `column` are settled and have used their noise."""
        del self._ahead[: max(column - self._first, 0)]
        self._first = column

    def skip(self, column: int) -> None:
        """Use up the noise of `column`, which is not written."""
        if self._latest is not None:
            self.at(column, *self._latest)
        self.advance(column + 1)

    def give_back(self) -> None:
        """Undo the draws for unsettled columns, unless that would replay numbers that someone else has drawn since."""
        for draw in reversed(self._ahead):
            if not self.randomness.undo_exponential(draw.noise, draw.before):
                break
        self._ahead.clear()
