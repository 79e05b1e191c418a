"""A model and its cache, stepped forward by any number of tokens and wound back."""

from collections import deque
from collections.abc import Callable
from typing import Any

import transformers as tf
from torch import Tensor

from .. import compat


class Stepper:
    """Inputs go through the model's own `prepare_inputs_for_generation`, as in plain `generate`."""

    def __init__(
        self,
        model: tf.PreTrainedModel,
        config: tf.GenerationConfig,
        kwargs: dict[str, Any],
        *,
        depth: int,
        prepare: Callable[..., dict[str, Any]] | None = None,
    ) -> None:
        """`depth` is the most tokens that one `rewind` takes back."""
        self.length = 0  # of the ids read so far
        self._model, self._config = model, config
        self._prepare = prepare or model.prepare_inputs_for_generation
        self._forward = compat.decoding_forward(model, config, kwargs)
        # The keyword arguments (masks, positions) for each of the latest lengths. Only the model knows how to
        # extend them, and nothing knows how to shorten them.
        self._trail = deque([kwargs], maxlen=depth + 1)
        self._widest = depth
        self._outputs: Any = None

    @property
    def kwargs(self) -> dict[str, Any]:
        """As plain `generate` would hold them before its next step."""
        return compat.extended(self._model, self._outputs, self._trail[-1])

    @property
    def cache(self) -> Any:
        return compat.cache_after(self._outputs, self._trail[-1])

    def prefill(self, ids: Tensor) -> Any:
        """Read the prompt exactly as plain `generate` does."""
        return self._note(ids, compat.prefill(self._model, ids, self._config, self._trail[-1]))

    def read(self, ids: Tensor, unread: int | None) -> Any:
        """Read the last `unread` tokens of a prompt (None: all) through `prepare`, keeping one column of logits."""
        inputs = self._prepare(ids, next_sequence_length=unread, is_first_iteration=True, **self._trail[-1])
        return self._note(ids, self._model(**inputs, return_dict=True))

    def step(self, ids: Tensor, columns: int) -> Any:
        """Read the rest of `ids`. At least the last `columns` of the logits are computed."""
        count = ids.shape[1] - self.length
        for _ in range(count):
            self._trail.append(self.kwargs)
        kwargs = self._trail[-1]
        cached = kwargs.get("use_cache", True)
        inputs = self._prepare(ids, next_sequence_length=count if cached else None, **kwargs)
        if isinstance(kept := inputs.get("logits_to_keep"), int) and 0 < kept < columns:
            inputs["logits_to_keep"] = columns
        if cached and count > 1:
            compat.restore_block(inputs, ids[:, -count:], self._model)
        return self._note(ids, self._forward(**inputs, return_dict=True))

    def reaches(self, length: int) -> bool:
        return self.length - length < len(self._trail)

    def rewind(self, length: int) -> None:
        """Take back the keyword arguments. The cache is the caller's to crop or restore."""
        for _ in range(self.length - length):
            self._trail.pop()
        self.length = length

    def _note(self, ids: Tensor, outputs: Any) -> Any:
        if outputs.logits.shape[1] > self._widest:  # some models return a whole prompt's
            outputs.logits = outputs.logits[:, -self._widest :].clone()
        self.length = ids.shape[1]
        self._outputs = outputs
        return outputs
