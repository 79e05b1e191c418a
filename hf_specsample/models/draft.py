"""Any draft model, stepped through its own modules."""

import contextlib
import copy
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
import transformers as tf
from torch import Tensor

from .. import compat
from ..sampling.vocabulary import embeddable
from . import caches
from .stepper import Stepper


@dataclass
class DraftInputs:
    """What a draft may need besides the ids. Tensors in `source` and `extras` have one row for each prompt."""

    mask: Tensor | None = None  # [batch, prompt length], of the ids
    source: Tensor | None = None  # what an encoder reads
    extras: dict[str, Any] = field(default_factory=dict)  # images, the source's mask and the like
    encoded: Any = None  # the target's encoder outputs, for a draft that is only a decoder
    static_length: int | None = None  # use a static cache of this size, so that steps can be compiled
    compile_config: Any = None
    depth: int = 32  # the most tokens that one rewind takes back


class Runner(Protocol):
    """A draft and its cache. It works out for itself which tokens it has yet to read."""

    def open(self, ids: Tensor, inputs: DraftInputs, known: int) -> Tensor:
        """Begin on a prompt, whose first `known` columns it may have read before. Returns as `logits` does."""

    def logits(self, ids: Tensor) -> Tensor:
        """[batch, vocab], for the token after `ids`, which extend what it has read."""

    def rewind(self, length: int) -> bool:
        """Forget whatever it has read beyond `length` columns. False if it cannot, and must be opened again."""


class ModuleRunner:
    def __init__(self, draft: torch.nn.Module) -> None:
        self._wrapper, self._model = draft, compat.base_model(draft)
        self._device = compat.input_device(self._model)
        self._learns_prompts = compat.learns_prompts(draft)
        self._size = _embedding_rows(self._model)
        self._stepper: Stepper | None = None
        self._plain = False
        self._checkpoint: tuple[int, Any] | None = None

    def open(self, ids: Tensor, inputs: DraftInputs, known: int) -> Tensor:
        cache = self._reusable_cache(known)
        held = min(known, self._stepper.length) if self._stepper and cache is not None else None
        self._stepper = self._checkpoint = None
        ids = embeddable(ids.to(self._device), self._size)
        config, kwargs = self._prepare(ids, inputs, cache)
        prepare: Any = self._wrapper.prepare_inputs_for_generation if self._learns_prompts else None
        stepper = Stepper(self._model, config, kwargs, depth=inputs.depth, prepare=prepare)
        outputs = stepper.read(ids, None if held is None else ids.shape[1] - held)
        self._stepper, self._plain = stepper, caches.is_plain(stepper.cache)
        self._save(stepper)
        return outputs.logits[:, -1]

    def logits(self, ids: Tensor) -> Tensor:
        stepper = self._stepper
        assert stepper is not None
        with caches.ready_for_block(stepper.cache, ids.shape[1] - stepper.length):
            logits = stepper.step(embeddable(ids.to(self._device), self._size), 1).logits[:, -1]
        self._save(stepper)
        return logits

    def rewind(self, length: int) -> bool:
        stepper, checkpoint, self._checkpoint = self._stepper, self._checkpoint, None
        if stepper is None or stepper.length <= length:
            return True
        if self._plain and stepper.reaches(length):
            caches.crop(stepper.cache, stepper.length - length)
        elif checkpoint and checkpoint[0] <= length and stepper.reaches(checkpoint[0]):
            length, saved = checkpoint
            _restore(caches.decoder_side(stepper.cache), saved)
        else:
            return False
        stepper.rewind(length)
        return True

    def _save(self, stepper: Stepper) -> None:
        """Sliding and recurrent caches cannot be cut after several steps, so they are copied after a round's first."""
        if not self._plain and self._checkpoint is None:
            self._checkpoint = stepper.length, copy.deepcopy(caches.decoder_side(stepper.cache))

    def _reusable_cache(self, known: int) -> Any:
        stepper = self._stepper
        if stepper is None or not known or self._learns_prompts or caches.capacity(stepper.cache):
            return None
        if self._plain:
            caches.crop(stepper.cache, max(stepper.length - known, 0))
            return stepper.cache
        return stepper.cache if stepper.length <= known else None

    def _prepare(self, ids: Tensor, inputs: DraftInputs, cache: Any) -> tuple[tf.GenerationConfig, dict[str, Any]]:
        model = self._model
        extras = {name: _moved(value, model, self._device) for name, value in inputs.extras.items()}
        settings: dict[str, Any] = {"max_length": inputs.static_length or ids.shape[1] + 1}
        if cache is not None:
            settings[compat.CACHE_KEYWORD] = cache
        elif inputs.static_length and _suits_static_cache(model):
            settings |= {"cache_implementation": "static", "compile_config": inputs.compile_config}
        # Inputs other than ids come with one row for each prompt, and `generate` knows how to repeat them.
        copies = len(ids) // len(inputs.source) if inputs.source is not None else 1
        settings["num_return_sequences"] = copies
        prompt = ids[::copies]
        mask = torch.ones_like(prompt) if inputs.mask is None else inputs.mask[::copies].to(self._device)
        if model.config.is_encoder_decoder:
            settings |= {"decoder_input_ids": prompt, "decoder_start_token_id": int(ids[0, 0])}
            settings |= {} if inputs.mask is None else {"decoder_attention_mask": mask}
            if inputs.source is None:
                return compat.prepared(model, None, encoder_outputs=copy.copy(inputs.encoded), **extras, **settings)
            source = _moved(inputs.source, model, self._device)
            source = source if source.is_floating_point() else embeddable(source, self._size)
            return compat.prepared(model, source, **extras, **settings)
        config, kwargs = compat.prepared(model, prompt, **extras | {"attention_mask": mask}, **settings)
        if inputs.encoded is not None and compat.accepts(model, "encoder_outputs"):
            kwargs["encoder_outputs"] = (_moved(inputs.encoded[0], model, self._device),)
            if type(own := compat.cache_in(kwargs)) is tf.DynamicCache:
                kwargs[compat.CACHE_KEYWORD] = tf.EncoderDecoderCache(own, tf.DynamicCache())
        return config, kwargs


def _embedding_rows(model: tf.PreTrainedModel) -> int:
    rows = getattr(model.get_input_embeddings(), "num_embeddings", None)
    return rows or model.config.get_text_config(decoder=True).vocab_size


def _restore(cache: Any, saved: Any) -> None:
    """In place, as the stepper's keyword arguments refer to `cache`."""
    if isinstance(cache, list):
        cache[:] = saved
    elif cache is not None:
        vars(cache).update(vars(saved))


def _suits_static_cache(model: tf.PreTrainedModel) -> bool:
    return caches.is_plain(tf.StaticCache(model.config, max_cache_len=2**30))


def _moved(value: Any, model: tf.PreTrainedModel, device: torch.device) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.to(device, model.dtype if value.is_floating_point() else None)


_lock = threading.Lock()
_borrowers: Counter[torch.nn.Module] = Counter()


@contextlib.contextmanager
def evaluating(draft: torch.nn.Module, target: torch.nn.Module | None) -> Iterator[None]:
    """Switch off the draft's dropout, which would use up the target's random numbers, until the last call ends."""
    with _lock:
        modules = [module for module in draft.modules() if module.training or module in _borrowers]
        if modules and target is not None:
            modules = list(set(modules) - set(target.modules()))
        _borrowers.update(modules)
        for module in modules:
            module.training = False
    try:
        yield
    finally:
        with _lock:
            _borrowers.subtract(modules)
            for module in modules:
                if not _borrowers[module]:
                    del _borrowers[module]
                    module.training = True
