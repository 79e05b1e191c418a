"""Drafting with an EAGLE-3 head."""

import functools
from typing import Any

import torch
import transformers as tf
from torch import Tensor

from .. import compat
from ..drafters.draft import Draft
from ..models import caches
from ..sampling.vocabulary import embeddable
from .base import COLUMNS_AT_ONCE, Guesses, HeadDrafter
from .eagle3_network import Eagle3Head, default_taps
from .rounded import rounded_head
from .tapping import BEFORE_THE_NORM, lent, raw_embeddings, require_fit

_KIND = "EAGLE-3 head"


class Eagle3Steps:
    """A head with what it borrows from a target."""

    def __init__(self, head: Eagle3Head, target: tf.PreTrainedModel, *, fuse: bool = False) -> None:
        """With `fuse`, a head on a CPU runs on the kernels, over an int8 copy. Its cache must then be dynamic."""
        self.head: Any = (fuse and rounded_head(head)) or head
        self._embedding = head.embed_tokens or target.get_input_embeddings()
        self._embedding_rows = self._embedding.weight.shape[0]
        self._output = target.get_output_embeddings()
        self._target_ids = None if head.d2t is None else head.target_ids()

    def step(
        self, ids: Tensor, states: Tensor, positions: Tensor, mask: Tensor | None, cache: tf.Cache
    ) -> tuple[Tensor, Tensor]:
        """Read n pairs into `cache`, which may be static. Nothing is read back from the device.

        Args:
            ids: [batch, n], the token after each state, in the target's vocabulary.
            states: [batch, n, hidden], from `head.fuse`, or as the previous step returned them.
            positions: [batch or 1, n].
            mask: Additive and causal, [batch, 1, n, slots]. None will do for a growing cache with no padding.

        Returns the last pair's logits in the target's vocabulary, [batch, vocab], and its state, [batch, 1, hidden].
        """
        head = self.head
        embeddings = raw_embeddings(self._embedding, embeddable(ids, self._embedding_rows)).to(states)
        normed, carried = head(embeddings, states, positions, mask, cache)
        if head.lm_head is None:
            logits = lent(self._output, normed[:, 0]).to(states.device)
            logits = logits if self._target_ids is None else logits[:, self._target_ids]
        else:
            logits = head.lm_head(normed[:, 0])
        if self._target_ids is not None:
            everything = logits.new_full((logits.shape[0], head.config.vocab_size), -torch.inf)
            logits = everything.index_copy_(1, self._target_ids, logits)
        return logits, carried


class Eagle3Drafter(HeadDrafter):
    @staticmethod
    def require_fit(head: Eagle3Head, target: tf.PreTrainedConfig) -> None:
        settings, taps = head.settings, _taps(head, target)
        require_fit(_KIND, target, settings.target_hidden_size, head.config.vocab_size, taps)
        if head.config.hidden_size != settings.target_hidden_size and (missing := _borrowed(head)):
            raise ValueError(f"this {_KIND} lacks weights: {missing[0]}, and the target's are of another size")
        if _layer_count(target) in taps and not compat.SELECTS_HIDDEN_STATES:
            raise compat.too_old(f"this {_KIND} reads the state before the target's last norm")

    def _open(self) -> tf.Cache:
        model = self._lender() if _borrowed(self._head) else self._target.model
        taps = _taps(self._head, model.config)
        self._tap(taps, **BEFORE_THE_NORM if _layer_count(model.config) in taps else {})
        return tf.DynamicCache()

    @functools.cached_property
    def _steps(self) -> Eagle3Steps:
        return Eagle3Steps(self._head, self._target.model, fuse=self._fuse)

    def _guesses(self, draft: Draft) -> Guesses:
        context = self._context
        for tapped in context.states().split(COLUMNS_AT_ONCE, 1):
            logits, carried = self._step(draft, self._steps.head.fuse(tapped), context.start)
            context.mark_read(tapped.shape[1])
        yield logits
        yield from self._following(draft, carried)

    def _following(self, draft: Draft, carried: Tensor) -> Guesses:
        """The guesses after a round's first, each from the head's own state."""
        context = self._context
        column = context.start
        try:
            while True:
                logits, carried = self._step(draft, carried, column)
                column += 1
                yield logits
        finally:  # accepted or not, these came from the head's own states
            caches.crop(context.cache, column - context.start)

    def _step(self, draft: Draft, states: Tensor, start: int) -> tuple[Tensor, Tensor]:
        """Pair `states`, for the columns from `start` on, with the tokens that follow them."""
        end = start + states.shape[1]
        ids = self._text(draft.ids)[:, start + 1 : end + 1]
        return self._steps.step(ids, states, self._positions(start, end), self._causal(start, end), self._context.cache)

    def _causal(self, start: int, end: int) -> Tensor | None:
        if (real := self._real(self._context.first, end)) is None:
            return None
        seen = real[:, None, None].expand(-1, 1, end - start, -1).tril(start - self._context.first)
        return torch.zeros_like(seen, dtype=self._dtype).masked_fill_(~seen, torch.finfo(self._dtype).min)


def _taps(head: Eagle3Head, target: tf.PreTrainedConfig) -> tuple[int, ...]:
    return head.settings.taps or default_taps(_layer_count(target))


def _layer_count(target: Any) -> int:
    return target.get_text_config(decoder=True).num_hidden_layers


def _borrowed(head: Eagle3Head) -> list[str]:
    return [f"{name}.weight" for name in ("embed_tokens", "lm_head") if getattr(head, name) is None]
