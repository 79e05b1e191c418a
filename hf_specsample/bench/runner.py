"""Running every mode on every batch, interleaved, so that a drifting machine slows all of them alike."""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tqdm.auto import tqdm

from ..plugin.entry import disable
from ..text.escaping import one_line
from . import forecast, matching
from .modes import Mode
from .timing import Run, time_call
from .workload import Batch

_WARM_UP_TOKENS = 12
_LOG_REDRAW_SECONDS = 30  # a log keeps every redraw of the progress bar


class Heat(NamedTuple):
    """One batch, run once in every mode."""

    repeat: int
    batch: int
    runs: dict[Mode, Run]


@dataclass
class Results:
    modes: list[Mode]
    batches: list[Batch]
    heats: list[Heat] = field(default_factory=list)
    differences: dict[Mode, list[dict[str, Any]]] = field(default_factory=dict)  # of the modes that were compared
    notes: list[str] = field(default_factory=list)


class Benchmark:
    def __init__(
        self, target: Any, modes: Sequence[Mode], batches: Sequence[Batch], settings: dict[str, Any], seed: int = 0
    ) -> None:
        """`settings` go to every call of `generate`. Disables `target`, so that the stock modes are stock."""
        self._target = disable(target)
        self._settings = settings
        self._seed = seed
        self.results = Results(list(modes), list(batches))

    def run(
        self,
        repeats: int,
        warm_up_tokens: int | None = _WARM_UP_TOKENS,
        announce: Callable[[float], None] | None = None,
    ) -> Results:
        """`self.results` holds every finished heat even if this raises.

        With `warm_up_tokens=None` each mode warms up on a whole call, as compiled ones need.
        After the warm-up, `announce` is told how many seconds the rest should take.
        """
        results = self.results
        self._drop_assisted_in_batches()
        calls = len(results.modes) * (1 + repeats * len(results.batches))
        pause = 0 if sys.stderr.isatty() else _LOG_REDRAW_SECONDS
        with tqdm(total=calls, unit="call", leave=False, mininterval=pause, miniters=1, smoothing=0) as bar:
            warm_ups = self._each_mode(list(results.modes), self._warm_up_arguments(warm_up_tokens), "warm-up", bar)
            if announce is not None:
                bar.clear()
                announce(repeats * forecast.seconds_a_repeat(self._target, warm_ups, results.batches, self._settings))
            for repeat in range(repeats):
                for index, batch in enumerate(results.batches):
                    turn = len(results.heats) % len(results.modes)
                    order = results.modes[turn:] + results.modes[:turn]
                    runs = self._each_mode(order, batch.inputs | self._settings, batch.label, bar)
                    results.heats.append(Heat(repeat, index, runs))
                    self._compare(runs, batch)
        return results

    def _drop_assisted_in_batches(self) -> None:
        assisted = [mode for mode in self.results.modes if mode.kind == "assisted"]
        if assisted and len(self.results.batches[0].main_input) > 1:
            self.results.modes = [mode for mode in self.results.modes if mode not in assisted]
            self.results.notes.append("assisted did not run: stock assisted generation refuses batches")

    def _warm_up_arguments(self, tokens: int | None) -> dict[str, Any]:
        inputs = self.results.batches[0].inputs
        if tokens is None:
            return inputs | self._settings
        every = range(self.results.batches[0].length)
        # The first column keeps a decoder's padding, for which the first call pays a self-check of its own.
        columns = list(every[:tokens]) if self._target.config.is_encoder_decoder else [0, *every[-tokens:][1:]]
        length = min(tokens, self._settings["max_new_tokens"])
        if self.results.batches[0].is_text:
            inputs = {name: value[:, columns] for name, value in inputs.items()}
        return inputs | self._settings | {"max_new_tokens": length, "min_new_tokens": length}

    def _each_mode(self, order: list[Mode], arguments: dict[str, Any], label: str, bar: Any) -> dict[Mode, Run]:
        runs = {}
        for mode in order:
            bar.set_description(one_line(f"{label}: {mode.name}"), refresh=sys.stderr.isatty())
            try:
                runs[mode] = time_call(self._target, mode, arguments, self._seed)
            except Exception as error:
                if mode.kind != "assisted":
                    raise
                # It refuses many pairs that we take, and says so with errors of every type.
                self.results.modes.remove(mode)
                reason = f"{type(error).__name__}: {' '.join(str(error).split())}"
                self.results.notes.append(f"{mode.name} is left out: stock assisted generation raised {reason}")
            bar.update()
        return runs

    def _compare(self, runs: dict[Mode, Run], batch: Batch) -> None:
        plain = next((mode for mode in runs if mode.kind == "plain"), None)
        if plain is None:
            return
        found = {}
        for mode, run in runs.items():
            if mode != plain and matching.promises_same_text(run, do_sample=bool(self._settings.get("do_sample"))):
                known = [entry["batch"] for entry in self.results.differences.setdefault(mode, [])]
                difference = matching.first_difference(runs[plain].tokens, run.tokens)
                if difference and batch.label not in known:
                    found[mode] = difference
        if not found:
            return
        unknown = {"logit_gap": None, "near_tie": None}
        entries = {mode: {"batch": batch.label, **dataclasses.asdict(found[mode]), **unknown} for mode in found}
        for mode, entry in entries.items():  # recorded now, in case the slow part is interrupted
            self.results.differences[mode].append(entry)
        steps = 1 + max(difference.position for difference in found.values())
        scores = matching.deciding_scores(self._target, batch.inputs | self._settings, self._seed, steps)
        for mode, entry in entries.items():
            entry["logit_gap"] = matching.logit_gap(scores, found[mode])
            entry["near_tie"] = matching.is_near_tie(scores, found[mode], self._target.dtype)
