"""Drafting with a smaller model that shares the target's tokenizer."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..lazy import lazy
from ..runners import compat
from ..runners.base import Scored
from ..runners.texts import Excerpt, Text
from ..sampling.rules import leading
from .base import Drafter, Draw, OnEager
from .draft import Draft
from .draft_model import DraftModel
from .mirror import Mirror

_BY_COLUMN = {"token_type_ids", "position_ids", "num_return_sequences"}  # inputs that can be cut


class ModelDrafter(Drafter):
    """It reads a text when it is first asked. Past the draft's context it starts again from the latest half."""

    name = "the draft"

    def __init__(
        self,
        model: DraftModel,
        draw: Draw | None = None,
        *,
        relative_size: Callable[[], float] = lambda: 1.0,
        on_eager: OnEager = lambda _: None,
    ) -> None:
        """Without `draw` it only serves `score`."""
        self._model, self._draw, self._on_eager = model, draw, on_eager
        self._relative_size = functools.cache(relative_size)
        self._context, self._vocab = compat.context_size(model.base), compat.embedding_rows(model.base)
        self._known: dict[Text, int] = {}  # of a text that it has yet to read, the tokens that it has read before
        self._latest: Draft | None = None  # that it has filled in this round

    def propose(self, draft: Draft) -> None:
        assert self._draw is not None
        if self._latest is not None:
            self.keep(dict(zip(draft.texts, self._agreed(draft, max(draft.length - 1, 0)), strict=True)))
        self._latest = draft
        while draft.wants_more():
            scored = self.score(draft, may_lack=draft.vocab > self._vocab or draft.decided is not None)
            self._draw(draft, scored.logits[:, -1], scored.graphs)
            if scored.graphs is not None:
                draft.judge = None  # to ask after each token would wait for the device
        if draft.length and scored.graphs is None:
            self._on_eager(self._model.runner)

    def observe(self, draft: Draft, scored: Scored) -> None:
        columns = {text: text.settled for text in draft.texts}
        if self._latest is not None and self._latest is not draft:
            columns = dict(zip(columns, map(min, columns.values(), self._agreed(draft, draft.length)), strict=True))
        self._latest = None
        self.keep(columns)

    def continues(self) -> bool:
        return not self._model.is_lock_step  # transformers' caches take only one rewind a round

    def _agreed(self, draft: Draft, most: int) -> list[int]:
        """In a cascade, each row's column up to which its latest guesses are `draft`, or `most` columns into that."""
        assert self._latest is not None
        length = min(self._latest.length, most)
        same = leading(self._latest.tokens[:, :length] == draft.tokens[:, :length])
        return (draft.starts + same.cpu().numpy()).tolist()

    def leave(self, text: Text) -> None:
        self._known.pop(text, None)
        if self._has_read(text):
            self._model.leave(self._mirror.drop(text))

    def backlog(self, texts: Sequence[Text]) -> float:
        unread = sum(min(self._unread(text), self._context or len(text.tokens)) for text in texts)
        prompts = [text.unpadded(text.prompt) for text in texts if not (self._has_read(text) or self._known[text])]
        repeated = sum(map(len, prompts)) - sum({prompt.tobytes(): len(prompt) for prompt in prompts}.values())
        return max(unread - repeated, 0) * self._relative_size()  # samples of one prompt read it once

    def needs_lock_step(self) -> bool:
        return self._model.is_lock_step

    def score(self, draft: Excerpt, *, may_lack: bool = True) -> Scored:
        """A pass that gives the logits after `draft`."""
        excerpt = self._mirror.excerpt(draft, may_lack=may_lack)
        is_long = excerpt.starts + draft.length > (self._context or float("inf"))
        if is_long.any():
            if self._model.inputs.keys() - _BY_COLUMN:
                raise OverflowError(f"the text has outgrown its context of {self._context} tokens")
            for row in is_long.nonzero()[0]:
                self._model.forget(excerpt.texts[row])
                kept = max(((self._context or 0) + 1) // 2 - draft.length, 0)
                self._mirror.shorten(draft.texts[row], int(draft.starts[row]), kept)
            excerpt = self._mirror.excerpt(draft, may_lack=may_lack)
        return self._model.run(excerpt)

    def keep(self, columns: dict[Text, int]) -> None:
        """Only so many columns of each text hold."""
        columns = {text: column for text, column in columns.items() if self._has_read(text)}
        for text, column in columns.items():
            self._mirror.keep(text, column)
        if columns:
            self._model.keep({self._mirror.texts[text]: self._mirror.column(text, at) for text, at in columns.items()})

    @lazy
    def _mirror(self) -> Mirror:
        return Mirror(self._vocab, keeps_padding=self._model.is_lock_step)

    def _has_read(self, text: Text) -> bool:
        return "_mirror" in vars(self) and text in self._mirror.texts

    def _unread(self, text: Text) -> int:
        if self._has_read(text):
            return max(self._mirror.column(text, len(text.tokens)) - self._model.read(self._mirror.texts[text]), 0)
        if text not in self._known:
            self._known[text] = self._model.known(text)
        return max(text.count(len(text.tokens)) - self._known[text], 0)


class Follower:
    """A draft model that is given whole texts as tensors, each of which extends what it has read and kept."""

    def __init__(self, model: DraftModel) -> None:
        self._drafter = ModelDrafter(model)
        self._texts: list[Text] = []

    def logits(self, ids: Tensor) -> Tensor:
        """[batch, vocab], for the token after `ids`."""
        self._texts = self._texts or [Text(row) for row in ids.tolist()]
        for text, row in zip(self._texts, ids, strict=True):
            text.tokens.extend(row[len(text.tokens) :].tolist())
        excerpt = Excerpt.of(self._texts, [ids.shape[1]] * len(ids), torch.device("cpu"))
        return self._drafter.score(excerpt).logits[:, -1]

    def keep(self, length: int) -> None:
        for text in self._texts:
            del text.tokens[length:]
        self._drafter.keep(dict.fromkeys(self._texts, length))
