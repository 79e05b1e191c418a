"""The stock runner: any model, stepped as plain `generate` steps it. It is the reference for the others."""

import copy
from collections import deque
from typing import Any

import torch
from torch import Tensor

from . import compat
from .base import Feed, Prepared, Runner, Scored, Taps
from .caches import StockCache, carrying_state


class StockRunner(Runner):
    """Inputs go through the model's own `prepare_inputs_for_generation`. Rows move in lock-step, padding and all."""

    name = "stock"
    is_lock_step = True

    def __init__(
        self, call: Prepared, store: StockCache, depth: int, *, covered: int | None = None, outputs: Any = None
    ) -> None:
        """`depth` is the most columns that one `keep` takes back.

        If the prompt has been read, `covered` is how many columns the call's arguments are for, and `outputs` are
        those of the latest pass, if they are known.
        """
        self.store = store
        self._call = call
        self._model = compat.base_model(call.model)
        self._preparer = call.model if compat.learns_prompts(call.model) else self._model
        self._forward = compat.decoding_forward(self._model, call.config, call.kwargs)
        self._covered = covered
        self._outputs = {} if outputs is None else outputs
        # The arguments (masks, positions) for each of the latest lengths, up to `_covered`. Only the model knows how
        # to extend them, and nothing knows how to shorten them.
        self._trail = deque([call.kwargs], maxlen=depth + 1)

    def run(self, feed: Feed) -> Scored:
        end = feed.ids.shape[1]
        with self.store.passing(end, is_draft=feed.logits > 1):
            outputs, states = self._prefill(feed) if self._covered is None else self._step(feed)
            if outputs.logits.shape[1] < feed.logits:
                raise RuntimeError(f"the model returned logits for {outputs.logits.shape[1]} of {feed.logits} tokens")
            self.store.cache = compat.cache_after(outputs, self._trail[-1])
        if outputs.logits.shape[1] > feed.logits:  # some models return a whole prompt's, which must not stay in memory
            outputs.logits = outputs.logits[:, -feed.logits :].clone()
        self._outputs = outputs
        return Scored(outputs.logits, states, feed.real, feed.real.size, outputs)

    def keep(self, lengths: Any) -> None:
        length = min(lengths.values())
        is_on_trail = self._covered is None or length > self._covered - len(self._trail)
        self.store.keep(self.store.rows[0], length if is_on_trail else 0)

    def call_for(self, length: int) -> Prepared:
        """The call as plain `generate` would hold it for a pass that ends at the column `length`."""
        assert self._covered is not None
        for _ in range(self._covered - length):
            self._trail.pop()
        for _ in range(length - self._covered):
            self._trail.append(compat.extended(self._model, self._outputs, self._trail[-1]))
        self._covered = length
        return self._call._replace(kwargs=self._trail[-1])

    def step_inputs(self, ids: Tensor, width: int) -> dict[str, Any]:
        """For a pass over the last `width` columns of `ids`."""
        kwargs = self.call_for(ids.shape[1]).kwargs
        is_cached = kwargs.get("use_cache", True)
        unread = width if is_cached else None
        inputs = self._preparer.prepare_inputs_for_generation(ids, next_sequence_length=unread, **kwargs)
        if is_cached and width > 1:
            compat.untrim_ids(inputs, ids[:, -width:], self._model)
        return inputs

    def twin(self, model: Any, depth: int) -> "StockRunner":
        """A runner that carries on over the same cache with `model`, a view of this one's."""
        length = self.store.rows[0].length
        call = self.call_for(length)
        kwargs = {name: value for name, value in call.kwargs.items() if not name.startswith("output_")}
        config = copy.copy(call.config)
        config.disable_compile, config.compile_config = True, None
        store = StockCache(self.store.cache, len(self.store.rows), length)
        return StockRunner(Prepared(model, config, kwargs), store, depth, covered=length, outputs=self._outputs)

    def _prefill(self, feed: Feed) -> tuple[Any, dict[int, Tensor]]:
        """Exactly as plain `generate` reads the prompt, in chunks if the call says so."""
        chunks: list[dict[int, Tensor]] = []
        kwargs = self._trail[-1] | feed.taps.arguments
        watch = (lambda outputs: chunks.append(self._tapped(outputs, feed.taps))) if feed.taps.layers else None
        # Plain `generate` may lose a recurrent state here. A target must do the same, and a draft need not.
        with carrying_state(self.store.cache, feed.width if self._call.config.is_assistant else 0):
            outputs = compat.prefill(self._preparer, feed.ids, self._call.config, kwargs, watch)
        self._covered = feed.ids.shape[1]
        return outputs, {tap: torch.cat([chunk[tap] for chunk in chunks], 1) for tap in chunks[0]} if chunks else {}

    def _step(self, feed: Feed) -> tuple[Any, dict[int, Tensor]]:
        inputs = self.step_inputs(feed.ids, feed.width) | feed.taps.arguments
        if isinstance(kept := inputs.get("logits_to_keep"), int) and 0 < kept < feed.logits:
            inputs["logits_to_keep"] = feed.logits
        with self.store.recording(feed.width, is_draft=feed.logits > 1):
            outputs = self._forward(**inputs, return_dict=True)
        return outputs, self._tapped(outputs, feed.taps, feed.width)

    def _tapped(self, outputs: Any, taps: Taps, width: int = 0) -> dict[int, Tensor]:
        name = "decoder_hidden_states" if self._model.config.is_encoder_decoder else "hidden_states"
        return tapped(outputs.get(name), taps, width)


def tapped(hidden_states: Any, taps: Taps, width: int) -> dict[int, Tensor]:
    layers = hidden_states or ()
    return {tap: layers[tap][:, -width:] for tap in taps.layers if -len(layers) <= tap < len(layers)}
