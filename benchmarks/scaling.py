"""Checks that time and memory do not grow with use, on small random models. Exits with 1 if one fails.

The models are small so that the loop's own costs show, and scripted so that acceptance does not drift with length.
"""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from statistics import median
from typing import Any, NamedTuple

import psutil
import torch
import transformers as tf

import hf_specsample
from hf_specsample.config import RULES
from hf_specsample.tools.bench.modes import Mode, plan, tuned
from hf_specsample.tools.bench.timing import take_turns, time_call

from .memory import PeakBytes, live_tensor_bytes
from .scripted import counting_prompts, scripted_pair, shape

K = 4
MEGABYTE = 1e6
# What counts as no growth.
TIME_RATIO, PEAK_RATIO = 1.1, 1.25
TENSOR_GROWTH, PROCESS_GROWTH = 0.01 * MEGABYTE, 5 * MEGABYTE


class Finding(NamedTuple):
    holds: bool
    text: str


def time_per_token(short: int = 200, long: int = 2000, repeats: int = 3) -> Iterator[Finding]:
    target, draft = _pair(vocab=4096)
    modes = plan([tuned("draft", {"assistant_model": draft})], ("plain", "auto"), [K], do_sample=False)
    modes = [mode for mode in modes if mode.kind != "off"]
    inputs = counting_prompts(1, 16, target)

    def seconds(mode: Mode, tokens: int) -> float:
        return 1 / time_call(target, mode, inputs | dict(max_new_tokens=tokens), seed=0).tokens_per_second

    trials = list(take_turns(seconds, modes, [short, long], repeats=repeats, warm_up=short))
    plain, *ours = modes
    for mode in ours:
        ratios = [trial.runs[mode] / trial.runs[plain] for trial in trials]
        before, after = median(ratios[::2]), median(ratios[1::2])
        yield Finding(
            after / before <= TIME_RATIO,
            f"{mode.name}: a token takes {before:.2f} of plain's time over {short} tokens and {after:.2f} over {long}: "
            f"ratio {after / before:.2f}, limit {TIME_RATIO}",
        )


def memory_over_calls(calls: int = 500, warm_up: int = 48) -> Iterator[Finding]:
    """Prompts, batch sizes and options vary, as whatever is remembered for each kind of call must stay bounded."""
    target, draft = _pair(vocab=4096)
    configs: list[dict[str, Any]] = [{}, *({"draft_length": K, "verification": rule} for rule in RULES)]

    def after_calls(numbers: range) -> tuple[int, int]:
        for number in numbers:
            ids = torch.randint(4096, (1 + number % 3, 4 + number % 29))
            inputs = dict(input_ids=ids, attention_mask=torch.ones_like(ids), do_sample=number % 8 < 4)
            _speculate(target, draft, configs[number % 4], max_new_tokens=8, **inputs)
        return live_tensor_bytes(), psutil.Process().memory_info().rss

    before, after = after_calls(range(warm_up)), after_calls(range(warm_up, warm_up + calls))
    for name, old, new, limit in zip(
        ("tensors", "process"), before, after, (TENSOR_GROWTH, PROCESS_GROWTH), strict=True
    ):
        yield Finding(
            new - old <= limit,
            f"{name}: {old / MEGABYTE:.2f} MB, then {new / MEGABYTE:.2f} MB after {calls} more calls: "
            f"growth {(new - old) / MEGABYTE:.2f} MB, limit {limit / MEGABYTE:g}",
        )


def memory_of_a_round(
    vocab: int = 256_000, short: tuple[int, int] = (16, 24), long: tuple[int, int] = (1000, 100)
) -> Iterator[Finding]:
    """`short` and `long` are prompt and new tokens. The peak is the whole call's, so it covers the prompt's round."""
    target, draft = _pair(vocab)

    def peak(rule: str, prompt_tokens: int, new_tokens: int) -> int:
        arguments: dict[str, Any] = dict(counting_prompts(1, prompt_tokens, target), max_new_tokens=new_tokens)
        with PeakBytes() as meter:
            _speculate(target, draft, {"draft_length": K, "verification": rule}, do_sample=True, **arguments)
        return meter.peak

    peak(RULES[0], *short)  # a first call also checks the target and may copy the draft
    block = (K + 1) * vocab * 4
    for rule in RULES:
        before, after = peak(rule, *short), peak(rule, *long)
        yield Finding(
            after / before <= PEAK_RATIO,
            f"{rule}, vocabulary {vocab}: peak {before / MEGABYTE:.1f} MB at {sum(short)} tokens and "
            f"{after / MEGABYTE:.1f} MB at {sum(long)} ({after / block:.1f} times a round's logits; the whole text's "
            f"would take {sum(long) * vocab * 4 / MEGABYTE:.0f} MB): ratio {after / before:.2f}, limit {PEAK_RATIO}",
        )


def _pair(vocab: int) -> tuple[Any, Any]:
    return scripted_pair(shape(64, 128, 2, 4, 2, vocab), shape(64, 128, 1, 4, 2, vocab), agreement=0.8)


def _speculate(target: Any, draft: Any, config: dict[str, Any], **arguments: Any) -> None:
    hf_specsample.generate(target, assistant_model=draft, speculative_config=config, **arguments)
    if (stats := hf_specsample.last_stats(target)) and stats.fallback:
        raise RuntimeError(f"the call did not speculate, so it proves nothing: {stats.fallback}")


CHECKS: dict[str, Callable[[], Iterator[Finding]]] = {
    "time": time_per_token,
    "calls": memory_over_calls,
    "round": memory_of_a_round,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=CHECKS, nargs="+", default=list(CHECKS))
    names = parser.parse_args(argv).only
    tf.logging.set_verbosity_error()
    failed = False
    for name in names:
        for finding in CHECKS[name]():
            print(f"{'ok  ' if finding.holds else 'FAIL'}  {name:5}  {finding.text}", flush=True)
            failed |= not finding.holds
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
