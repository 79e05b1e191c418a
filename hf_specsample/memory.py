"""What is remembered for a model between calls. It is kept beside the model, never on it, and is freed with it."""

import os
import threading
import weakref
from collections.abc import MutableMapping, MutableSet
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from .stats import SpeculativeStats


@dataclass
class Memory:
    """Nothing in here may refer to the model that it is kept for, or that model would never be freed."""

    stats: SpeculativeStats | None = None  # of the latest call
    warned: set[str] = field(default_factory=set)
    # Of a target: the self-check's findings, by the state of the model and then by the kind of check.
    findings: dict[Any, dict[Any, str | None]] = field(default_factory=dict)
    # Of a target: measured costs and acceptance, by the draft and then by the kind of call.
    experience: MutableMapping[nn.Module, dict[Any, Any]] = field(default_factory=weakref.WeakKeyDictionary)
    # Of a target: the drafts that were loaded for it, each with its device, by name.
    drafts: dict[str, tuple[Any, nn.Module]] = field(default_factory=dict)
    # Of a target: the checkpoint that `load_pair` read it from.
    checkpoint: Any = None
    # Of a target: its tokenizer (None if unknown) and a loaded draft's, unless they were found to be the same.
    tokenizers: MutableMapping[nn.Module, tuple[Any, Any]] = field(default_factory=weakref.WeakKeyDictionary)
    # Of a draft: its side of each conversation, for as long as the target's cache lives.
    conversations: MutableMapping[Any, Any] = field(default_factory=weakref.WeakKeyDictionary)
    copies: dict[int, Any] = field(default_factory=dict)  # its rounded matrices, by their bits
    rounding: dict[int, Any] = field(default_factory=dict)  # the lock for making those, by process
    # Of a target: every model that has drafted for it.
    drafted_by: MutableSet[nn.Module] = field(default_factory=weakref.WeakSet)
    no_room: str | None = None  # why the plan that placed it has no room for a 4-bit copy
    has_room_for_copy: bool | None = None  # that plan's word on one that nobody asks for; None leaves it to each call
    written_without_copy: float = 0.0  # tokens, since the weights last changed
    stale_marks: dict[int, Any] = field(default_factory=dict)  # of those that have changed since the copy was made
    no_mtp: str | None = None  # why its own prediction layers could not be loaded
    graphs: dict[int, Any] = field(default_factory=dict)  # the pools of its stores and graphs, by the layers that run
    prefixes: dict[str, tuple[Any, Any]] = field(default_factory=dict)  # by its role: its state, and the cache for that


_memories: MutableMapping[nn.Module, Memory] = weakref.WeakKeyDictionary()
_lock = threading.RLock()


def memory_of(model: nn.Module) -> Memory:
    with _lock:
        if model not in _memories:
            _memories[model] = Memory()
        return _memories[model]


def share_memory(model: nn.Module, view: nn.Module) -> None:
    """What is remembered for `view`, which has the same weights, is remembered for `model`."""
    with _lock:
        _memories[view] = memory_of(model)


def lock() -> AbstractContextManager[Any]:
    """The one lock for changes to a memory or a model. Ask for it each time: a forked child has a new one."""
    return _lock


def _renew_lock() -> None:
    """The thread that held it at the fork does not exist in the child."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
