"""From a prompt and `generate`'s arguments to a job for the scheduler, and how many of those fit in memory."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import transformers as tf

from ..engine.request import Request
from ..engine.scheduler import Job
from ..runners import caches, compat, obstacles
from ..runners.base import Prepared
from ..runners.cpu.swap import fast_kernels
from ..runners.cuda.cudnn import without_cudnn
from ..runners.devices import free_bytes
from .call import Call
from .dispatch import inside_generate

_MOST_ROWS = {True: 16, False: 128}  # on a CPU, whose passes are bound by arithmetic from there on, and elsewhere
_SHARE_OF_FREE = 0.5
_SPARE_TOKENS = 512  # of a row in a store
_SCORES = 64  # arrays of the vocabulary's size that a row may need at once


class BadPrompt(ValueError):
    """One that fails alone."""


def with_job(
    stock: Callable[..., Any],
    model: Any,
    ids: Sequence[int],
    seed: int,
    then: Callable[[Job, Prepared], Any],
    **kwargs: Any,
) -> Any:
    """`then(job, call)`, from within `stock`, the model's own `generate`. Raises for a prompt that it cannot take."""
    context, vocab = compat.context_size(model), compat.embedding_rows(model)
    if not ids:
        raise BadPrompt("the prompt is empty")
    if context and len(ids) >= context:
        raise BadPrompt(f"the prompt has {len(ids):,} tokens, and the model's context is {context:,}")
    if not 0 <= min(ids) <= max(ids) < vocab:
        raise BadPrompt(f"the prompt has a token id outside the model's {vocab:,}")
    setting = Call(model, stock, (), kwargs).setting
    if len(ids) >= (setting("max_length") or len(ids) + 1) and setting("max_new_tokens") is None:
        raise BadPrompt(f"the prompt has {len(ids):,} tokens, and max_length is {setting('max_length'):,}")

    def take(call: Prepared, ids: Any, processors: Any, criteria: Any) -> Any:
        limit = [tf.MaxLengthCriteria(context)] if context and context < call.config.max_length else []
        return then(
            Job(ids[0].tolist(), processors, tf.StoppingCriteriaList([*limit, *criteria]), call.config, seed), call
        )

    prompt = torch.tensor([ids], device=compat.input_device(model))
    return inside_generate(stock, take, input_ids=prompt, attention_mask=torch.ones_like(prompt), **kwargs)


@contextlib.contextmanager
def working(request: Request) -> Iterator[None]:
    """Around a scheduler's work, and not while the caller has control."""
    is_cuda = compat.input_device(request.target).type == "cuda"
    models = [model for model in (request.target, request.draft) if model is not None and request.config.fast_kernels]
    with torch.no_grad(), fast_kernels(models), without_cudnn() if is_cuda else contextlib.nullcontext():
        yield


def ignores_padding(model: Any, *, trust_hooks: bool) -> bool:
    """Whether a prompt has the same reply in a padded batch. `model` may be in one of PEFT's wrappers."""
    base = compat.base_model(model)
    if compat.learns_prompts(model) or (not trust_hooks and obstacles.in_hooks(base)):
        return False
    return compat.accepts(base, "position_ids") or base.config.model_type in compat.NEED_NO_POSITIONS


def rows_that_fit(request: Request, length: int) -> int:
    """Of `length` tokens each."""
    models = [compat.base_model(model) for model in (request.target, request.draft) if model is not None]
    device = compat.input_device(models[0])
    slots = length + length // 8 + _SPARE_TOKENS
    row = sum(caches.bytes_for(model, slots) for model in models)
    row += 4 * _SCORES * compat.embedding_rows(models[0])
    return min(max(int(_SHARE_OF_FREE * free_bytes(device) / row), 1), _MOST_ROWS[device.type == "cpu"])
