"""What the drafters of all heads share: tapping the target, and keeping the head's side of each text."""

import contextlib
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers as tf
from torch import Tensor

from ...lazy import lazy
from ...runners import compat
from ...runners.base import Prepared, Runner, Scored
from ...runners.choice import for_a_head
from ...runners.devices import upload
from ...runners.modules import Network
from ...runners.prefixes import PrefixCache
from ...runners.ranks import Ranks
from ...runners.reader import Reader
from ...runners.store import KVStore
from ...runners.texts import Excerpt, Text, shared_length
from ...runners.views import in_eval_mode
from ..base import Drafter, Draw, OnEager
from ..draft import Draft
from ..mirror import Mirror
from .tapping import tap_arguments

Guesses = Generator[Scored, None, None]

CARRIED = 0  # among a head's `Scored.states`, those that its next step reads
COLUMNS_AT_ONCE = 512  # of a backlog


class HeadOptions(NamedTuple):
    height: int  # the most rows
    kernels: bool
    prefixes: PrefixCache | None
    on_eager: OnEager
    target: Callable[[], Reader]  # gives the target's reader


@dataclass
class Context:
    """What a head knows of one text, counted in the tokens of its mirror."""

    unread: list[Tensor] = field(default_factory=list)  # the joined taps of the latest settled tokens, each [n, width]
    start: int | None = None  # the token of the first of those, once the head's stores have the text

    @property
    def count(self) -> int:
        return sum(map(len, self.unread))

    @property
    def end(self) -> int:
        return (self.start or 0) + self.count

    def states(self) -> Tensor:
        if len(self.unread) > 1:
            self.unread = [torch.cat(self.unread)]
        return self.unread[0]

    def mark_read(self, count: int) -> None:
        """The head's stores have gained that many tokens."""
        assert self.start is not None
        self.unread = [self.states()[count:].clone()] if count < self.count else []
        self.start += count


