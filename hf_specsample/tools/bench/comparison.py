"""One request decoded three ways, for `generate --compare` and the demo."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from ...config import SpeculativeConfig, rule_of
from ...differences import shared_length
from .modes import Mode

WAYS = PLAIN, UNDRAFTED, SPECULATIVE = "plain generate", "without drafting", "speculative"


def modes(drafting: dict[str, Any]) -> list[Mode]:
    """One for each way. `drafting` holds the arguments that make `generate` speculate."""
    config = drafting["speculative_config"]
    undrafted = dataclasses.replace(config, draft_length=0, verification=rule_of(config))
    arguments = [{}, {"speculative_config": undrafted}, drafting]
    return [Mode(way, arguments=own) for way, own in zip(WAYS, arguments, strict=True)]


def on_gain(way: str, speeds: Mapping[str, float], config: SpeculativeConfig) -> str:
    """It needs the `speeds` of this way and of those before it."""
    if way == PLAIN:
        return ""
    in_all = speeds[way] / speeds[PLAIN]
    if way == UNDRAFTED:
        return f"{in_all:.2f}x from {'the kernels and ' if config.fast_kernels else ''}the loop"
    return f"{speeds[way] / speeds[UNDRAFTED]:.2f}x from speculation, {in_all:.2f}x in all"


def on_text(texts: Sequence[list[int]], config: SpeculativeConfig, *, sampled: bool) -> str:
    """The first of the `texts` is plain `generate`'s."""
    if all(text == texts[0] for text in texts):
        return "The text is the same as plain generate's."
    if sampled and rule_of(config) != "coupled":
        cause = f"the {rule_of(config)} rule draws another sample from the same distribution"
    else:
        cause = "rounding can flip a near tie, most often with 16-bit weights"
    return f"The text differs from plain generate's from token {shared_length(*texts) + 1} on: {cause}."
