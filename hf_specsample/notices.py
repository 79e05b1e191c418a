"""Telling the user: warnings that point at their own line, and the log for errors that a call survives."""

import inspect
import logging
import warnings

import torch
from torch import nn

from .memory import lock, memory_of

_PACKAGE = __name__.rpartition(".")[0]
# A call passes through these on its way from the user's line to ours.
_LIBRARIES = (_PACKAGE, "transformers", "transformers_modules", "torch", "peft", "accelerate", "contextlib")

log = logging.getLogger("hf_specsample")


class Unfit(Exception):
    """A fast path or a drafter does not suit a model or a call, for a reason that is no fault."""


def warn(message: str) -> None:
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_back and _is_library(frame.f_globals.get("__name__", "")):
        level += 1
        frame = frame.f_back
    warnings.warn(message, stacklevel=level)


def warn_once(model: nn.Module, message: str) -> None:
    """Once for each model."""
    with lock():
        warned = memory_of(model).warned
        is_new = message not in warned
        warned.add(message)
    if is_new:
        warn(message)


def survived(culprit: str, error: BaseException) -> str:
    """Log an `error` that the call carries on after, with its traceback. Returns it as a reason for the stats."""
    if is_out_of_memory(error):
        reason = f"{culprit} ran out of memory"  # without the sizes, which would make each warning a new one
    else:
        reason = f"{culprit} failed ({type(error).__name__}: {error})"
    log.info("%s", reason, exc_info=error)
    return reason


def reason_of(culprit: str, error: Exception) -> str:
    """As `survived`, but what is `Unfit` speaks for itself."""
    return str(error) if isinstance(error, Unfit) else survived(culprit, error)


def _is_library(module: str) -> bool:
    return any(module == name or module.startswith(f"{name}.") for name in _LIBRARIES)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    # torch's allocators for the CPU and for Apple GPUs raise a plain RuntimeError.
    phrases = ("can't allocate memory", "not enough memory", "out of memory")
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)
