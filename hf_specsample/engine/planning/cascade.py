"""A cascade (Georganas et al. 2025, arXiv 2503.13565): cheap drafters guess for the 4-bit copy, which checks them.

The draft grows in stretches. After each, the copy checks the guesses and adds a token of its own, or the draft goes to
the target with those guesses as its tail. So a sure guess skips the copy, and with no guess the copy drafts alone.

It is exact under every rule. The copy draws each of its tokens as it would alone, and a guess only decides whether its
logits are at hand already. The tail is chosen for what it turned out to be, so it counts as not drawn.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ...drafters.draft import Draft
from ...drafters.guarded import Guarded
from .appraisal import Appraisal
from .clock import Clock
from .costs import MOST_STEPS, step_seconds
from .experience import Experience, Guesses
from .planner import Offers, confidence_in

NAME = "the cascade"
_GOOD_COPY = 0.93  # its share of right tokens; a worse one also overrules guesses that were right
_STEPS_AHEAD = np.arange(4)  # that may follow a check


class Stretch(NamedTuple):
    """What one lap of the clock was spent on."""

    drafter: Guarded
    size: int  # a guesser's steps, or the tokens in the copy's pass
    backlog: float = 0.0


class _Guess(NamedTuple):
    drafter: Guarded
    draft: Draft  # the copy's tokens, and then the guesses
    chances: np.ndarray  # [rows, room], of all those


class Cascade:
    """One round of it."""

    def __init__(
        self, copy: Guarded, guessers: Sequence[Guarded], appraisal: Appraisal, known: Experience, clock: Clock
    ) -> None:
        self.stretches: list[Stretch] = []
        self.guesses: list[Guesses] = []
        self.chances = np.zeros((appraisal.rows, len(appraisal.tokens) - 1))
        self._copy, self._guessers = copy, guessers
        self._appraisal, self._known, self._clock = appraisal, known, clock
        self._prices = appraisal.prices(appraisal.tokens)
        self._offers: Offers = {}
        self._tail: _Guess | None = None
        self._checking = 0  # the tokens in the copy's pass that is under way
        self._has_checked_guesses = False
        self._sureness = known.acceptance[copy.name].typical()
        self._sequels = self._possible_sequels()

    def fill(self, draft: Draft, offers: Offers, run: Callable[[Guarded, Draft], None]) -> None:
        """`offers` are the free drafters' first guesses. `run` has a drafter propose."""
        self._offers, draft.judge = offers, self._wants_more
        run(self._copy, draft)
        self._note_check(draft)
        checked, tail = draft.length, self._tail
        if checked:
            self.guesses.append(Guesses.of(self._copy.name, draft))
        if tail is not None and tail.draft.length > checked:
            self.chances = tail.chances
            draft.add(tail.draft.tokens[:, checked:], tail.draft.confidence[:, checked:])
            draft.drafter = NAME if checked else tail.drafter.name
        elif self._has_checked_guesses:
            draft.drafter = NAME
        is_free = not checked and tail is not None and tail.drafter.is_free
        cut = self._appraisal.best_cut(self.chances, draft.length, is_free=is_free)
        draft.cut(cut if self._appraisal.pricing.may_discard else np.maximum(cut, checked))

    def _wants_more(self, draft: Draft) -> bool:
        self._note_check(draft)
        guess = self._guess(draft)
        count = self._best_check(draft, guess)
        if count is None:
            self._tail = guess
            return False
        draft.guesses = guess.draft.tokens[:, draft.length : draft.length + count] if guess and count else None
        self._checking = self._appraisal.rows * (count + 1)
        self._has_checked_guesses |= count > 0
        return True

    def _note_check(self, draft: Draft) -> None:
        if self._checking and draft.length:
            self._lap(Stretch(self._copy, self._checking))
            self.chances = self._known.acceptance[self._copy.name].chances(confidence_in(draft))
        self._checking = 0

    def _lap(self, stretch: Stretch) -> None:
        self._clock.lap()
        self.stretches.append(stretch)

    def _guess(self, draft: Draft) -> _Guess | None:
        """From the guesser whose tokens are worth most. Free ones are still of use to the copy if none is worth any."""
        first, best, most = draft.length, None, -np.inf
        for drafter in self._guessers:
            if drafter.has_failed or (first and not drafter.continues()):
                continue
            fork = self._offers.get(drafter) if drafter.is_free and not first else draft.fork()
            if fork is None:
                continue
            if drafter.is_free and first:
                drafter.propose(fork)
                self.guesses.append(Guesses.of(drafter.name, fork, first))
            guess = _Guess(drafter, fork, self._chances_of(drafter, fork, first))
            values = self._values(guess, first)
            if drafter.is_free and fork.length > first:
                value = max(values.max(), 0.0) + 1e-3 * guess.chances[:, first].mean()  # the surest, at a tie
            else:
                value = values.max() if values.argmax() else -np.inf
            if value > most:
                best, most = guess, value
        return best if best is None or best.drafter.is_free else self._run(best)

    def _run(self, guess: _Guess) -> _Guess:
        """Have a costly guesser step for as long as that is expected to pay."""
        drafter, fork, first = guess.drafter, guess.draft, guess.draft.length

        def wants_more(fork: Draft) -> bool:
            values = self._values(guess._replace(chances=self._chances_of(drafter, fork, first)), fork.length)
            return not fork.has_ended() and bool(values.argmax())

        fork.planned, fork.judge = first + int(self._values(guess, first).argmax()), wants_more
        backlog = drafter.backlog(fork.texts)
        drafter.propose(fork)
        fork.judge = None  # the cycle would keep the models after the call
        self._lap(Stretch(drafter, max(fork.length - first, 1), backlog))
        if fork.length > first:
            self.guesses.append(Guesses.of(self._key(drafter), fork, first))
        else:
            self._known.acceptance[self._key(drafter)].observe(guess.chances[:1, first], np.zeros(1))  # a miss
        chances = self._chances_of(drafter, fork, first)
        chances[:, fork.length :] = 0
        return _Guess(drafter, fork, chances)

    def _chances_of(self, drafter: Guarded, fork: Draft, first: int) -> np.ndarray:
        """Those of the copy's tokens, then of the guesses from the column `first`, then of any still to be made."""
        acceptance, chances = self._known.acceptance[self._key(drafter)], self.chances.copy()
        if fork.length > first:
            chances[:, first:] = acceptance.chances(confidence_in(fork)[:, first:])
        if not drafter.is_free:
            chances[:, fork.length : MOST_STEPS] = acceptance.typical()
        return chances

    def _key(self, drafter: Guarded) -> str:
        """Without shared noise, a sampled guess holds less often than a sampled draft token."""
        return drafter.name if drafter.is_free or self._appraisal.pricing.may_discard else f"{drafter.name}, guessing"

    def _values(self, guess: _Guess, first: int) -> np.ndarray:
        """By the number of guesses from the column `first` on, what they would add to a draft for the target."""
        gains = np.append(0.0, self._appraisal.gains(guess.chances)[first:].cumsum())
        step_price = self._appraisal.rate * step_seconds(self._known.steps[guess.drafter.name])
        return gains - (self._prices[first:] - self._prices[first]) - step_price * np.arange(len(gains))

    def _best_check(self, draft: Draft, guess: _Guess | None) -> int | None:
        """How many guesses the copy is to check, or None if the target is to have the draft now.

        It looks one check ahead, which suffices, as each is worth less than the one before.
        """
        appraisal, first = self._appraisal, draft.length
        chances, end = (self.chances, first) if guess is None else (guess.chances, guess.draft.length)
        counts = np.arange(min(end + 1, draft.room, MOST_STEPS) - first)
        if not len(counts):
            return None
        gains = np.append(0.0, appraisal.gains(chances).cumsum())
        now = (gains - self._prices)[: end + 1].max()
        reach = gains[first] - gains[first - 1] if first else 1.0
        # The copy's pass is of use as far as the guesses hold in every row.
        passing = np.where(draft.wanted, np.minimum(chances, self._sureness / _GOOD_COPY), 1.0).prod(0)
        held = np.append(0.0, passing[first:].cumprod().cumsum())[counts, None]
        gained, steps, seconds = self._sequels
        lengths = first + 1 + held + steps
        seconds = seconds + self._known.checking.seconds(appraisal.rows * (counts[:, None] + 1))
        values = gains[first] + reach * (held + self._sureness * (1 + gained)) - appraisal.rate * seconds
        values -= appraisal.prices(appraisal.rows * (1 + lengths))
        values = np.where(lengths <= draft.room, values, -np.inf).max(1)
        return int(values.argmax()) if values.max() > now else None

    def _possible_sequels(self) -> np.ndarray:
        """The tokens gained, the steps and the seconds of each way to go on after a check, such as not at all."""
        known, ways = self._known, []
        paces = [(self._sureness, float(known.checking.seconds(self._appraisal.rows)))]
        paces += [
            (known.acceptance[self._key(drafter)].typical(), step_seconds(known.steps[drafter.name]))
            for drafter in self._guessers
            if not drafter.is_free and drafter.continues()
        ]
        for chance, step in paces:
            ways.append([(chance**_STEPS_AHEAD).cumsum() - 1, _STEPS_AHEAD, step * _STEPS_AHEAD])
        return np.concatenate(ways, 1)
