"""A drafter must never be the reason that a call fails."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ..notices import reason_of
from ..runners.base import Scored
from ..runners.devices import download
from ..runners.texts import Text
from .base import Drafter, Outlay
from .draft import Draft


class Guarded(Drafter):
    """After its first error, `drafter` is not called again, and `fall_back` is told why."""

    def __init__(self, drafter: Drafter, fall_back: Callable[[str], None]) -> None:
        self.name = drafter.name
        self.taps = drafter.taps
        self.is_free = drafter.is_free
        self.is_standby = drafter.is_standby
        self.has_failed = False
        self._drafter = drafter
        self._fall_back = fall_back
        self._broken: Tensor | None = None

    def propose(self, draft: Draft) -> None:
        """What it drafted before an error stays: to discard a token for what followed from it would bias the text."""
        self._call(self._drafter.propose, draft)
        draft.drafter = self.name
        if self.is_free:
            # It may be passed over for what it drew, which is exact only if its tokens count as not drawn.
            draft.probs = [None] * draft.length
        self._broken = None if draft.broken is None else download(draft.broken)

    def observe(self, draft: Draft, scored: Scored) -> None:
        if self._broken and not self.has_failed:
            self._fail(f"{self.name}'s logits held NaN or infinity")
        self._call(self._drafter.observe, draft, scored)

    def leave(self, text: Text) -> None:
        self._call(self._drafter.leave, text)

    def backlog(self, texts: Sequence[Text]) -> float:
        return self._call(self._drafter.backlog, texts) or 0.0

    def needs_lock_step(self) -> bool:
        return bool(self._call(self._drafter.needs_lock_step))

    def is_ready(self, repays: Callable[[Outlay], bool]) -> bool:
        return bool(self._call(self._drafter.is_ready, repays))

    def continues(self) -> bool:
        return bool(self._call(self._drafter.continues))

    def checks_guesses(self) -> bool:
        return bool(self._call(self._drafter.checks_guesses))

    def _call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return None if self.has_failed else method(*arguments)
        except Exception as error:
            self._fail(reason_of(self.name, error))
            return None

    def _fail(self, reason: str) -> None:
        self.has_failed = True
        self._fall_back(reason)
