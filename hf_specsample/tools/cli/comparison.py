"""What `generate --compare` says about the same request, decoded three ways."""

from ...config import SpeculativeConfig, rule_of
from ...differences import shared_length
from ..text.tables import aligned

PLAIN, UNDRAFTED, SPECULATIVE = "plain generate", "without drafting", "speculative"


def on_speed(speeds: dict[str, float | None], config: SpeculativeConfig) -> str:
    plain, undrafted, speculative = speeds[PLAIN], speeds[UNDRAFTED], speeds[SPECULATIVE]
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


def on_text(plain: list[int], speculative: list[int], config: SpeculativeConfig, *, sampled: bool) -> str:
    if plain == speculative:
        return "The text is the same as plain generate's."
    if sampled and rule_of(config) != "coupled":
        cause = f"the {rule_of(config)} rule draws another sample from the same distribution"
    else:
        cause = "rounding can flip a near tie, most often with 16-bit weights"
    return f"The text differs from plain generate's from token {shared_length(plain, speculative) + 1} on: {cause}."
