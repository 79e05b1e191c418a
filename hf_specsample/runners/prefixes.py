"""The prefix cache: what a model has read, kept for later prompts that begin alike."""

import sys
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ..memory import lock, memory_of
from . import compat
from .changes import fingerprint, mark
from .devices import free_bytes
from .obstacles import in_hooks
from .texts import shared_length

MOST_BYTES = 2 << 30  # for each model
_SHARE_OF_FREE = 0.25
# A draft saves only the texts that it drafted for, so a large cache of its own would fill over thousands of requests.
_MOST_ENTRIES = {"target": 128, "draft": 16}


class Entry(NamedTuple):
    tokens: np.ndarray
    held: Any  # what was made of them; it refers to no model
    size: int  # in bytes
    shortest: int  # the least start of them that is of any use


class PrefixCache:
    """The least recently used goes first."""

    def __init__(self, *, most_bytes: int = sys.maxsize, most_entries: int = _MOST_ENTRIES["target"]) -> None:
        self._most_bytes, self._most_entries = most_bytes, most_entries
        self._entries: list[Entry] = []  # the latest to be used comes last

    def longest(self, tokens: np.ndarray) -> tuple[Any, int]:
        """What is held for the entry that shares the longest start with `tokens`, and that length. Or None and 0."""
        with lock():
            lengths = [shared_length(entry.tokens, tokens) for entry in self._entries]
            lengths = [length * (length >= one.shortest) for length, one in zip(lengths, self._entries, strict=True)]
            if not any(lengths):
                return None, 0
            self._entries.append(self._entries.pop(lengths.index(max(lengths))))
            return self._entries[-1].held, max(lengths)

    def shared(self, tokens: np.ndarray) -> int:
        """The longest start that an entry shares with `tokens`, even if it is of no use."""
        return max((shared_length(entry.tokens, tokens) for entry in self._entries), default=0)

    def put(self, tokens: np.ndarray, held: Any, size: int, shortest: int = 0) -> None:
        if size > self._most_bytes or not len(tokens):
            return
        with lock():
            others = [
                entry
                for entry in self._entries
                if entry.shortest < shortest or shared_length(entry.tokens, tokens) < len(entry.tokens)
            ]
            self._entries = [*others, Entry(tokens, held, size, shortest)][-self._most_entries :]
            while sum(entry.size for entry in self._entries) > self._most_bytes:
                del self._entries[0]


def new_prefixes(model: nn.Module, **limits: int) -> PrefixCache:
    most_bytes = min(MOST_BYTES, int(_SHARE_OF_FREE * free_bytes(compat.input_device(model))))
    return PrefixCache(most_bytes=most_bytes, **limits)


def prefixes_of(model: nn.Module, *others: nn.Module, role: str = "target") -> PrefixCache:
    """The one that lasts between calls. It is emptied when weights, adapters or code change, also in `others`.

    A model has one for each `role`, as a draft's keys may be those of a rounded copy.
    """
    parts, device = (model, *others), compat.input_device(model)
    if any(map(in_hooks, parts)):  # even a trusted one may act otherwise in the next call
        return new_prefixes(model)
    state: list[Any] = [torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)]
    state += [(fingerprint(part), *map(mark, (*part.parameters(), *part.buffers()))) for part in parts]
    kept = memory_of(model).prefixes
    with lock():
        if role not in kept or kept[role][0] != state:
            kept.pop(role, None)  # so that it counts as free
            kept[role] = state, new_prefixes(model, most_entries=_MOST_ENTRIES[role])
        return kept[role][1]
