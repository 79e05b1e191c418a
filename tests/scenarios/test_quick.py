from collections import Counter

import pytest

from .drawing import HEADS, draw
from .playing import play

pytestmark = pytest.mark.filterwarnings("ignore")
SEEDS = range(100)


def trusts_a_hook(scenario):
    return any(turn.hook == "scales" and turn.config["trust_hooks"] for turn in scenario.turns)


def test_the_seeds_cover_the_kernels_and_every_kind_of_head():
    scenarios = [draw(seed) for seed in SEEDS]
    assert sum(scenario.reaches_kernels for scenario in scenarios) > len(SEEDS) / 3
    assert {scenario.family for scenario in scenarios} >= {*HEADS, "fused"}


def test_random_mixes_of_features_go_as_in_plain_generate(survived):
    """`python -m tests.scenarios SEED` plays one alone. Each scenario judges its own swallowed errors."""
    trusting = [seed for seed in range(SEEDS.stop, 1000) if trusts_a_hook(draw(seed))][:10]  # which is drawn seldom
    counts = sum((play(draw(seed)) for seed in (*SEEDS, *trusting)), Counter())
    assert counts["kept draft tokens"] >= 30 and counts["calls"] >= 80
    assert counts["kept tokens of head"] >= 2 and counts["kept tokens of self"] >= 2
    assert min(counts[f"kept tokens of {drafter}"] for drafter in ("auto", "the cascade", "the prediction")) >= 2, (
        counts
    )
    assert min(counts[f"on {runner}"] for runner in ("stock", "modules", "cpu")) >= 10, counts
    assert counts["kept tokens through a trusted hook"]
    sharing = ("shared a start", "reused an earlier call's start", "asked for prefixes after a change")
    many_rows = ("had rows end apart", "batches scheduled", "batches padded")
    assert min(counts[name] for name in (*sharing, *many_rows)) >= 3, counts
