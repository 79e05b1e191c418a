"""Scoring summaries and programs, with 95% confidence intervals."""

import contextlib
import math
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from statistics import NormalDist, fmean, quantiles
from typing import NamedTuple

_Z = NormalDist().inv_cdf(0.975)
_REACHED_THE_END = 73  # not 0, which a program that exits before its tests would give too
_MEMORY_LIMIT = 2**31  # bytes, for a program
_RESAMPLES = 4000


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def rouge_2(summary: str, reference: str) -> float:
    """F1 over pairs of adjacent words, in lower case and not stemmed."""
    ours, theirs = (Counter(pairwise(re.findall(r"[^\W_]+", text.lower()))) for text in (summary, reference))
    shared = (ours & theirs).total()
    return 2 * shared / (ours.total() + theirs.total()) if shared else 0.0


def runs_to_end(program: str, seconds: float) -> bool:
    """In a process of its own, in an empty folder and environment. That limits accidents; it is not a sandbox."""
    with tempfile.TemporaryDirectory() as folder:
        limit = f"import resource; resource.setrlimit(resource.RLIMIT_DATA, ({_MEMORY_LIMIT}, {_MEMORY_LIMIT}))\n"
        source = f"{limit if sys.platform == 'linux' else ''}{program}\nimport os; os._exit({_REACHED_THE_END})\n"
        Path(folder, "program.py").write_text(source, encoding="utf-8")
        quiet = subprocess.DEVNULL
        command = [sys.executable, "-I", "program.py"]
        with subprocess.Popen(
            command, cwd=folder, env={}, stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True
        ) as process:
            try:
                return process.wait(seconds) == _REACHED_THE_END
            except subprocess.TimeoutExpired:
                return False
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # its children too


def compare_means(first: Sequence[float], second: Sequence[float]) -> tuple[Estimate, Estimate, Estimate]:
    """Each mean, and the second less the first, by a bootstrap over the problems that the two share."""
    differences = [after - before for before, after in zip(first, second, strict=True)]
    return _bootstrap(first), _bootstrap(second), _bootstrap(differences)


def compare_rates(first: Sequence[float], second: Sequence[float]) -> tuple[Estimate, Estimate, Estimate]:
    """Wilson's intervals and Newcombe's for their difference: a bootstrap has no width when nothing passes."""
    before, after = _wilson(first), _wilson(second)
    difference = after.value - before.value
    low = difference - math.hypot(after.value - after.low, before.high - before.value)
    high = difference + math.hypot(after.high - after.value, before.value - before.low)
    return before, after, Estimate(difference, low, high)


def _bootstrap(values: Sequence[float]) -> Estimate:
    generator = random.Random(0)
    means = [fmean(generator.choices(values, k=len(values))) for _ in range(_RESAMPLES)]
    cuts = quantiles(means, n=40)  # every 2.5%
    return Estimate(fmean(values), cuts[0], cuts[-1])


def _wilson(outcomes: Sequence[float]) -> Estimate:
    count, rate = len(outcomes), fmean(outcomes)
    centre = (rate * count + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(count * rate * (1 - rate) + _Z**2 / 4) / (count + _Z**2)
    return Estimate(rate, max(centre - half, 0), min(centre + half, 1))
