"""Lengths that a block must not cross."""

import sys
from collections.abc import Iterator
from typing import Any

import transformers as tf

from . import caches
from .stepper import Stepper

_CONTEXT_NAMES = ("max_position_embeddings", "max_target_positions", "max_seq_len", "n_positions")


def context_size(model: tf.PreTrainedModel) -> int | None:
    config = model.config.get_text_config(decoder=True)
    sizes = (getattr(config, name, None) for name in _CONTEXT_NAMES)
    return next((size for size in sizes if isinstance(size, int) and size > 0), None)


def rope_settings(model: tf.PreTrainedModel) -> list[dict[str, Any]]:
    """One entry for each kind of layer."""
    settings = getattr(model.config.get_text_config(decoder=True), "rope_parameters", None) or {}
    return [settings] if "rope_type" in settings else [part for part in settings.values() if isinstance(part, dict)]


class Limits:
    """At a boundary a model raises or changes its position encoding, and must do so at the same token as ever."""

    def __init__(self, model: tf.PreTrainedModel, stepper: Stepper, max_length: int | None) -> None:
        context, ropes = context_size(model), rope_settings(model)
        sizes = [context, caches.capacity(stepper.cache)]
        sizes += [rope.get("original_max_position_embeddings") for rope in ropes if rope["rope_type"] == "longrope"]
        self._stepper, self._surplus, offsets = stepper, _surplus(stepper), _offsets(stepper)
        self._boundaries = {size - offset for size in sizes if size for offset in offsets}
        ends = [(size - max(offsets), reason) for size, reason in _inexact_beyond(model)]
        self._exact_end, self._reason = min(ends, default=(sys.maxsize, ""))
        self._end = min(self._exact_end, sys.maxsize if max_length is None else max_length - 1)

    def obstacle(self, length: int) -> str | None:
        """Why no block can be exact from here on."""
        if length - 2 in self._boundaries and _surplus(self._stepper) < self._surplus:
            return "the target dropped its cache where its position encoding changes"
        return self._reason if length >= self._exact_end else None

    def room(self, length: int) -> int:
        """How many draft tokens may follow `length` committed ones."""
        # The first step past a boundary goes alone too: a model may rebuild its cache there.
        ends = [boundary for boundary in self._boundaries if length <= boundary + 1]
        return max(min([self._end, *ends]) - length, 0)


def _inexact_beyond(model: tf.PreTrainedModel) -> Iterator[tuple[int, str]]:
    """Lengths past which a block differs from single steps. The self-check's text is too short to find these."""
    config, context = model.config.get_text_config(decoder=True), context_size(model)
    if context and any(rope["rope_type"] == "dynamic" for rope in rope_settings(model)):
        yield context, f"past {context} tokens the target's dynamic RoPE changes with every token"
    for name in ("index_topk", "indexer_budget"):
        if isinstance(size := getattr(config, name, None), int) and size > 0:
            yield size, f"past {size} tokens the target's sparse attention may pick other keys for a block"
    if config.model_type == "moshi" and (size := config.sliding_window):
        yield size, f"past {size} tokens the target relies on its cache, not a mask, to slide its window"


def _surplus(stepper: Stepper) -> int:
    """How many more tokens the cache holds than the ids do."""
    return int(stepper.cache.get_seq_length()) - stepper.length if caches.layers(stepper.cache) else 0


def _offsets(stepper: Stepper) -> set[int]:
    """Models count by ids, by cache slots or by positions; embeddings, prefixes and padding set these apart."""
    offsets = {0, max(_surplus(stepper), 0)}
    if (positions := stepper.kwargs.get("position_ids")) is not None:
        offsets.add(int(positions.max()) - stepper.length)
    return offsets
