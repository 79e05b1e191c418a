"""The target behind `score` and `rewind`."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers as tf
from torch import Tensor

from . import caches
from .limits import Limits
from .stepper import Stepper


@dataclass
class Block:
    """One pass of the target."""

    logits: list[Tensor]  # K + 1 of [batch, vocab], float32
    width: int  # how many of them may be used
    poisoned: Tensor  # [], whether any is NaN
    outputs: Any
    encoder_decoder: bool

    def layers(self, name: str, place: int) -> Any:
        """The hidden states or attentions that a pass over the token at `place` alone would have returned."""
        own = f"decoder_{name}" if self.encoder_decoder and name != "cross_attentions" else name
        layers, later = getattr(self.outputs, own), self.width - 1 - place
        if self.width == 1 or layers is None:
            return layers

        def cut(layer: Tensor) -> Tensor:
            keys = layer.shape[-1] - (later if name == "attentions" else 0)
            return layer[..., place : place + 1, :keys].clone()

        return tuple(None if layer is None else cut(layer) for layer in layers)


class Target:
    def __init__(
        self, model: tf.PreTrainedModel, config: tf.GenerationConfig, kwargs: dict[str, Any], longest: int
    ) -> None:
        """It scores one token a pass, leaving the cache alone, until `allow_blocks` of up to `longest` + 1."""
        self.stepper = Stepper(model, config, kwargs, depth=longest + 1)
        self._model, self._config, self._longest = model, config, longest
        self._limits: Limits | None = None
        self._recording: caches.Recording | None = None
        self._before: int | None = None  # the length before a pass that has yet to be rewound

    def prefill(self, ids: Tensor) -> Block:
        return self._block(self.stepper.prefill(ids), 1, ids)

    def allow_blocks(self, max_length: int | None) -> None:
        self._limits = Limits(self._model, self.stepper, max_length)

    def room(self, length: int) -> int:
        """How many draft tokens may follow `length` committed ones."""
        return self._limits.room(length) if self._limits else 0

    def obstacle(self, length: int) -> str | None:
        return self._limits.obstacle(length) if self._limits else None

    def score(self, ids: Tensor) -> Block:
        """The logits after the last committed token and after each drafted one."""
        before, cache = self.stepper.length, self.stepper.cache
        if self._limits and cache is not None and not (self._recording and self._recording.cache is cache):
            self._recording = caches.Recording(cache, self._longest + 1)
        outputs = self.stepper.step(ids, ids.shape[1] - before)
        self._before = before
        return self._block(outputs, ids.shape[1] - before, ids)

    def score_up_to_nan(self, ids: Tensor) -> Block:
        """Score `ids` again, leaving out draft tokens from the end until the logits are numbers."""
        before = self._before
        assert before is not None
        for end in range(ids.shape[1] - 1, before, -1):
            self.rewind(before)
            caches.scrub(self.stepper.cache)
            block = self.score(ids[:, :end])
            if not block.poisoned:
                break
        block.logits += [torch.zeros_like(block.logits[0]) for _ in range(ids.shape[1] - end)]
        return block

    def rewind(self, length: int) -> None:
        """Keep the first `length` tokens. Call it once after each pass, even if all stay: some caches trim then."""
        if self._recording and self._recording.cache is self.stepper.cache:
            caches.crop(self._recording.cache, self.stepper.length - length)
        self.stepper.rewind(length)
        self._before = None

    def close(self, length: int) -> None:
        """Leave the cache as plain `generate` would, with no draft token in it, even after an exception."""
        if self._before is not None:
            self.rewind(length)
        if self._recording:
            self._recording.stop()

    def _block(self, outputs: Any, width: int, ids: Tensor) -> Block:
        logits = outputs.logits[:, -width:]
        if logits.shape[1] != width:
            raise RuntimeError(f"the target returned logits for {logits.shape[1]} of {width} tokens")
        columns = [column.to(copy=True, dtype=torch.float32, device=ids.device) for column in logits.unbind(1)]
        poisoned = torch.stack([column.amax() for column in columns]).isnan().any()
        recorded = self._config.output_attentions or self._config.output_hidden_states
        return Block(columns, width, poisoned, outputs if recorded else None, self._model.config.is_encoder_decoder)
