"""Drafting with a Gemma 4 assistant, which attends to the target's own keys and values and keeps no cache."""

from typing import Any

import torch
import transformers as tf
from torch import Tensor

from ...runners import compat
from ...runners.base import Scored
from ..draft import Draft
from ..rows import Rows
from .base import Guesses, HeadDrafter
from .tapping import Misfit, lent, require_fit

_KIND = "Gemma 4 assistant"
_LAST = -1


class Gemma4Drafter(HeadDrafter):
    _shared: dict[str, tuple[Tensor, ...]]  # the target's keys and values, by the type of layer

    @staticmethod
    def require_fit(head: Any, target: tf.PreTrainedConfig) -> None:
        if not target.model_type.startswith(compat.GEMMA_FAMILY):
            raise Misfit(_KIND, f"it reads the keys and values of a Gemma 4, and this target is a {target.model_type}")
        require_fit(_KIND, target, head.config.backbone_hidden_size, head.config.get_text_config().vocab_size, ())

    def _wanted(self) -> tuple[tuple[int, ...], dict[str, Any]]:
        self._lender()
        return (_LAST,), {"return_shared_kv_states": True}

    def _empty_stores(self, rows: int) -> list[Any]:
        return []

    def observe(self, rows: Rows, scored: Scored) -> None:
        super().observe(rows, scored)
        context = self._context
        context.mark_read(context.end - context.start - 1)  # it needs only the newest state
        self._conversation.clear()
        rejected = scored.end - (rows.length - 1)
        self._shared = {}
        for kind, parts in scored.outputs.shared_kv_states.items():
            # A sliding layer's may have lost their start, and a static cache's go on past the text.
            end = min(parts[0].shape[2] - rejected, context.end)
            self._shared[kind] = tuple(part[:, :, :end] for part in parts)

    def backlog(self, rows: Rows) -> float:
        return 0.0

    def _guesses(self, draft: Draft) -> Guesses:
        column, states = self._context.end, self._context.states()
        shared = {kind: tuple(part.to(states) for part in parts) for kind, parts in self._shared.items()}
        inputs = dict(position_ids=self._positions(column, column + 1), attention_mask=self._real(0, column))
        while True:  # every step is at the newest token's position
            ids = self._tokens(draft, column, column + 1)
            embeddings = lent(self._target.get_input_embeddings(), ids).to(states)
            outputs = self._head(inputs_embeds=torch.cat([embeddings, states], -1), shared_kv_states=shared, **inputs)
            states = outputs.last_hidden_state
            yield outputs.logits[:, 0]
            column += 1
