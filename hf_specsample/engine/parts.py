"""The rows of a draft that one sampler takes together, with their texts and their random numbers."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..drafters.draft import Draft
from ..lazy import lazy
from ..runners.devices import upload
from ..runners.texts import Excerpt
from .processors import Block
from .rows import Reply


class Part:
    def __init__(self, draft: Draft, indices: Sequence[int]) -> None:
        """The rows at `indices` of `draft` have one length in it."""
        self.indices = indices
        self.replies: list[Any] = [draft.texts[index] for index in indices]
        self.starts: list[int] = draft.starts[list(indices)].tolist()
        self.length = int(draft.lengths[indices[0]])
        self.requests = list(dict.fromkeys(reply.rows for reply in self.replies))
        self.sampler = self.requests[0].sampler
        self._draft = draft
        self._is_whole = len(indices) == len(draft.texts)
        self._is_aligned = (
            len({(start, one.rows.hidden) for one, start in zip(self.replies, self.starts, strict=True)}) == 1
        )

    def of(self, values: Any) -> Any:
        """Its rows of `values`, which has the draft's. None stays None."""
        return values if values is None or self._is_whole else values[self._index]

    def put(self, whole: Tensor | None, values: Tensor) -> Tensor:
        """`whole`, made if it is None, with `values` as its rows."""
        if self._is_whole:
            return values
        whole = values.new_zeros(len(self._draft.texts), *values.shape[1:]) if whole is None else whole
        return whole.index_put_((self._index,), values)

    @lazy
    def tokens(self) -> Tensor:
        """[rows, length], the drafted ones."""
        tokens = self.of(self._draft.tokens)
        return tokens if self.length == self._draft.length else tokens[:, : self.length]

    @property
    def decided(self) -> Tensor | None:
        return self.of(self._draft.decided)

    def probs(self, first: int, end: int) -> list[Tensor | None]:
        return [self.of(probs) for probs in self._draft.probs[first : min(end, self.length)]]

    def texts(self, column: int) -> list[Block]:
        """The ids before that `column` of the draft, as processors see them, in blocks of equally long rows."""
        blocks = [slice(None)] if self._is_aligned else [slice(row, row + 1) for row in range(len(self.replies))]
        return [self._block(rows, column) for rows in blocks]

    def _block(self, rows: slice, column: int) -> Block:
        replies = self.replies[rows]
        ids = Excerpt(replies, np.array(self.starts[rows]), self.tokens[rows, :column]).ids()
        return [reply.index for reply in replies], ids[:, replies[0].rows.hidden :]

    def noise(self, columns: range, logits: Tensor) -> Tensor:
        """[rows, n, vocab], what plain `generate` draws for those `columns` of the draft."""
        rows = self.replies[0].rows
        if self._is_aligned and self.replies == rows.replies:
            noise = [rows.noise_at(self.starts[0] + column, logits) for column in columns]
            return noise[0][:, None] if len(noise) == 1 else torch.stack(noise, 1)
        pairs = zip(self.replies, self.starts, strict=True)
        noise = [one.rows.noise_at(start + column, logits)[one.index] for one, start in pairs for column in columns]
        return torch.stack(noise).unflatten(0, (len(self.replies), len(columns)))

    def fresh(self, draw: Callable[..., Tensor], size: int, device: torch.device) -> Tensor:
        """[rows, size], from a method of `Randomness`, each row from its own request's."""
        sources = [reply.rows.noise.randomness for reply in self.replies]
        if all(source is sources[0] for source in sources):
            return draw(sources[0], torch.Size([len(sources), size]), device)
        return torch.cat([draw(source, torch.Size([1, size]), device) for source in sources])

    @lazy
    def _index(self) -> Tensor:
        return upload(torch.tensor(self.indices, device="cpu"), self._draft.tokens.device)


def parts_of(
    draft: Draft, indices: Iterable[int], key: Callable[[int, Reply], Hashable] = lambda *_: None
) -> list[Part]:
    """The rows at `indices`, by their sampler, their length in `draft`, and `key`."""
    groups, lengths = defaultdict(list), draft.lengths.tolist()
    for index in indices:
        reply: Any = draft.texts[index]
        groups[reply.rows.sampler, lengths[index], key(index, reply)].append(index)
    return [Part(draft, group) for group in groups.values()]
