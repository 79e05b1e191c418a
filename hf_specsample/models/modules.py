"""Any transformers model, run through its own modules."""

from collections import deque
from typing import Any

import transformers as tf
from torch import Tensor

from .. import compat
from . import caches
from .base import Model, Scored


class ModuleModel(Model):
    """Inputs go through the model's own `prepare_inputs_for_generation`, as in plain `generate`.

    As it stands it serves a draft, which takes several passes before one `keep`. `Target` builds on it.
    """

    def __init__(
        self, model: Any, config: tf.GenerationConfig, kwargs: dict[str, Any], depth: int, length: int = 0
    ) -> None:
        """`depth` is the most columns that one `keep` takes back, and `length` how many the cache holds already."""
        self.model = compat.base_model(model)
        self.config = config
        self._prepare = (model if compat.learns_prompts(model) else self.model).prepare_inputs_for_generation
        self._forward = compat.decoding_forward(self.model, config, kwargs)
        self._length = length
        # The keyword arguments (masks, positions) for each of the latest lengths. Only the model knows how to
        # extend them, and nothing knows how to shorten them.
        self._trail = deque([kwargs], maxlen=depth + 1)
        self._outputs: Any = None
        self._saved: tuple[int, caches.Undo] | None = None  # a length, and the way back to it

    @property
    def length(self) -> int:
        return self._length

    @property
    def cache(self) -> Any:
        return compat.cache_after(self._outputs, self._trail[-1])

    @property
    def kwargs(self) -> dict[str, Any]:
        """As plain `generate` would hold them before its next step."""
        return compat.extended(self.model, self._outputs, self._trail[-1])

    def read(self, ids: Tensor) -> Scored:
        unread = ids.shape[1] - self._length if self._length else None
        inputs = self._prepare(ids, next_sequence_length=unread, is_first_iteration=not unread, **self._trail[-1])
        with caches.carrying_state(self.cache, unread or 0):
            outputs = self.model(**inputs, return_dict=True)
        return self._saving(self._note(ids, outputs, 1))

    def score(self, ids: Tensor) -> Scored:
        inputs = self._inputs(ids, 1)
        with caches.carrying_state(self.cache, ids.shape[1] - self._length):
            outputs = self._forward(**inputs, return_dict=True)
        return self._saving(self._note(ids, outputs, 1))

    def keep(self, length: int) -> None:
        saved, self._saved = self._saved, None
        if length >= self._length:
            return
        oldest = self._length - len(self._trail) + 1
        if caches.is_plain(self.cache) and length >= oldest:
            caches.crop(self.cache, self._length - length)
            self._shorten(length)
        elif saved and oldest <= saved[0] <= length:
            length, restore = saved
            restore()
            self._shorten(length)
        else:
            self._length = 0

    def _inputs(self, ids: Tensor, columns: int) -> dict[str, Any]:
        """For a pass over the rest of `ids` that computes at least the last `columns` of the logits."""
        width = ids.shape[1] - self._length
        for _ in range(width):
            self._trail.append(self.kwargs)
        kwargs = self._trail[-1]
        cached = kwargs.get("use_cache", True)
        inputs = self._prepare(ids, next_sequence_length=width if cached else None, **kwargs)
        if isinstance(kept := inputs.get("logits_to_keep"), int) and 0 < kept < columns:
            inputs["logits_to_keep"] = columns
        if cached and width > 1:
            compat.untrim_ids(inputs, ids[:, -width:], self.model)
        return inputs

    def _note(self, ids: Tensor, outputs: Any, columns: int) -> Scored:
        if outputs.logits.shape[1] > columns:  # some models return a whole prompt's, which must not stay in memory
            outputs.logits = outputs.logits[:, -columns:].clone()
        scored = Scored(self._length, ids.shape[1], outputs.logits, outputs=outputs)
        self._outputs = outputs
        self._length = ids.shape[1]
        return scored

    def _saving(self, scored: Scored) -> Scored:
        """Sliding and recurrent caches cannot be cut after several passes. A round's first holds no draft token."""
        if self._saved is None and not caches.is_plain(self.cache):
            self._saved = self._length, caches.snapshot(self.cache)
        return scored

    def _shorten(self, length: int) -> None:
        for _ in range(self._length - length):
            self._trail.pop()
        self._length = length
