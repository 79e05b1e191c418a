"""The one interface to a model, target or draft."""

from typing import Any, NamedTuple, Protocol

from torch import Tensor


class Scored(NamedTuple):
    """What one pass computed for the columns from `start` up to `end`."""

    start: int
    end: int
    logits: Tensor  # [batch, n, vocab], in the model's dtype, for the token after each of the last n columns
    states: dict[int, Tensor] = {}  # noqa: RUF012  # for each tap, [batch, end - start, hidden]
    outputs: Any = None  # the model's own, with the attentions and hidden states that the caller asked for
    spoilt: Tensor | None = None  # [], whether a pass over a draft held NaN; attention spreads it to earlier columns


class Model(Protocol):
    """A model with its KV cache, for one call. `ids` is always the whole text, [batch, length]."""

    @property
    def length(self) -> int:
        """How many columns the cache holds."""

    @property
    def cache(self) -> Any:
        """What a later call on the same text can start from."""

    def read(self, ids: Tensor) -> Scored:
        """The first pass, over the prompt."""

    def score(self, ids: Tensor) -> Scored:
        """A pass over the columns past `length`. A target gives logits for each, and a draft for the last."""

    def keep(self, length: int) -> None:
        """Forget the columns past `length`, once a round. A draft may forget more, and if all, is opened again."""
