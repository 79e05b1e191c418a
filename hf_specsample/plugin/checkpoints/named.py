"""Drafts that are named for a target that is already loaded, each loaded once."""

import os
import threading
from dataclasses import replace
from typing import Any

import torch
import transformers as tf

from ...config import OWN_DRAFTS
from ...drafters.heads import mtp_weights
from ...drafters.offered_copy import spare_bytes
from ...location import Location
from ...memory import memory_of
from ...notices import log
from ...runners import compat
from ...runners.ranks import Ranks
from .drafts import SavedDraft, TokenizerMismatch

# The loads under way, by process, target and name: a forked child must not wait for its parent's threads.
_loading: dict[tuple[int, int, str], threading.Event] = {}


def settled(name: str) -> str:
    """A name that means the same from any working directory."""
    folder = os.path.expanduser(name)
    return os.path.abspath(folder) if name not in OWN_DRAFTS and os.path.isdir(folder) else name


def spare_layers(target: tf.PreTrainedModel) -> torch.nn.Module | None:
    """For "auto": the target's prediction layers, if their weights are on this machine and have room."""
    memory = memory_of(target)
    if memory.no_mtp or not mtp_weights.declared_layers(target.config) or Ranks(target).sharded:
        return None
    try:
        if "mtp" not in memory.drafts:
            size = sum(weight.nbytes for weight in mtp_weights.skeleton(target).parameters())
            if size > spare_bytes(compat.input_device(target)):
                raise MemoryError("they need more memory than is spare")
        return named_draft("mtp", target, may_download=False)
    except Exception as error:
        memory.no_mtp = f"its prediction layers were not loaded: {error}"
        return None


def named_draft(name: str, target: tf.PreTrainedModel, *, may_download: bool = True) -> torch.nn.Module:
    """The draft "mtp", or that of a Hub name or folder, on the target's device. It is loaded again if the target moves.

    A load may take minutes, so only the calls that need this very draft wait for it.
    """
    name = settled(name)
    drafts, device = memory_of(target).drafts, compat.input_device(target)
    key = os.getpid(), id(target), name
    while (kept := drafts.get(name)) is None or kept[0] != device:
        done = threading.Event()
        if (first := _loading.setdefault(key, done)) is not done:
            first.wait()
            continue
        try:
            with torch.inference_mode(False):
                drafts[name] = device, _load(name, target, device, may_download)
        finally:
            del _loading[key]
            done.set()
    return kept[1]


def _load(name: str, target: tf.PreTrainedModel, device: torch.device, may_download: bool) -> torch.nn.Module:
    if name == "mtp":
        checkpoint = memory_of(target).checkpoint
        location = Location(target.config.name_or_path) if checkpoint is None else checkpoint.weights
        if not may_download:
            location = replace(location, options=location.options | {"local_files_only": True})
        layers = mtp_weights.load(target, location, device)
        log.info("draft mtp: whole on %s", device)
        return layers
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
