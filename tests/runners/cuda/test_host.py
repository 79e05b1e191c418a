"""With graphs, the host's work in a round is small, and does not grow with the depth of the models."""

import pytest

from benchmarks import host


@pytest.mark.parametrize("way", ["no draft", "head", "draft"])
def test_a_sampled_round_has_at_most_a_hundred_operations_at_any_depth(way):
    counts = []
    for depths in ((2, 1), (4, 2)):
        target, calls = host.ways(depths)
        calls[way]["speculative_config"]["seed"] = 0
        counts.append(host.operations_a_round(target, 1, **calls[way], **host.SAMPLED))
    assert max(counts) <= 100 < host.operations_a_round(target, 1, graphs=False, **calls[way], **host.SAMPLED)
