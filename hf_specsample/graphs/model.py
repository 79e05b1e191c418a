"""A draft model whose steps are replayed, and its drafter."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers as tf
from torch import Tensor

from .. import compat
from ..drafters.draft import Draft
from ..drafters.model import ModelDrafter
from ..drafters.rows import Rows
from ..introspection.fingerprint import fingerprint
from ..models.base import Model, Scored
from ..models.drafts import Inputs, is_text
from . import capture
from .cache import FixedCache
from .pool import pool_of, why_not_captured
from .steps import Masks, Steps, sample_ids

_FULL, _SLIDING = "full_attention", "sliding_attention"


class GraphedDrafter(ModelDrafter):
    """Where there can be no graph, it calls `on_eager` and is an ordinary `ModelDrafter`."""

    def __init__(self, *args: Any, on_eager: Callable[[], None], **options: Any) -> None:
        super().__init__(*args, **options)
        self._on_eager = on_eager

    def propose(self, rows: Rows, draft: Draft) -> None:
        if self._model is None or isinstance(self._model, GraphedModel):
            draft.judge = None  # to ask after each token would wait for the device
        super().propose(rows, draft)

    def _needs_opening(self, length: int) -> bool:
        is_full = isinstance(self._model, GraphedModel) and length > self._model.capacity
        return is_full or super()._needs_opening(length)

    def _new_model(self, ids: Tensor, inputs: Inputs, held: dict[str, Any], length: int) -> Model:
        if reason := _why_eager(self._draft, inputs):
            capture.warn_eager(self._base, reason)
        elif (model := GraphedModel(self._base)).open(len(ids), length, inputs.get("attention_mask"), held):
            return model
        self._on_eager()
        return super()._new_model(ids, inputs, held, length)


class GraphedModel(Model):
    _steps: Steps

    def __init__(self, model: tf.PreTrainedModel) -> None:
        self._model = model
        self._pool = pool_of(model, settings=fingerprint(model))
        self._length = 0

    def open(self, batch: int, length: int, mask: Tensor | None, held: dict[str, Any]) -> bool:
        """Borrow a cache and graph for `length` columns and more, if there can be one. `held` is an earlier call's."""
        if steps := self._pool.resume(self, length, held.get("cache")):
            self._length = held["standing"]
            steps.pad(mask)
        elif steps := self._pool.borrow(self._model, self, batch, length, functools.partial(self._capture, batch)):
            steps.begin(mask)
        else:
            return False
        self._steps = steps
        return True

    @property
    def capacity(self) -> int:
        return self._steps.capacity

    @property
    def length(self) -> int:
        return self._length

    @property
    def cache(self) -> object:
        return self._pool.label(self._steps)

    def read(self, ids: Tensor) -> Scored:
        return self.score(ids)

    def score(self, ids: Tensor) -> Scored:
        start = self._length
        (logits,) = self._steps.run(self._network, start, ids[:, start:])
        self._length = ids.shape[1]
        return Scored(start, self._length, logits)

    def keep(self, length: int) -> None:
        self._length = min(self._length, length)

    def _capture(self, batch: int, capacity: int) -> Steps:
        model, device = self._model, compat.input_device(self._model)
        with capture.plain_modes(device):
            ids = sample_ids(batch, compat.embedding_rows(model), device)
            expected = model(input_ids=ids, use_cache=False).logits[:, -1:]
        steps = Steps(batch, capacity, model.dtype, device)
        steps.capture(self._network, [ids], expected)
        return steps

    def _network(self, *inputs: Tensor, positions: Tensor, masks: Masks, cache: FixedCache) -> tuple[Tensor, ...]:
        window = getattr(self._model.config.get_text_config(decoder=True), "sliding_window", None)
        kinds = _layer_kinds(self._model)
        mask: Any = masks(None if _FULL in kinds else window)
        if len(kinds) > 1:
            mask = {_FULL: mask, _SLIDING: masks(window)}
        options = {compat.CACHE_KEYWORD: cache, "attention_mask": mask, "position_ids": positions, "use_cache": True}
        if compat.accepts(self._model, "logits_to_keep"):
            options["logits_to_keep"] = 1
        return (self._model(input_ids=inputs[0], **options).logits[:, -1:],)


def _why_eager(draft: torch.nn.Module, inputs: Inputs) -> str | None:
    model = compat.base_model(draft)
    if model.config.is_encoder_decoder or compat.learns_prompts(draft) or not is_text(inputs):
        return "it reads more than text"
    if not _layer_kinds(model) <= {_FULL, _SLIDING} or not compat.takes_standard_cache(model):
        return "its cache holds more than keys and values"
    if compat.attention_kind(model) not in ("sdpa", "eager"):
        return "its attention takes no mask; load it with attn_implementation='sdpa'"
    return why_not_captured(model)


def _layer_kinds(model: tf.PreTrainedModel) -> set[str]:
    return set(getattr(model.config.get_text_config(decoder=True), "layer_types", None) or ())
