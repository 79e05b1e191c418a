"""The planner knows, before it has timed any, that a wider pass reads more experts."""

import pytest

from hf_specsample.engine.planning.costs import CostCurve
from hf_specsample.memory import memory_of
from hf_specsample.runners import compat

from ... import toys
from ...oracle import speculative

EXPERTS = dict(num_experts=64, num_experts_per_tok=4, moe_intermediate_size=16)


def test_the_share_of_a_tokens_weights_that_is_in_experts():
    routed, attention, router, norms = 4 * 3 * 32 * 16, 2 * 32 * 32 + 2 * 32 * 16, 64 * 32, 2 * 32 + 2 * 8
    share = routed / (routed + attention + router + norms + 32 / 2)
    assert compat.routing(toys.causal_lm("qwen3_moe", **EXPERTS)) == pytest.approx((share, 4 / 64))
    assert compat.routing(toys.causal_lm()) == ()


@pytest.mark.parametrize(("kind", "settings", "least", "most"), [("llama", {}, 1.0, 1.4), ("qwen3_moe", EXPERTS, 2, 4)])
def test_a_call_starts_from_the_cost_of_its_models_wider_passes(kind, settings, least, most):
    target, draft = toys.pair(kind, **settings)
    speculative(target, draft, config={}, **toys.prompts(), max_new_tokens=1)
    (known,) = memory_of(target).experience[draft].values()
    assert least < known.scoring.seconds(8) / known.scoring.seconds(1) < most


def test_measurements_outweigh_that():
    curve = CostCurve(0.6, 1 / 16)
    for tokens in (1, 8) * 10:
        curve.observe(tokens, 1.0)
    assert curve.seconds(8) < 1.2 * curve.seconds(1)
