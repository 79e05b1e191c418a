"""Drafts that are named by a string, each loaded once for a target."""

import functools
import os
from collections.abc import Callable

import torch
import transformers as tf

from .. import compat
from ..heads import mtp_weights
from ..memory import lock, memory_of
from ..notices import log
from .heads import find_draft


def named_draft(name: str, target: tf.PreTrainedModel) -> torch.nn.Module:
    """The draft of that Hub name or folder, on the target's device. It is loaded again only if the target moves."""
    name = settled(name)
    return _once(name, target, functools.partial(_load, name))


def prediction_layers(target: tf.PreTrainedModel) -> torch.nn.Module:
    """The draft that is named "mtp"."""
    return _once("mtp", target, mtp_weights.load)


def _once(name: str, target: tf.PreTrainedModel, load: Callable[..., torch.nn.Module]) -> torch.nn.Module:
    device = compat.input_device(target)
    with lock():
        drafts = memory_of(target).drafts
        if name not in drafts or drafts[name][0] != device:
            # Setting up a model may draw random numbers, which would change the text that a seed gives.
            with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
                drafts[name] = device, load(target, device)
            log.info("draft %s: whole on %s", name, device)
        return drafts[name][1]


def settled(name: str) -> str:
    """A name that means the same from any working directory."""
    folder = os.path.expanduser(name)
    return os.path.abspath(folder) if os.path.isdir(folder) else name


def _load(name: str, target: tf.PreTrainedModel, device: torch.device) -> torch.nn.Module:
    """What it returns must not refer to `target`, which would then never be freed."""
    try:
        checkpoint = find_draft(name, target.config, trust_remote_code=False)
        return checkpoint.load(device_map={"": device}, dtype=target.dtype)
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
        raise ValueError(
            f"the draft {name!r} comes with code of its own, which is never run for a name alone; "
            "if you trust it, load it with trust_remote_code=True and pass the model"
        ) from None
