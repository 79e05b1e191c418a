"""A model's layers as one program for the workers, whatever form their weights are in, and a pass through them."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from . import threads
from .blocks import write_layer
from .layers import Given, Layer, Norm
from .program import Program
from .tensors import NO_VIEW, is_dense, view
from .workers import jobs, steps
from .workers.emitter import LINE
from .workers.passes import pass_worker, series_worker
from .workers.team import team_worker
from .workers.tokens import token_worker

STATES = "states"  # among the tensors that a pass is given
_TOKENS_AT_ONCE = 1024  # which bounds the scratch memory


def cache_record(keys: Tensor, values: Tensor, states: Tensor | None = None) -> tuple[object, ...]:
    """As `jobs.CACHE`. The caller keeps the tensors alive, and sets `firsts`."""
    return 0, keys.shape[2] - 1, view(keys), view(values), NO_VIEW if states is None else view(states)


class Stack:
    """Making one compiles the workers that it needs. It raises `Unfit` for layers that they cannot run."""

    def __init__(self, layers: Sequence[Layer], like: Mapping[str, Tensor], norm: Norm | None = None) -> None:
        """`like` are tensors like those that each pass is given, [tokens, any]. `norm` counts as one more layer."""
        self.layers, self.dtype, self._like = layers, like[STATES].dtype, like
        self._program = program = Program(self.dtype, like)
        self._starts = [0]  # each layer's first step
        state = program.given(Given(STATES, like[STATES].shape[1]))
        for layer in layers:
            write_layer(program, layer, state)
            self._starts.append(len(program.steps))
        program.normalise(state, norm)
        self._starts.append(len(program.steps))
        self._steps = np.array(program.steps, jobs.STEP)
        (writing,) = np.nonzero(np.isin(self._steps["kind"], (steps.STORE, steps.RECUR)))
        self.writers = int(np.searchsorted(self._starts, writing[-1], "right"))  # the later layers keep nothing
        sizes = -(-np.array(list(program.buffers.values())) // LINE) * LINE
        self._offsets, self._scratch = sizes.cumsum() - sizes, int(sizes.sum())  # in bytes a token
        self._worker = pass_worker()
        team_worker()  # compiled now, while a fault can still be survived
        self._job = jobs.record(jobs.PASS, token_worker=token_worker().address, series_worker=series_worker().address)

    def run(
        self, given: Mapping[str, Tensor], places: np.ndarray, caches: np.ndarray, layers: range, *, is_prompt: bool
    ) -> Tensor:
        """The states after `layers`. `places`, [tokens, 2], has each token's row of the `caches` and its position.

        A prompt's products are faster on many tokens, and sum in another order than those of a single token.
        """
        count, tensors = len(places), {name: given[name] for name in self._like}
        if not all(is_dense(tensors[name], like.dtype, (count, like.shape[1])) for name, like in self._like.items()):
            raise ValueError("the inputs of a pass do not fit its layers")
        tensors[STATES] = tensors[STATES].clone()
        most = min(count, _TOKENS_AT_ONCE)
        scratch = torch.empty(most * self._scratch, dtype=torch.uint8, device="cpu")
        buffers = scratch.data_ptr() + most * self._offsets
        first, end = self._starts[layers.start], self._starts[layers.stop]
        for start in range(0, count, _TOKENS_AT_ONCE):
            buffers[: len(tensors)] = [own.data_ptr() + start * own.shape[1] * own.itemsize for own in tensors.values()]
            job = np.frombuffer(bytearray(self._job.tobytes()), jobs.PASS)  # `copy` is slow: it goes field by field
            jobs.fill(
                job,
                steps=self._steps[first:].ctypes.data,
                count=end - first,
                caches=caches.ctypes.data,
                buffers=buffers.ctypes.data,
                tokens=min(count - start, most),
                places=places[start:].ctypes.data,
                is_prompt=is_prompt,
            )
            threads.run_leading(self._worker, job)
        return tensors[STATES]
