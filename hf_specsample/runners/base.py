"""The one interface to a model's passes, for targets, drafts and heads alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import transformers as tf
from torch import Tensor


@dataclass(eq=False)
class Row:
    """One sequence in a store."""

    length: int = 0  # the tokens that the store holds of it


@dataclass(frozen=True)
class Taps:
    """The hidden states that a pass must return."""

    layers: tuple[int, ...] = ()  # indices into transformers' `hidden_states`
    arguments: dict[str, Any] = field(default_factory=dict)  # what else `forward` needs for them


NO_TAPS = Taps()


class Feed(NamedTuple):
    """What a pass reads: some rows, with any number of new tokens each."""

    rows: Sequence[Row]
    ids: Tensor  # [rows, width]; in lock-step, with all earlier columns too
    real: np.ndarray  # [rows, width], which of those are tokens and not padding
    logits: int = 1  # the number of last columns that need logits
    taps: Taps = NO_TAPS
    states: Tensor | None = None  # [rows, width, n], what a head reads beside the ids

    @property
    def width(self) -> int:
        return self.real.shape[1]


class Scored(NamedTuple):
    """What one pass computed."""

    logits: Tensor  # [rows, n, vocab], in the model's dtype, for the token after each of the last n columns
    states: dict[int, Tensor] = {}  # noqa: RUF012  # for each tap, [rows, width, hidden]
    real: np.ndarray = np.ones((0, 0), bool)  # the feed's
    size: int = 0  # the tokens that were computed, padding included
    outputs: Any = None  # the model's own, with the attentions and hidden states that the caller asked for
    graphs: Any = None  # the runner's


class Store(Protocol):
    """Where a runner keeps what it has read: a `KVStore`, or a `StockCache` around one of transformers'."""

    rows: list[Row]

    def keep(self, row: Row, length: int) -> None:
        """Forget the row's tokens past `length`. It may have to forget more, so look at the row's length afterwards."""

    def scrub(self) -> None:
        """Clear NaN from the free slots: they are masked, but zero times NaN is NaN."""


class Runner(Protocol):
    """Made for one call. Its store may outlive it, and refers to no model."""

    store: Any  # a `Store`
    is_lock_step: bool = False  # every pass is over all its rows, padding included, and gets their whole texts
    skips_padding: bool = False  # a pass costs by its tokens, and not by its rows times its width
    # If its passes are replayed, the graphs for what follows them. To wait for such a pass is dear.
    graphs: Any = None

    @property
    def name(self) -> str:
        """For `stats.runner`."""

    def run(self, feed: Feed) -> Scored:
        """One pass, which lengthens the feed's rows."""

    def keep(self, lengths: Mapping[Row, int]) -> None:
        """Call it once a round, also if nothing is to be forgotten."""
        for row, length in lengths.items():
            self.store.keep(row, length)


class Prepared(NamedTuple):
    """A call as stock `generate` has prepared it."""

    model: Any  # a draft may be in one of PEFT's wrappers
    config: tf.GenerationConfig
    kwargs: dict[str, Any]  # the cache, the mask, positions and the like
