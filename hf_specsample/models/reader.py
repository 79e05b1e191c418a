"""A draft model reading a text of any length."""

import dataclasses

import torch
from torch import Tensor

from .. import compat
from .draft import DraftInputs, ModuleRunner, Runner
from .fused import fused_runner
from .limits import context_size


class Reader:
    """Next-token logits for a growing text. Past the draft's context it starts again from the latest half."""

    def __init__(self, draft: torch.nn.Module) -> None:
        self.draft = draft
        self._context = context_size(compat.base_model(draft))
        self._runner: Runner | None = None
        self._inputs = DraftInputs()
        self._first = 0  # the column at which the runner's text begins
        self._read: Tensor | None = None  # the ids that the runner holds, from column 0
        self._read_mask: Tensor | None = None
        self._is_open = False
        self._latest = torch.empty(0)

    def begin(self, inputs: DraftInputs, *, fuse: bool) -> None:
        """Start a call. What was read in an earlier one is kept as far as the new text repeats it."""
        fused = fused_runner(self.draft, self._runner) if fuse else None
        runner = fused or (self._runner if isinstance(self._runner, ModuleRunner) else ModuleRunner(self.draft))
        if runner is not self._runner or inputs.extras or inputs.encoded is not None:
            self._read = None
        self._runner, self._inputs, self._is_open = runner, inputs, False

    @torch.inference_mode()
    def logits(self, ids: Tensor) -> Tensor:
        """[batch, vocab], for the token after `ids`."""
        assert self._runner is not None
        length, read, self._read = ids.shape[1], self._read, None  # None stays if the draft raises
        if self._context and length - self._first > self._context:
            if self._inputs.extras or self._inputs.encoded is not None:
                raise OverflowError(f"the text has outgrown its context of {self._context} tokens")
            read = None
        if not self._is_open or read is None:
            self._latest = self._open(self._runner, ids, read)
        elif length > read.shape[1]:
            self._latest = self._runner.logits(ids[:, self._first :])
        self._read, self._is_open = ids, True
        return self._latest

    @torch.inference_mode()
    def rewind(self, length: int) -> None:
        if self._runner is None or self._read is None or not self._is_open:
            return
        self._is_open = length > self._first and self._runner.rewind(length - self._first)
        self._read = self._read[:, :length]

    def _open(self, runner: Runner, ids: Tensor, read: Tensor | None) -> Tensor:
        mask, length = self._inputs.mask, ids.shape[1]
        if mask is not None:
            mask = torch.nn.functional.pad(mask, (0, length - mask.shape[1]), value=1)
        known = 0 if read is None else self._common_columns(read, ids, mask)
        if known <= self._first:
            known, self._first = 0, length - (self._context + 1) // 2 if self._context and length > self._context else 0
        self._read_mask = mask
        inputs = dataclasses.replace(self._inputs, mask=None if mask is None else mask[:, self._first :])
        return runner.open(ids[:, self._first :], inputs, max(known - self._first, 0))

    def _common_columns(self, read: Tensor, ids: Tensor, mask: Tensor | None) -> int:
        if len(read) != len(ids) or read.device != ids.device:
            return 0
        width = min(read.shape[1], ids.shape[1] - 1)
        old, new = (_masked(*pair)[:, :width] for pair in ((read, self._read_mask), (ids, mask)))
        return int((old == new).all(0).long().cumprod(0).sum())


def _masked(ids: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return ids
    mask = torch.nn.functional.pad(mask, (0, ids.shape[1] - mask.shape[1]), value=1)
    return ids.masked_fill(mask == 0, -1)
