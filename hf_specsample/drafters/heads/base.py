"""What the drafters of all heads share: tapping the target, and keeping the head's side of the text."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Generator
from typing import Any

import torch
import transformers as tf
from torch import Tensor

from ...runners import compat
from ...runners.base import Prepared, Runner, Scored
from ...runners.batch import Batch, Held, batch_on, host_mask
from ...runners.choice import for_a_head
from ...runners.modules import Network
from ...runners.ranks import Ranks
from ...runners.store import KVStore
from ...runners.views import in_eval_mode
from ...sampling.vocabulary import embeddable
from ..base import Drafter, Draw
from ..draft import Draft
from ..embeddings import nearest_ids
from ..rows import Rows
from .context import MASKED, Context
from .tapping import tap_arguments

Guesses = Generator[Tensor, None, None]

CARRIED = 0  # among a head's `Scored.states`, those that its next step reads
COLUMNS_AT_ONCE = 512  # of a backlog, which bounds the size of a mask


class HeadDrafter(Drafter):
    """A subclass writes `require_fit`, `_wanted`, `_runner` and `_guesses`."""

    name = "the head"

    def __init__(
        self,
        head: Any,
        call: Prepared,
        draw: Draw,
        conversation: dict[str, Any],
        *,
        kernels: bool,
        on_eager: Callable[[str], None],
    ) -> None:
        """`conversation` holds the context of the previous turn, and is filled for the next.

        `on_eager` is told after each round on a runner that is not graphed, and which runner that is.
        """
        self._head: Any = in_eval_mode(head)
        self._target, self._call_kwargs = call.model, call.kwargs
        self._draw, self._conversation, self._kernels, self._on_eager = draw, conversation, kernels, on_eager
        self._device, self._dtype = compat.input_device(head), head.dtype
        self._embedding_rows = compat.embedding_rows(call.model)
        cache = compat.cache_in(call.kwargs)
        self._cached = int(cache.get_seq_length()) if isinstance(cache, tf.Cache) else 0  # columns, before this call
        self._has_begun = False
        self._offset = 0  # the column at which the call's ids begin
        self._mask: Tensor | None = None  # [batch, columns up to the prompt's end]; None without padding
        self._padding: Tensor | int = 0  # [batch, 1], its zeros
        self._context = Context(self._cached, self._cached)
        self._passed_over = ""
        self.taps, arguments = self._wanted()
        self.tap_arguments = tap_arguments(call.kwargs, self.taps, arguments)

    @staticmethod
    def require_fit(head: Any, target: tf.PreTrainedConfig) -> None:
        """Raises `Misfit` if `head` was made for another target."""

    def _wanted(self) -> tuple[tuple[int, ...], dict[str, Any]]:
        """The taps, and what else the target's passes need."""
        raise NotImplementedError

    def _empty_stores(self, rows: int) -> list[Any]:
        return [self._empty_store(rows)]

    def _runner(self, store: Any, depth: int) -> Runner:
        """For the store at that index among the `_empty_stores`."""
        raise NotImplementedError

    def _guesses(self, draft: Draft) -> Guesses:
        """Logits of [batch, vocab] for each column in turn. The token drawn from one is in `draft` before the next.

        Afterwards the stores forget whatever lies past the context's `start`.
        """
        raise NotImplementedError

    def propose(self, rows: Rows, draft: Draft) -> None:
        runners = [batch.runner for batch in self._batches]
        if any(runner.is_graphed for runner in runners):
            draft.judge = None  # to ask after each token would wait for the device
        with contextlib.closing(self._guesses(draft)) as guesses:
            while self._wants_more(draft) and (logits := next(guesses, None)) is not None:
                self._draw(draft, logits)
        self._keep()
        for runner in runners:
            if not runner.is_graphed:
                self._on_eager(runner.name + self._passed_over)

    def observe(self, rows: Rows, scored: Scored) -> None:
        parts = [scored.states[tap].to(self._device, self._dtype) for tap in self.taps]
        width = parts[0].shape[1]
        if not self._has_begun:
            self._has_begun = True
            self._begin(rows.ids[:, : scored.end], self._cached + width)
        standing = width - (scored.end - (rows.length - 1))
        self._context.unread.append(torch.cat([part[:, :standing] for part in parts], -1))
        if rows.done:
            self._context.text = self._masked(self._text(rows.ids))
            self._conversation["context"] = self._context

    def backlog(self, rows: Rows) -> float:
        return (self._context.end - self._context.start) * self._relative_size

    def _wants_more(self, draft: Draft) -> bool:
        return draft.wants_more()

    @functools.cached_property
    def _batches(self) -> list[Batch]:
        """One for each store, with the context's columns from `first` on."""
        context, rows = self._context, len(self._context.states())
        mask = host_mask(self._mask, rows)

        def opened(held: list[Held]) -> list[Batch]:
            stores, length = self._empty_stores(rows), context.start - context.first
            return [
                batch_on(functools.partial(self._runner, depth=depth), store, mask[:, context.first :], own, length)
                for depth, (store, own) in enumerate(itertools.zip_longest(stores, held))
            ]

        batches = opened(context.held)
        if any(batch.length != context.start - context.first for batch in batches):  # it has lost the earlier turns
            context.first, batches = context.start, []
            batches = opened([])
        context.held = [batch.held for batch in batches]
        return batches

    def _keep(self) -> None:
        for batch in self._batches:
            batch.keep(self._context.start - self._context.first)

    def _empty_store(self, rows: int) -> KVStore:
        return KVStore([size for _, size in compat.attention_layers(self._head.config) or ()], rows)

    def _on_modules(self, network: Network, store: KVStore, *borrowed: torch.nn.Module) -> Runner:
        runner, self._passed_over = for_a_head(network, store, self._head, *borrowed)
        return runner

    def _following(self, draft: Draft, ahead: int) -> Tensor:
        """For each column from the context's `first` on, the token that is so many `ahead` of it."""
        return self._tokens(draft, self._context.first + ahead, None)

    def _lender(self) -> tf.PreTrainedModel:
        """The target, for a head that borrows its embedding or its output layer."""
        if Ranks(self._target).sharded:
            raise ValueError("it borrows layers from the target, which is sharded over ranks")
        return self._target

    def _begin(self, prompt: Tensor, columns: int) -> None:
        """After the pass over `prompt`, which left that many `columns` in the target's cache."""
        self._offset = columns - prompt.shape[1]
        mask = self._call_kwargs.get("attention_mask")
        if isinstance(mask, Tensor) and mask.ndim == 2 and not mask.all():
            self._mask = torch.nn.functional.pad(mask.to(self._device, torch.bool), (columns - mask.shape[1], 0))
            self._padding = (~self._mask).sum(1, keepdim=True)
        earlier = self._conversation.pop("context", None)
        repeated = prompt[:, : max(self._cached - self._offset, 0)].to(self._device)
        if earlier is not None and earlier.resume(self._cached, self._masked(repeated, self._offset)):
            self._context = earlier

    def _text(self, ids: Tensor) -> Tensor:
        """The token of every column."""
        ids = ids.to(self._device)
        return torch.cat([self._earlier_text.expand(len(ids), -1), ids], 1) if self._offset else ids

    @functools.cached_property
    def _earlier_text(self) -> Tensor:
        """Of the columns before the call's ids: a prompt of embeddings, or turns that only the cache still holds."""
        embeddings = self._call_kwargs.get("inputs_embeds")
        if embeddings is not None:
            known = nearest_ids(self._target, embeddings)
        elif self._context.text is not None:
            known = self._context.text[:, : self._offset]
        else:
            known = torch.zeros((1, 0), dtype=torch.long, device=self._device)
        return torch.nn.functional.pad(known.to(self._device), (self._offset - known.shape[1], 0))

    def _tokens(self, draft: Draft, start: int, end: int | None) -> Tensor:
        """[batch, end - start], for the target's embedding."""
        return embeddable(self._text(draft.ids)[:, start:end], self._embedding_rows)

    def _real(self, start: int, end: int) -> Tensor | None:
        """[batch, end - start], whether each column is not padding. None if the text has no padding."""
        if self._mask is None:
            return None
        return torch.nn.functional.pad(self._mask, (0, max(end - self._mask.shape[1], 0)), value=True)[:, start:end]

    def _positions(self, start: int, end: int) -> Tensor:
        """[batch or 1, end - start], as `generate` numbers the columns."""
        if self._mask is not None and start < self._mask.shape[1]:
            real: Any = self._real(0, end)
            return (real.cumsum(1)[:, start:] - 1).clamp(min=0)
        return torch.arange(start, end, device=self._device)[None] - self._padding

    def _masked(self, text: Tensor, start: int = 0) -> Tensor:
        real = self._real(start, start + text.shape[1])
        return text if real is None else text.masked_fill(~real, MASKED)

    @functools.cached_property
    def _relative_size(self) -> float:
        sizes = [sum(weight.numel() for weight in part.parameters()) for part in (self._head.layers, self._target)]
        return sizes[0] / sizes[1]
