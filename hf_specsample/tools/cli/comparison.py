"""What `generate --compare` says about the same request, decoded three ways."""

import dataclasses

from ...config import SpeculativeConfig, rule_of
from ...differences import shared_length
from ..bench.modes import Mode
from ..bench.timing import Trial
from ..text.tables import aligned

PLAIN, UNDRAFTED, SPECULATIVE = "plain generate", "without drafting", "speculative"


def baselines(config: SpeculativeConfig) -> list[Mode]:
    undrafted = dataclasses.replace(config, draft_length=0)
    return [Mode(UNDRAFTED, arguments={"speculative_config": undrafted}), Mode(PLAIN)]


def render(trial: Trial, config: SpeculativeConfig, *, sampled: bool) -> str:
    runs = {mode.name: run for mode, run in trial.runs.items()}
    speeds = {way: run.tokens_per_second for way, run in runs.items() if run.decode_tokens}
    text = _on_text(runs[PLAIN].tokens[0], runs[SPECULATIVE].tokens[0], config, sampled=sampled)
    return f"{on_speed(speeds, config)}\n{text}"


def on_speed(speeds: dict[str, float], config: SpeculativeConfig) -> str:
    plain, undrafted, speculative = map(speeds.get, (PLAIN, UNDRAFTED, SPECULATIVE))
    if not (plain and undrafted and speculative):
        return "Too few tokens to time."
    cause = "the kernels and the loop" if config.fast_kernels else "the loop"
    gains = {
        PLAIN: "",
        UNDRAFTED: f"{undrafted / plain:.2f}x from {cause}",
        SPECULATIVE: f"{speculative / undrafted:.2f}x from speculation, {speculative / plain:.2f}x in all",
    }
    rows = [[way, f"{speeds[way]:.1f} tokens/s", gain] for way, gain in gains.items()]
    return aligned([["", "speed", "gain"], *rows])


def _on_text(plain: list[int], speculative: list[int], config: SpeculativeConfig, *, sampled: bool) -> str:
    if plain == speculative:
        return "The text is the same as plain generate's."
    if sampled and rule_of(config) != "coupled":
        cause = f"the {rule_of(config)} rule draws another sample from the same distribution"
    else:
        cause = "rounding can flip a near tie, most often with 16-bit weights"
    return f"The text differs from plain generate's from token {shared_length(plain, speculative) + 1} on: {cause}."