class HeadDrafter(Drafter):
    """A subclass writes `require_fit`, `_wanted`, `_runners` and `_guesses`."""

    name = "the head"
    ahead = 1  # its first store pairs the state of a token with the one that is so many later; each next, one more

    def __init__(self, head: Any, call: Prepared, draw: Draw, options: HeadOptions) -> None:
        self._head: Any = in_eval_mode(head)
        self._target, self._draw, self._options = call.model, draw, options
        self._device, self._dtype = compat.input_device(head), head.dtype
        self._vocab = compat.embedding_rows(call.model)
        self._mirror = Mirror(self._vocab)
        self._contexts: dict[Text, Context] = {}
        self._passed_over = ""
        self.taps, arguments = self._wanted()
        self.tap_arguments = tap_arguments(call.kwargs, self.taps, arguments)

    @staticmethod
    def require_fit(head: Any, target: tf.PreTrainedConfig) -> None:
        """Raises `Misfit` if `head` was made for another target."""

    def _wanted(self) -> tuple[tuple[int, ...], dict[str, Any]]:
        """The taps, and what else the target's passes need."""
        raise NotImplementedError

    def _runners(self) -> list[Runner]:
        raise NotImplementedError

    def _guesses(self, draft: Draft, contexts: list[Context]) -> Guesses:
        """The pass for each column in turn. The token drawn from one is in `draft` before the next.

        Afterwards the stores forget whatever lies past a context's `start`.
        """
        raise NotImplementedError

    def propose(self, draft: Draft) -> None:
        contexts = [self._opened(text) for text in draft.texts]
        with contextlib.closing(self._guesses(draft, contexts)) as guesses:
            while self._wants_more(draft) and (scored := next(guesses, None)) is not None:
                self._draw(draft, scored.logits[:, -1], scored.graphs)
                if scored.graphs is not None:
                    draft.judge = None  # to ask after each token would wait for the device
        self._keep(draft.texts)
        for reader in self._readers:
            if reader.runner.graphs is None:
                self._options.on_eager(reader.runner.name + self._passed_over)

    def observe(self, draft: Draft, scored: Scored) -> None:
        joined = torch.cat([scored.states[tap].to(self._device, self._dtype) for tap in self.taps], -1)
        for row, text in enumerate(draft.texts):
            last = int(draft.starts[row]) + draft.length  # the pass ends at this column
            end = min(text.settled, last)
            states = joined[row, : joined.shape[1] - (last - end)]
            states = _without_padding(states, text, end, scored.real[row])
            if text not in self._contexts:
                self._contexts[text] = Context(self._of_sibling(text, text.count(end) - len(states)))
            self._contexts[text].unread.append(states)

    def leave(self, text: Text) -> None:
        if text not in self._contexts:
            return
        if (prefixes := self._options.prefixes) is not None:
            context, own = self._opened(text), self._mirror.texts[text]
            rows = [reader.runner.store.copy_of(reader.rows[own]) for reader in self._readers]
            size = sum(row.store.size for row in rows) + sum(states.nbytes for states in context.unread)
            prefixes.put(own.unpadded(), (context, rows), size)
        del self._contexts[text]
        if text in self._mirror.texts:
            own = self._mirror.drop(text)
            for reader in self._readers:
                reader.leave(own)

    def backlog(self, texts: Sequence[Text]) -> float:
        return sum(self._contexts[text].count for text in texts) * self._relative_size

    def _wants_more(self, draft: Draft) -> bool:
        return draft.wants_more()

    @lazy
    def _readers(self) -> list[Reader]:
        return [Reader(runner) for runner in self._runners()]

    def _of_sibling(self, text: Text, count: int) -> list[Tensor]:
        """The states of its first `count` tokens, which the target did not read, if another row has them."""
        for other, context in self._contexts.items() if count > 0 else ():
            is_whole = context.start is None and context.count == other.count(other.settled)
            if is_whole and shared_length(other.unpadded(other.settled), text.unpadded()) >= count:
                return [context.states()[:count]]
        return []

    def _opened(self, text: Text) -> Context:
        """Its context, with a row in each store. That begins with what another text has left, as far as it holds."""
        context, own = self._contexts[text], self._mirror.of(text, text.settled + 1)
        if context.start is not None:
            return context
        start = self._mirror.column(text, text.settled) - context.count
        if start < 0:  # of tokens that are not known
            context.unread, start = [context.states()[-start:]], 0
        sources = (held for held in self._sources(own.unpadded(), start) if held[0].end >= start)
        earlier, rows = next(sources, (Context(start=start), [None] * len(self._readers)))
        unread_from = earlier.start or 0
        context.start = first = min(unread_from, start)
        if start > first:
            context.unread.insert(0, earlier.states()[: start - first])
        # The last entry that stays may be paired with the old text's next token, which costs a little acceptance.
        for ahead, (reader, row) in enumerate(zip(self._readers, rows, strict=True), self.ahead):
            length = 0 if row is None else max(row.length - (unread_from - first), 0)
            reader.join(own, row, length, column=first + ahead)
        return context

    def _sources(self, tokens: np.ndarray, length: int) -> Iterator[tuple[Context, list[Any]]]:
        """The contexts and rows of texts that begin with `length` of `tokens`: one that has ended, then the others."""
        if (prefixes := self._options.prefixes) is not None:
            held, shared = prefixes.longest(tokens)
            if held and shared >= length:
                yield held
        for text, context in self._contexts.items() if length else ():
            if context.start is not None:
                own = self._mirror.of(text, text.settled + 1)
                if shared_length(own.unpadded(), tokens) >= length:
                    yield context, [reader.rows[own] for reader in self._readers]

    def _keep(self, texts: Sequence[Text]) -> None:
        starts = {self._mirror.texts[text]: self._contexts[text].start or 0 for text in texts}
        for ahead, reader in enumerate(self._readers, self.ahead):
            reader.keep({own: start + ahead for own, start in starts.items()})

    def _excerpt(self, draft: Draft) -> Excerpt:
        """Its tokens are ones that the target's embedding has."""
        excerpt = self._mirror.excerpt(draft, may_lack=draft.vocab > self._vocab)
        excerpt.tokens = excerpt.tokens.to(self._device)
        return excerpt

    def _empty_store(self) -> KVStore:
        return KVStore([size for _, size in compat.attention_layers(self._head.config) or ()], self._options.height)

    def _on_modules(self, network: Network, store: KVStore, *borrowed: torch.nn.Module) -> Runner:
        runner, self._passed_over = for_a_head(network, store, self._head, *borrowed)
        return runner

    def _lender(self) -> tf.PreTrainedModel:
        """The target, for a head that borrows its embedding or its output layer."""
        if Ranks(self._target).sharded:
            raise ValueError("it borrows layers from the target, which is sharded over ranks")
        return self._target

    @lazy
    def _relative_size(self) -> float:
        sizes = [sum(weight.numel() for weight in part.parameters()) for part in (self._head.layers, self._target)]
        return sizes[0] / sizes[1]


def side_by_side(states: Sequence[Tensor]) -> Tensor:
    """[rows, most, width], from each row's [n, width], so that they end together."""
    if len(states) == 1:
        return states[0][None]
    return torch.nn.utils.rnn.pad_sequence(list(states), batch_first=True, padding_side="left")


def _without_padding(states: Tensor, text: Text, end: int, is_fed: np.ndarray) -> Tensor:
    """`states` end at the column `end` of `text`. A prompt of embeddings has more of them than columns."""
    real = np.ones(len(states), bool)
    real[max(len(states) - end, 0) :] = text.real(max(end - len(states), 0), end)
    if not is_fed.all():
        real &= is_fed[: len(states)]
    if real.all():
        return states
    first = int(real.argmax()) if real.any() else len(real)
    return (
        states[first:] if real[first:].all() else states[upload(torch.from_numpy(np.flatnonzero(real)), states.device)]
    )
