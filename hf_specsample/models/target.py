"""The target: it scores a whole draft in one pass, and its cache is the user's."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers as tf
from torch import Tensor

from .. import compat
from ..kernels.swap import scoring
from . import caches, limits
from .base import Scored
from .modules import ModuleModel


class Target(ModuleModel):
    """A pass over one column is plain `generate`'s own step, and leaves the cache as that would."""

    def __init__(
        self, model: tf.PreTrainedModel, config: tf.GenerationConfig, kwargs: dict[str, Any], longest: int
    ) -> None:
        """All but `longest`, the most tokens in a draft, is as stock `generate` has prepared it."""
        super().__init__(model, config, kwargs, longest + 1)
        self.prompt_kwargs = dict(kwargs)
        self.longest = longest
        self.taps: Sequence[int] = ()
        self.tap_arguments: dict[str, Any] = {}  # what else its passes need, for the drafter that taps them
        self.check: Callable[[Target], str | None] = lambda _: None  # runs when the first draft is due
        self.fallback: str | None = None  # why no more drafts may be scored
        self._limit: limits.Limit | None = None
        self._stop_recording: caches.Undo | None = None  # set while the cache holds a whole pass over a draft

    def read(self, ids: Tensor) -> Scored:
        """Exactly as plain `generate` reads the prompt, in chunks if the call says so."""
        if self.taps:
            self._trail[-1].update({"output_hidden_states": True} | self.tap_arguments)
        chunks: list[dict[int, Tensor]] = []
        watch = (lambda outputs: chunks.append(self._tapped(outputs))) if self.taps else None
        self._length = compat.cached_columns(self.model, self.config, self._trail[-1], ids)
        outputs = compat.prefill(self.model, ids, self.config, self._trail[-1], watch)
        states = {tap: torch.cat([chunk[tap] for chunk in chunks], 1) for tap in chunks[0]} if chunks else {}
        return self._note(ids, outputs, 1)._replace(states=states)

    def room(self, length: int) -> int:
        """How many draft tokens may follow `length` committed ones."""
        if not self.longest or self.fallback:
            return 0
        is_first = self._limit is None
        self._limit = self._limit or limits.limit_of(self)
        room, self.fallback = self._limit(self, length)
        # The limit goes first: the self-check's short text would reset a dynamic RoPE that the prompt has stretched.
        if is_first and not self.fallback:
            self.fallback = self.check(self)
        return 0 if self.fallback else min(room, self.longest)

    def score(self, ids: Tensor) -> Scored:
        width = ids.shape[1] - self._length
        inputs = self._inputs(ids, width)
        cache = self.cache
        if width > 1 or caches.is_plain(cache):
            self._saved = self._length, caches.snapshot(cache)
        stop_recording = caches.record(cache, width) if width > 1 else None
        with scoring():
            scored = self._note(ids, self._forward(**inputs, return_dict=True), width)
        if scored.logits.shape[1] != width:
            raise RuntimeError(f"the target returned logits for {scored.logits.shape[1]} of {width} tokens")
        self._stop_recording = stop_recording
        if width == 1:
            self._saved = None
        spoilt = scored.logits.amax().isnan() if width > 1 else None
        return scored._replace(states=self._tapped(scored.outputs, width), spoilt=spoilt)

    def score_up_to_nan(self, ids: Tensor, spoilt: Scored) -> Scored:
        """Score `ids` again, leaving out draft tokens from the end until the logits are numbers."""
        self.fallback = "the target's logits held NaN"
        scored = spoilt
        while scored.spoilt:
            self.keep(scored.start)
            caches.scrub(self.cache)
            scored = self.score(ids[:, : scored.end - 1])
        return scored

    def keep(self, length: int) -> None:
        if self._saved is None:
            return
        start, restore = self._saved
        stop_recording, self._stop_recording = self._stop_recording, None
        if stop_recording and length > start:
            caches.crop(self.cache, self._length - length)
            stop_recording()
            self._shorten(length)
        else:
            # An exception may have left the layers at different lengths, and Mamba cannot crop a whole pass.
            restore()
            self._shorten(start)
        self._saved = None

    def _tapped(self, outputs: Any, width: int = 0) -> dict[int, Tensor]:
        name = "decoder_hidden_states" if self.model.config.is_encoder_decoder else "hidden_states"
        layers = outputs.get(name) or ()
        return {tap: layers[tap][:, -width:] for tap in self.taps if -len(layers) <= tap < len(layers)}
