"""Drafting through the model's own modules, over the 4-bit matrices."""

import contextlib
from collections.abc import Callable, Iterator

from torch import Tensor, nn

from .. import compat
from ..models import caches
from ..models.target import Target
from . import obstacles

# From the text so far, one column longer at each call, to the logits after it, [batch, vocab].
Step = Callable[[Tensor], Tensor]

_NO_RECORDS = ("output_attentions", "output_hidden_states")


@contextlib.contextmanager
def module_steps(view: nn.Module, target: Target) -> Iterator[Step]:
    """The modules add to the target's cache, which is put back as it was when the block ends, however it does."""
    model, cache = target.model, target.cache
    if reason := obstacles.in_cache(cache):  # one that got its layers only in the pass over the prompt
        raise TypeError(reason)
    kwargs = {name: value for name, value in target.kwargs.items() if name not in _NO_RECORDS}

    def step(ids: Tensor) -> Tensor:
        nonlocal kwargs
        outputs = view(**model.prepare_inputs_for_generation(ids, next_sequence_length=1, **kwargs), return_dict=True)
        kwargs = compat.extended(model, outputs, kwargs)
        return outputs.logits[:, -1]

    restore = caches.snapshot(cache)
    try:
        yield step
    finally:
        restore()
        caches.scrub(cache)
