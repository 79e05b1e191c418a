"""Running every mode on every batch, and comparing their texts."""

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tqdm.auto import tqdm

from ...config import SpeculativeConfig
from ...drafters.copy_obstacles import is_made
from ...engine.drafting import make_copy_now
from ...engine.request import Request
from ...plugin.entry import disable
from ...runners import compat
from ..text.escaping import one_line
from . import matching
from .modes import AUTO, LOOKUP_ALONE, OFF, PLAIN, Mode
from .timing import Run, Trial, take_turns, time_call
from .workload import Batch

_WARM_UP_TOKENS = 12
_PROBE_TOKENS = 6
_LOG_REDRAW_SECONDS = 30  # a log keeps every redraw of the progress bar


@dataclass
class Results:
    modes: list[Mode]
    batches: list[Batch]
    trials: list[Trial] = field(default_factory=list)  # their jobs are the batches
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
        """`self.results` holds every finished trial even if this raises.

        With `warm_up_tokens=None` each mode warms up on a whole call, as compiled ones need.
        After the warm-up, `announce` is told how many seconds the rest should take.
        """
        results = self.results
        self._make_copy()
        calls = len(results.modes) * (1 + repeats * len(results.batches))
        pause = 0 if sys.stderr.isatty() else _LOG_REDRAW_SECONDS
        with tqdm(total=calls, unit="call", leave=False, mininterval=pause, miniters=1, smoothing=0) as bar:
            measure = functools.partial(self._time, bar)
            warm_up = Batch("warm-up", self._warm_up_inputs(warm_up_tokens))
            (first,) = take_turns(measure, results.modes, [warm_up])
            if announce is not None:
                bar.clear()
                announce(repeats * self._seconds_a_repeat(first.runs))
            for trial in take_turns(measure, results.modes, results.batches, repeats=repeats):
                runs = {mode: trial.runs[mode] for mode in results.modes}
                if PLAIN in runs:
                    self._compare(runs, results.batches[trial.job])
                results.trials.append(trial._replace(runs=runs))
        return results

    def _make_copy(self) -> None:
        """Or a timed call would. A named draft then guesses for it, and must beat what "auto" does without one."""
        base, modes = compat.base_model(self._target), self.results.modes
        for mode in (mode for mode in modes if not mode.stock):
            make_copy_now(Request(base, SpeculativeConfig(**mode.options), mode.arguments.get("assistant_model")))
        cascades = any(mode.kind == "auto" and "assistant_model" in mode.arguments for mode in modes)
        if cascades and is_made(base) and LOOKUP_ALONE in modes and AUTO not in modes:
            modes.append(AUTO)

    def _warm_up_inputs(self, tokens: int | None) -> dict[str, Any]:
        """A cut prompt, which a tuned length has every draft read, so that none starts cold in a timed call."""
        inputs = self.results.batches[0].inputs
        if tokens is None:
            return inputs
        every = range(self.results.batches[0].length)
        # The first column keeps a decoder's padding, for which the first call pays a self-check of its own.
        columns = list(every[:tokens]) if self._target.config.is_encoder_decoder else [0, *every[-tokens:][1:]]
        length = min(tokens, self._settings["max_new_tokens"])
        if self.results.batches[0].is_text:
            inputs = {name: value[:, columns] for name, value in inputs.items()}
        return inputs | {"max_new_tokens": length, "min_new_tokens": length}

    def _seconds_a_repeat(self, warm_ups: dict[Mode, Run]) -> float:
        """As if no draft paid and no answer ended early.

        Our modes' warm-ups hold one-off costs, so one more short call, on the longest prompt, stands for them.
        """
        batches, tokens = self.results.batches, self._settings["max_new_tokens"]
        longest = max(batches, key=lambda batch: batch.length)
        short = dict.fromkeys(["min_new_tokens", "max_new_tokens"], min(_PROBE_TOKENS, tokens))
        probe = time_call(self._target, OFF, longest.inputs | self._settings | short, 0)
        reading = probe.first_token_seconds * sum(batch.length for batch in batches) / longest.length
        runs = [warm_ups[mode] if mode.stock else probe for mode in self.results.modes]
        steps = [run.decode_seconds * len(run.tokens) / max(run.decode_tokens, 1) for run in runs]
        return sum(reading + len(batches) * tokens * step for step in steps)

    def _time(self, bar: Any, mode: Mode, batch: Batch) -> Run | None:
        """None if the mode is dropped."""
        bar.set_description(one_line(f"{batch.label}: {mode.name}"), refresh=sys.stderr.isatty())
        try:
            return time_call(self._target, mode, self._settings | batch.inputs, self._seed)
        except Exception as error:
            if mode.kind != "assisted":
                raise
            # It refuses batches and many pairs that we take, and says so with errors of every type.
            self.results.modes.remove(mode)
            reason = f"{type(error).__name__}: {' '.join(str(error).split())}"
            self.results.notes.append(f"{mode.name} is left out: stock assisted generation raised {reason}")
            return None
        finally:
            bar.update()

    def _compare(self, runs: dict[Mode, Run], batch: Batch) -> None:
        """Each mode's first difference from plain is recorded once for a batch."""
        differences, found = self.results.differences, {}
        for mode, run in runs.items():
            if mode != PLAIN and matching.promises_same_text(run, do_sample=bool(self._settings.get("do_sample"))):
                known = [entry["batch"] for entry in differences.setdefault(mode, [])]
                difference = matching.first_difference(runs[PLAIN].tokens, run.tokens)
                if difference and batch.label not in known:
                    found[mode] = difference
        if not found:
            return
        steps = 1 + max(difference.position for difference in found.values())
        scores = matching.deciding_scores(self._target, batch.inputs | self._settings, self._seed, steps)
        for mode, difference in found.items():
            gap = matching.logit_gap(scores, difference)
            near_tie = matching.is_near_tie(scores, difference, self._target.dtype)
            differences[mode].append({"batch": batch.label, **vars(difference), "logit_gap": gap, "near_tie": near_tie})
