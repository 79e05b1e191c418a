"""From timed runs to the report: plain data, which is also the JSON format."""

import dataclasses
import platform
from statistics import geometric_mean, median
from typing import Any

import torch
import transformers as tf

from .modes import Mode
from .runner import Results
from .timing import Run, Trial
from .verdict import judge

FORMAT_VERSION = 1  # raise it when a field goes or changes its meaning


def build_report(results: Results, setup: dict[str, Any]) -> dict[str, Any]:
    """`setup` describes the models and settings, and is passed through."""
    trials, notes = _timed_trials(results)
    modes = [_summary(mode, trials, results) for mode in results.modes]
    speeds = {row["kind"]: row["tokens_per_second"] for row in modes}
    for row in modes:
        row["over_plain"] = row["tokens_per_second"] / speeds["plain"] if "plain" in speeds else None
        # A stock mode lacks our kernels, so its ratio to "off" would mix the two gains.
        row["over_off"] = None if row["stock"] else row["tokens_per_second"] / speeds["off"]
    kernel_gain = speeds["off"] / speeds["plain"] if "plain" in speeds else None
    drafts, winner = judge(results.modes, trials, kernel_gain)
    return {
        "version": FORMAT_VERSION,
        "setup": setup,
        "environment": _environment(),
        "kernel_gain": kernel_gain,
        "modes": modes,
        "drafts": drafts,
        "winner": {"mode": winner.name, "code": winner.code},
        "notes": [*results.notes, *notes, *_fallbacks(results)],
        "runs": [
            _raw(repeat, results.batches[batch].label, mode, runs[mode])
            for repeat, batch, runs in results.trials
            for mode in results.modes
        ],
    }


def _timed_trials(results: Results) -> tuple[list[Trial], list[str]]:
    """All modes are averaged over the same batches, so one that any mode could not time is left out."""
    untimed = set()
    for _, batch, runs in results.trials:
        if not all(runs[mode].decode_tokens for mode in results.modes):
            untimed.add(batch)
    trials = [trial for trial in results.trials if trial.job not in untimed]
    if not trials:
        raise ValueError("every answer ended in its first round, so there was no decoding to time")
    labels = [results.batches[batch].label for batch in sorted(untimed)]
    return trials, [f"'{label}' is left out: an answer ended in its first round" for label in labels]


def _summary(mode: Mode, trials: list[Trial], results: Results) -> dict[str, Any]:
    runs = [trial.runs[mode] for trial in trials]
    by_batch: dict[str, list[Run]] = {}
    by_repeat: dict[int, list[float]] = {}
    for trial, run in zip(trials, runs, strict=True):
        by_batch.setdefault(results.batches[trial.job].label, []).append(run)
        by_repeat.setdefault(trial.repeat, []).append(run.tokens_per_second)
    speeds = {label: median(run.tokens_per_second for run in own) for label, own in by_batch.items()}
    waits = [median(run.first_token_seconds for run in own) for own in by_batch.values()]
    whole = [geometric_mean(values) for values in by_repeat.values() if len(values) == len(by_batch)]
    rounds = sum(run.rounds for run in runs)
    drafted = sum(run.stats.drafted for run in runs if run.stats)
    accepted = sum(run.stats.accepted for run in runs if run.stats)
    differences = results.differences.get(mode)
    return {
        "name": mode.name,
        "kind": mode.kind,
        "stock": mode.stock,
        "draft": mode.draft,
        "draft_length": mode.length,
        "tokens_per_second": geometric_mean(speeds.values()),
        "tokens_per_second_by_batch": speeds,
        "spread": (max(whole) - min(whole)) / median(whole) if len(whole) > 1 else None,
        "first_token_seconds": geometric_mean(waits),
        "round_seconds": sum(run.decode_seconds for run in runs) / max(rounds - len(runs), 1),
        "acceptance_rate": accepted / drafted if drafted else None,
        "tokens_per_round": sum(max(map(len, run.tokens)) for run in runs) / rounds,
        "matches_plain": None if differences is None else not differences,
        "differences": differences or [],
    }


def _fallbacks(results: Results) -> list[str]:
    names: dict[str, dict[str, None]] = {}
    for _, _, runs in results.trials:
        for mode, run in runs.items():
            if run.stats and run.stats.fallback:
                names.setdefault(run.stats.fallback, {})[mode.name] = None
    return [f"{', '.join(modes)} fell back: {reason}" for reason, modes in names.items()]


def _raw(repeat: int, batch: str, mode: Mode, run: Run) -> dict[str, Any]:
    measured = {name: value for name, value in dataclasses.asdict(run).items() if name != "tokens"}
    return {"mode": mode.name, "batch": batch, "repeat": repeat, **measured}


def _environment() -> dict[str, Any]:
    return {
        "platform": platform.platform(),
        "threads": torch.get_num_threads(),
        "gpus": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
        "torch": str(torch.__version__),
        "transformers": tf.__version__,
    }
