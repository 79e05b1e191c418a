"""Drafts that are named for a target that is already loaded, each loaded once."""

import copy
import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import torch
import transformers as tf

from ...drafters.heads import mtp_weights
from ...memory import memory_of
from ...notices import log
from ...runners import compat
from ...runners.views import view_of
from .drafts import SavedDraft, TokenizerMismatch
from .location import Location

# The loads under way, by process, target and name: a forked child must not wait for its parent's threads.
_loading: dict[tuple[int, int, str], threading.Event] = {}


def named_draft(name: str, target: tf.PreTrainedModel) -> torch.nn.Module:
    """The draft of that Hub name or folder, on the target's device. It is loaded again only if the target moves."""
    name = settled(name)
    return _once(name, target, functools.partial(_load, name))


def prediction_layers(target: tf.PreTrainedModel) -> torch.nn.Module:
    """The draft that is named "mtp"."""
    return _once("mtp", target, _load_prediction_layers)


def settled(name: str) -> str:
    """A name that means the same from any working directory."""
    folder = os.path.expanduser(name)
    return os.path.abspath(folder) if os.path.isdir(folder) else name


def _once(name: str, target: tf.PreTrainedModel, load: Callable[..., torch.nn.Module]) -> torch.nn.Module:
    """A load may take minutes, so only the calls that need this very draft wait for it."""
    drafts, device = memory_of(target).drafts, compat.input_device(target)
    key = os.getpid(), id(target), name
    while (kept := drafts.get(name)) is None or kept[0] != device:
        done = threading.Event()
        if (first := _loading.setdefault(key, done)) is not done:
            first.wait()
            continue
        try:
            with torch.inference_mode(False):
                drafts[name] = device, load(target, device)
        finally:
            del _loading[key]
            done.set()
    return kept[1]


def _load(name: str, target: tf.PreTrainedModel, device: torch.device) -> torch.nn.Module:
    reads_text = not target.config.is_encoder_decoder  # drafting through text has no way to an encoder
    try:
        draft = SavedDraft.at(Location.of(name), target.config, _tokenizer_of(target), other_tokenizer=reads_text)
        return draft.load(target, device, target.dtype)
    except TokenizerMismatch as error:
        raise ValueError(f"{error}; an encoder-decoder model needs a draft with its own") from None
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
        raise ValueError(
            f"the draft {name!r} comes with code of its own, which is never run for a name alone; "
            "if you trust it, load it with trust_remote_code=True and pass the model"
        ) from None


def _tokenizer_of(target: tf.PreTrainedModel) -> Any:
    """The one that was saved with it; None if there is none that can be read."""
    source = memory_of(target).checkpoint or Location.of(target.config.name_or_path)
    try:
        return source.tokenizer() if source.name else None
    except (OSError, ValueError, ImportError):  # it may need remote code, or a library
        log.info("could not read the target's tokenizer", exc_info=True)
        return None


def _load_prediction_layers(target: tf.PreTrainedModel, device: torch.device) -> torch.nn.Module:
    checkpoint = memory_of(target).checkpoint
    if checkpoint is not None and checkpoint.weights.options:
        # transformers reads them by the target's name alone, which leads to the main branch in the default cache.
        target = view_of(target, compat.children(target))
        target.config = copy.deepcopy(target.config)
        target.config.name_or_path = os.path.dirname(checkpoint.weights.file(tf.CONFIG_NAME))
    layers = mtp_weights.load(target, device)
    log.info("draft mtp: whole on %s", device)
    return layers
