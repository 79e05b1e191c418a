"""Whether each draft is worth it, and which mode wins. Modes are compared trial by trial."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import geometric_mean, median
from typing import Any, NamedTuple

from .modes import AUTO, LOOKUP_ALONE, LOOKUP_AS_DRAFT, OFF, PLAIN, Mode
from .timing import Run, Trial

_SMALLEST_GAIN = 0.05  # anything less is within the noise of most machines, whatever a few repeats show
_UNKNOWN_SPREAD = 0.15  # assumed after a single repeat


class Gain(NamedTuple):
    ratio: float  # the median of the repeats
    spread: float

    @property
    def is_clear(self) -> bool:
        return self.ratio > 1 + max(_SMALLEST_GAIN, self.spread)


def judge(modes: Sequence[Mode], trials: list[Trial], kernel_gain: float | None) -> tuple[list[dict[str, Any]], Mode]:
    """Each draft's entry in the report, and the mode to use."""
    names = dict.fromkeys(mode.draft for mode in modes if mode.draft is not None and not mode.stock)
    drafts = [_entry(name, modes, trials, kernel_gain) for name in names]
    worthy = {draft["best_mode"] for draft in drafts if draft["worth_it"]}
    if candidates := [mode for mode in modes if mode.name in worthy]:
        return drafts, max(candidates, key=lambda mode: _speed(mode, trials))
    lookup = _lookup_alone(modes)
    winner = lookup if lookup and _saving(lookup, OFF, trials).is_clear else OFF
    return drafts, PLAIN if PLAIN in modes and _speed(PLAIN, trials) >= _speed(winner, trials) else winner


def _entry(name: str, modes: Sequence[Mode], trials: list[Trial], kernel_gain: float | None) -> dict[str, Any]:
    """Gains are over "off", which has the same kernels, so a draft gets no credit for those."""
    own = [mode for mode in modes if mode.draft == name and not mode.stock]
    ran = {mode: [trial for trial in trials if _has_drafted(mode, trial.runs[mode])] for mode in own}
    gains = {mode: _saving(mode, OFF, ran[mode]) for mode in own if ran[mode]}
    fixed = {mode.length: gain.ratio for mode, gain in gains.items() if mode.length}
    entry = {
        "name": name,
        "best_length": max(fixed, key=fixed.__getitem__, default=None),
        "break_even_length": max((length for length, ratio in fixed.items() if ratio >= 1), default=None),
    }
    if not gains:
        advice = "" if any(mode.length for mode in own) else " A fixed --draft-length makes it run."
        verdict = f"{name} never drafted, so there is no verdict on it.{advice}"
        return entry | {"best_mode": None, "speculation_gain": None, "worth_it": False, "verdict": verdict}

    best = _best(gains)
    gain = gains[best]
    objection = _objection(best, gain, modes, ran[best], kernel_gain)
    setting = f"K={best.length}" if best.length else "a tuned length"
    if len(ran[best]) < len(trials):
        setting += f" (in the {len(ran[best])} of {len(trials)} runs in which it drafted)"
    if kernel_gain is None:
        kernels = "kernels not measured, as plain did not run"
    else:
        kernels = f"kernels {kernel_gain:.2f}x, together {gain.ratio * kernel_gain:.2f}x plain generate"
    verdict = f"{name} is {objection or 'worth it'}: speculation {gain.ratio:.2f}x at {setting}, {kernels}."
    return entry | {
        "best_mode": best.name,
        "speculation_gain": gain.ratio,
        "worth_it": not objection,
        "verdict": verdict,
    }


def _best(gains: dict[Mode, Gain]) -> Mode:
    """The fastest of several fixed lengths is partly luck, so the tuned one stays unless it is clearly beaten."""
    fastest = max(gains, key=lambda mode: gains[mode].ratio)
    tuned = next((mode for mode in gains if mode.kind == "auto"), None)
    if tuned is None or not gains[tuned].is_clear:
        return fastest
    lead = Gain(gains[fastest].ratio / gains[tuned].ratio, gains[fastest].spread)
    return fastest if lead.is_clear else tuned


def _objection(
    best: Mode, gain: Gain, modes: Sequence[Mode], trials: list[Trial], kernel_gain: float | None
) -> str | None:
    if gain.ratio * min(kernel_gain or 1, 1) <= 1:
        return "not worth it"
    if not gain.is_clear:
        return "not clearly worth it (within the noise)"
    # A tuned length also drafts by lookup, which needs no draft at all.
    lookup = _lookup_alone(modes)
    if lookup and best.draft != LOOKUP_AS_DRAFT.draft and not _saving(best, lookup, trials).is_clear:
        return "not clearly better than lookup alone"
    # And it guesses for the 4-bit copy, which needs none either.
    is_named = best.kind == "auto" and "assistant_model" in best.arguments
    if is_named and AUTO in modes and not _saving(best, AUTO, trials).is_clear:
        return 'not clearly better than "auto"'
    return None


def _saving(mode: Mode, baseline: Mode, trials: list[Trial]) -> Gain:
    """Speculation gains only by saving passes, so any speed-up beyond the passes saved is noise."""
    by_repeat = defaultdict(list)
    for repeat, _, runs in trials:
        ours, theirs = runs[mode], runs[baseline]
        by_time = ours.tokens_per_second / theirs.tokens_per_second
        by_repeat[repeat].append(min(by_time, _tokens_per_round(ours) / _tokens_per_round(theirs)))
    ratios = [geometric_mean(values) for values in by_repeat.values()]
    spread = (max(ratios) - min(ratios)) / median(ratios) if len(ratios) > 1 else _UNKNOWN_SPREAD
    return Gain(median(ratios), spread)


def _tokens_per_round(run: Run) -> float:
    """After the first round, as its speed is."""
    return run.decode_tokens / max(run.rounds - 1, 1)


def _speed(mode: Mode, trials: list[Trial]) -> float:
    return geometric_mean(trial.runs[mode].tokens_per_second for trial in trials)


def _has_drafted(mode: Mode, run: Run) -> bool:
    return bool(run.stats and run.stats.drafted if mode.draft == LOOKUP_AS_DRAFT.draft else run.drafts)


def _lookup_alone(modes: Sequence[Mode]) -> Mode | None:
    return next((mode for mode in (LOOKUP_ALONE, LOOKUP_AS_DRAFT) if mode in modes), None)
