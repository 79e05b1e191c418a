"""Drafting with an EAGLE-3 head."""

import contextlib
from typing import Any

import torch
import transformers as tf
from torch import Tensor

from ...kernels.faults import loading
from ...lazy import lazy
from ...memory import memory_of
from ...notices import Unfit
from ...runners import compat
from ...runners.attention import additive
from ...runners.base import Feed, Runner
from ...runners.choice import int8_view
from ...runners.cpu import obstacles
from ...runners.cpu.swap import is_large_matrix
from ...runners.modules import PassCache, Window
from ...runners.store import KVStore
from ...runners.texts import last_columns
from ...sampling.vocabulary import embeddable
from ..draft import Draft
from .base import CARRIED, Context, Guesses, HeadDrafter, side_by_side
from .eagle3_network import Eagle3Head, default_taps
from .tapping import lent, raw_embeddings, require_fit

_KIND = "EAGLE-3 head"


class Eagle3Network:
    """A head with what it borrows from a target. A feed's states are from `head.fuse`, or the `CARRIED` ones."""

    def __init__(self, head: Eagle3Head, target: tf.PreTrainedModel) -> None:
        self.head = head
        self.embedding = head.embed_tokens or target.get_input_embeddings()
        self.output = head.lm_head or target.get_output_embeddings()

    def __call__(self, feed: Feed, cache: PassCache) -> tuple[Tensor, dict[int, Tensor]]:
        assert feed.states is not None
        mask = additive(cache.seen(0, Window()), feed.states.dtype)
        normed, carried = self.head(self.embeddings(feed.ids), feed.states, cache.positions, mask, cache)
        return self.logits(normed), {CARRIED: carried}

    def embeddings(self, ids: Tensor) -> Tensor:
        ids = embeddable(ids, self.embedding.weight.shape[0])
        return raw_embeddings(self.embedding, ids).to(self.head.device, self.head.dtype)

    def logits(self, normed: Tensor) -> Tensor:
        """In the target's vocabulary."""
        head = self.head
        logits = lent(self.output, normed).to(normed.device) if head.lm_head is None else head.lm_head(normed)
        if head.d2t is None:
            return logits
        ids = head.target_ids()
        everything = logits.new_full((*logits.shape[:2], head.config.vocab_size), -torch.inf)
        return everything.index_copy_(2, ids, logits[..., ids] if head.lm_head is None else logits)


class Eagle3Drafter(HeadDrafter):
    @staticmethod
    def require_fit(head: Eagle3Head, target: tf.PreTrainedConfig) -> None:
        settings, taps = head.settings, _taps(head, target)
        require_fit(_KIND, target, settings.target_hidden_size, head.config.vocab_size, taps)
        if head.config.hidden_size != settings.target_hidden_size and (missing := _borrowed(head)):
            raise ValueError(f"this {_KIND} lacks weights: {missing[0]}, and the target's are of another size")
        if _layer_count(target) in taps and not compat.SELECTS_HIDDEN_STATES:
            raise compat.too_old(f"this {_KIND} reads the state before the target's last norm")

    def _wanted(self) -> tuple[tuple[int, ...], dict[str, Any]]:
        model = self._lender() if _borrowed(self._head) else self._target
        taps = _taps(self._head, model.config)
        return taps, compat.BEFORE_THE_NORM if _layer_count(model.config) in taps else {}

    def _runners(self) -> list[Runner]:
        store = KVStore((), self._options.height)  # its layers take one mask, and each cuts its own window from that
        if self._options.kernels and _suits_a_copy(self._head):
            with contextlib.suppress(Unfit):
                if 8 not in memory_of(self._head).copies:
                    _on_cpu(self._network, store)  # so that none is made in vain
                rounded = Eagle3Network(int8_view(self._head), self._target)
                runner, self._network = _on_cpu(rounded, store), rounded
                return [runner]
        return [self._on_modules(self._network, store, self._network.embedding, self._network.output)]

    @lazy
    def _network(self) -> Eagle3Network:
        return Eagle3Network(self._head, self._target)

    def _guesses(self, draft: Draft, contexts: list[Context]) -> Guesses:
        (reader,) = self._readers
        states = self._network.head.fuse(side_by_side([context.states() for context in contexts]))
        scored = reader.run(self._excerpt(draft), states=states)
        for context in contexts:
            context.mark_read(context.count)
        while True:  # each further guess is from the head's own state
            yield scored
            scored = reader.run(self._excerpt(draft), states=last_columns(scored.states[CARRIED], 1))


def _suits_a_copy(head: Eagle3Head) -> bool:
    is_known = head.device.type == "cpu" and head.config.hidden_act == "silu"
    return is_known and any(map(is_large_matrix, head.modules())) and not obstacles.in_code(head)


def _on_cpu(network: Eagle3Network, store: KVStore) -> Runner:
    def fuse() -> Runner:
        with loading():
            from .eagle3_fused import fused_runner

        return fused_runner(network, store)

    return obstacles.fusing(fuse)


def _taps(head: Eagle3Head, target: tf.PreTrainedConfig) -> tuple[int, ...]:
    return head.settings.taps or default_taps(_layer_count(target))


def _layer_count(target: Any) -> int:
    return target.get_text_config(decoder=True).num_hidden_layers


def _borrowed(head: Eagle3Head) -> list[str]:
    return [f"{name}.weight" for name in ("embed_tokens", "lm_head") if getattr(head, name) is None]
