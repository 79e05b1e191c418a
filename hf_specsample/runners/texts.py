"""Texts as the host knows them, and the part of some texts that a pass is to read."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .devices import upload


class Text:
    """One row's tokens. Its columns count the padding too."""

    def __init__(self, tokens: Iterable[int], mask: np.ndarray | None = None) -> None:
        """`mask` says which of the first columns are tokens and not padding. All later ones are."""
        self.tokens = array("q", tokens)  # which NumPy reads at once, unlike a list
        self.prompt = len(self.tokens)  # the columns that it began with
        self.mask = np.ones(0, bool) if mask is None or mask.all() else mask
        self.settled = 0  # the columns that a reader may keep: what it was fed there is what the text holds

    def real(self, start: int, end: int) -> np.ndarray:
        """Which of those columns are tokens."""
        return extended(self.mask[None, start:], end - start)[0]

    def count(self, end: int) -> int:
        """The tokens before the column `end`."""
        return end - int(np.count_nonzero(~self.mask[:end]))

    def column_after(self, count: int) -> int:
        """The first column that has `count` tokens before it."""
        known = np.flatnonzero(self.mask)
        return int(known[count]) if count < len(known) else len(self.mask) + count - len(known)

    def unpadded(self, end: int | None = None) -> np.ndarray:
        tokens = np.array(self.tokens[:end])
        return tokens[self.real(0, len(tokens))]

    def earlier(self) -> "Text | None":
        """What precedes it in the target's cache, if that is known: earlier turns, or a prompt of embeddings."""
        return None


@dataclass
class Excerpt:
    """Some texts, each up to a column of its own, and then the tokens that have been drafted for them."""

    texts: Sequence[Text]
    starts: np.ndarray  # [rows], the column of each text at which the drafted tokens begin
    tokens: Tensor  # [rows, length], on the device
    cuts: np.ndarray | None = None  # [rows], how many of them count in each row; None for all

    @classmethod
    def of(cls, texts: Sequence[Text], ends: Iterable[int], device: torch.device) -> "Excerpt":
        """With no drafted tokens."""
        return cls(texts, np.array(list(ends), np.int64), no_tokens(len(texts), device))

    @property
    def length(self) -> int:
        return self.tokens.shape[1]

    @property
    def lengths(self) -> np.ndarray:
        return np.full(len(self.texts), self.length) if self.cuts is None else self.cuts

    def ids(self, width: int | None = None) -> Tensor:
        """[rows, width], its last columns, with zeros before a short text. By default, all."""
        known = int(self.starts.max()) if width is None else width - self.length
        if known < 0 or (not known and self.length):
            return last_columns(self.tokens, self.length + known)
        ids = np.zeros((len(self.texts), known), np.int64)
        for row, text, end in zip(ids, self.texts, self.starts.tolist(), strict=True):
            row[max(known - end, 0) :] = text.tokens[max(end - known, 0) : end]
        uploaded = upload(torch.from_numpy(ids), self.tokens.device)
        return torch.cat([uploaded, self.tokens], 1) if self.length else uploaded


def last_columns(values: Tensor, count: int) -> Tensor:
    """With no operation if those are all: on a GPU, a round is bound by the host's."""
    return values if values.shape[1] <= count else values[:, values.shape[1] - count :]


def no_tokens(rows: int, device: torch.device) -> Tensor:
    return torch.empty((rows, 0), dtype=torch.long, device=device)


def host_mask(mask: Tensor | None, rows: int) -> np.ndarray:
    """transformers' attention mask, [rows, columns], with no columns if there is none."""
    return np.ones((rows, 0), bool) if mask is None or mask.ndim != 2 else mask.bool().cpu().numpy()


def extended(mask: np.ndarray, columns: int) -> np.ndarray:
    """`mask`, [rows, any], cut to so many `columns`, or with tokens added."""
    real = np.ones((len(mask), columns), bool)
    real[:, : mask.shape[1]] = mask[:, :columns]
    return real


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    """Of their common start."""
    length = min(len(first), len(second))
    (differences,) = np.nonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
