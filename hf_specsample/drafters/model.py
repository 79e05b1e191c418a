"""Drafting with a smaller model that shares the target's tokenizer."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..runners import compat
from ..runners.base import Scored
from ..runners.batch import Batch
from ..sampling.vocabulary import embeddable
from .base import Drafter, Draw
from .draft import Draft
from .opening import Inputs, is_text, open_draft
from .rows import Rows

_MASKED = -1


class ModelDrafter(Drafter):
    """It reads the text when it is first asked. Past the draft's context it starts again from the latest half."""

    name = "the draft"

    def __init__(
        self,
        draft: torch.nn.Module,
        draw: Draw | None = None,
        *,
        prompt: Callable[[], tuple[Tensor | None, Inputs]] = lambda: (None, {}),
        conversation: dict[str, Any] | None = None,
        relative_size: Callable[[], float] = lambda: 1.0,
        on_eager: Callable[[str], None] = lambda _: None,
        **options: Any,
    ) -> None:
        """Without `draw` it only serves `logits`. `options` are those of `open_draft`.

        `prompt` gives the text that precedes the call's ids, if any, and the draft's other inputs.
        `conversation` holds what it read in the previous turn, and is filled for the next.
        `on_eager` is told after each round on a runner that is not graphed, and which runner that is.
        """
        self._draft = draft
        self._draw = draw
        self._prompt = functools.cache(prompt)
        self._conversation = {} if conversation is None else conversation
        self._relative_size = functools.cache(relative_size)
        self._on_eager = on_eager
        self._options = options
        self._base = compat.base_model(draft)
        self._device = compat.input_device(self._base)
        self._context = compat.context_size(self._base)
        self._embedding_rows = compat.embedding_rows(self._base)
        self._batch: Batch | None = None
        self._passed_over = ""
        self._first = 0  # the column of the text at which the model's begins
        self._prompt_length: int | None = None  # of the call's ids

    def propose(self, rows: Rows, draft: Draft) -> None:
        assert self._draw is not None
        while draft.wants_more():
            self._draw(draft, self.logits(self._text(draft.ids)))
            if self._batch is not None and self._batch.runner.is_graphed:
                draft.judge = None  # to ask after each token would wait for the device
        if self._batch is not None and not self._batch.runner.is_graphed:
            self._on_eager(self._batch.runner.name + self._passed_over)

    def observe(self, rows: Rows, scored: Scored) -> None:
        if self._prompt_length is None:
            self._prompt_length = scored.end
        if self._batch is not None:
            self.keep(self._earlier_length() + rows.length - 1)
        # Turning a prompt of embeddings into ids is slow, and not worth it for a turn that may never come.
        if rows.done and (self._batch is not None or self._prompt_length):
            self._remember(self._text(rows.ids))

    def backlog(self, rows: Rows) -> float:
        if self._batch is None:
            read = self._conversation["read"].shape[1] if "read" in self._conversation else 0
        else:
            read = self._first + self._batch.length - self._earlier_length()
        unread = min(max(rows.length - read, 0), self._context or rows.length)
        return unread * self._relative_size()

    def logits(self, text: Tensor) -> Tensor:
        """[batch, vocab], for the token after `text`, which extends what it has read and kept."""
        ids = embeddable(text.to(self._device), self._embedding_rows)
        if self._batch is None or self._needs_opening(ids.shape[1] - self._first):
            self._batch, scored = self._open(ids)
            if self._first + scored.end == ids.shape[1]:
                return scored.logits[:, -1]
            self._batch.keep(scored.end)
        return self._batch.run(ids[:, self._first :]).logits[:, -1]

    def keep(self, length: int) -> None:
        """Only the first `length` columns of the text stand."""
        if self._batch is not None:
            self._batch.keep(max(length - self._first, 0))

    def _open(self, ids: Tensor) -> tuple[Batch, Scored]:
        """The prompt gets a pass of its own, as the call's token types and positions cover no more."""
        _, inputs = self._prompt()
        length = ids.shape[1]
        end = length if self._prompt_length is None else self._earlier_length() + self._prompt_length
        self._first, held = self._resumed(ids[:, :end]) if is_text(inputs) else (0, {})
        if self._outgrows(length - self._first):
            if inputs.keys() - {"attention_mask", "token_type_ids", "position_ids", "num_return_sequences"}:
                raise OverflowError(f"the text has outgrown its context of {self._context} tokens")
            self._first, held, end = length - ((self._context or 0) + 1) // 2, {}, length
        if self._first:
            inputs = {"attention_mask": self._mask(ids[:, :end])[:, self._first :]}
        self._batch = None  # so that its cache is freed first
        model, self._passed_over = open_draft(self._draft, ids[:, self._first : end], inputs, **held, **self._options)
        return model, model.run(ids[:, self._first : end])

    def _needs_opening(self, length: int) -> bool:
        return self._batch is None or not self._batch.length or self._outgrows(length)

    def _resumed(self, ids: Tensor) -> tuple[int, dict[str, Any]]:
        """The previous turn's first column and cache, if `ids` repeat some of what that holds."""
        read, first, held = (self._conversation.pop(name, None) for name in ("read", "first", "held"))
        if read is None or len(read) != len(ids) or read.device != ids.device:
            return 0, {}
        width = min(read.shape[1], ids.shape[1] - 1)
        same = read[:, :width] == ids.masked_fill(self._mask(ids) == 0, _MASKED)[:, :width]
        common = int(same.all(0).long().cumprod(0).sum())
        return (first, dict(held=held, length=common - first)) if common > first else (0, {})

    def _remember(self, text: Tensor) -> None:
        self._conversation["text"] = text
        if self._batch is not None and is_text(self._prompt()[1]):
            ids = embeddable(text.to(self._device), self._embedding_rows)
            read = ids.masked_fill(self._mask(ids) == 0, _MASKED)[:, : self._first + self._batch.length]
            self._conversation.update(read=read, first=self._first, held=self._batch.held)

    def _mask(self, ids: Tensor) -> Tensor:
        mask = torch.ones_like(ids)
        if (given := self._prompt()[1].get("attention_mask")) is not None:
            mask[:, : given.shape[1]] = given.repeat_interleave(len(mask) // len(given), 0).to(mask)
        return mask

    def _text(self, ids: Tensor) -> Tensor:
        earlier, _ = self._prompt()
        return ids if earlier is None else torch.cat([earlier, ids], 1)

    def _earlier_length(self) -> int:
        earlier, _ = self._prompt()
        return 0 if earlier is None else earlier.shape[1]

    def _outgrows(self, length: int) -> bool:
        return self._context is not None and length > self._context
