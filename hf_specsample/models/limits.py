"""Lengths that a pass over a draft must not cross."""

import sys
from collections.abc import Callable, Iterator

import transformers as tf

from .. import compat
from . import caches
from .modules import ModuleModel

# From a target and its committed length to the room for a draft, and why there will be none from here on, if so.
Limit = Callable[[ModuleModel, int], tuple[int, str | None]]


def limit_of(target: ModuleModel) -> Limit:
    """At a boundary a model raises or changes its position encoding, and must do so at the same token as ever."""
    offsets = _offsets(target)
    boundaries = {size - offset for size in _boundaries(target) if size for offset in offsets}
    ends = [(size - max(offsets), reason) for size, reason in _inexact_beyond(target.model)]
    exact_end, why_inexact = min(ends, default=(sys.maxsize, ""))
    surplus = _surplus(target)

    def limit(target: ModuleModel, length: int) -> tuple[int, str | None]:
        if length - 2 in boundaries and _surplus(target) < surplus:
            return 0, "the target dropped its cache where its position encoding changes"
        if length >= exact_end:
            return 0, why_inexact
        # The first step past a boundary goes alone too: a model may rebuild its cache there.
        coming = [boundary for boundary in boundaries if length <= boundary + 1]
        return max(min([exact_end, *coming]) - length, 0), None

    return limit


def _boundaries(target: ModuleModel) -> Iterator[int | None]:
    yield compat.context_size(target.model)
    yield caches.capacity(target.cache)
    for rope in compat.rope_settings(target.model):
        if rope["rope_type"] == "longrope":
            yield rope.get("original_max_position_embeddings")


def _inexact_beyond(model: tf.PreTrainedModel) -> Iterator[tuple[int, str]]:
    """Lengths past which a wide pass differs from single steps. The self-check's text is too short to find these."""
    config = model.config.get_text_config(decoder=True)
    context = compat.context_size(model)
    if context and any(rope["rope_type"] == "dynamic" for rope in compat.rope_settings(model)):
        yield context, f"past {context} tokens the target's dynamic RoPE changes with every token"
    for name in ("index_topk", "indexer_budget"):
        if isinstance(size := getattr(config, name, None), int) and size > 0:
            yield size, f"past {size} tokens the target's sparse attention may pick other keys in a wide pass"
    if config.model_type in compat.SLIDE_BY_CACHE and (size := config.sliding_window):
        yield size, f"past {size} tokens the target relies on its cache, not a mask, to slide its window"


def _surplus(target: ModuleModel) -> int:
    """How many more tokens the cache holds than the ids do."""
    return compat.cache_length(target.cache) - target.length if caches.layers(target.cache) else 0


def _offsets(target: ModuleModel) -> set[int]:
    """Models count by ids, by cache slots or by positions; embeddings, prefixes and padding set these apart."""
    offsets = {0, max(_surplus(target), 0)}
    if (positions := target.kwargs.get("position_ids")) is not None:
        offsets.add(int(positions.max()) - target.length)
    return offsets
