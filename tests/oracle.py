"""Plain `generate` as the oracle for a speculative call."""

import pytest
import torch

import hf_specsample
from hf_specsample import compat

# A fixed length keeps drafting on: the clock would switch off a toy draft, which is as slow as its target.
COUPLED = dict(draft_length=4, verification="coupled")
GREEDY = dict(do_sample=False)
SAMPLED = dict(do_sample=True, temperature=0.9, top_p=0.95)
both_modes = pytest.mark.parametrize("mode", [GREEDY, SAMPLED], ids=["greedy", "sampled"])
REWINDS_EVERY_CACHE = compat.REWINDS_RECURRENT_STATE  # static rollback arrived in the same release
CACHE = compat.CACHE_KEYWORD


def plain(target, seed=0, **kwargs):
    torch.manual_seed(seed)
    return target.generate(**{"max_new_tokens": 20} | kwargs)


def speculative(target, draft, seed=0, config=COUPLED, **kwargs):
    torch.manual_seed(seed)
    kwargs = {"max_new_tokens": 20} | kwargs
    return hf_specsample.generate(target, assistant_model=draft, speculative_config=config, **kwargs)


def assert_same(target, draft, *, config=COUPLED, gains=True, fresh=dict, only_ours=None, seeds=(0, 1), **kwargs):
    """Equal tokens for each seed and, if `gains`, fewer passes. `fresh()` makes each call's stateful arguments."""
    tokens = rounds = 0
    for seed in seeds:
        expected = plain(target, seed, **kwargs, **fresh())
        actual = speculative(target, draft, seed, config, **kwargs, **fresh(), **only_ours or {})
        assert actual.tolist() == expected.tolist()
        stats = hf_specsample.last_stats(target)
        assert not gains or stats.fallback is None
        tokens, rounds = tokens + stats.new_tokens, rounds + stats.rounds
    assert not gains or rounds < 0.9 * tokens
    return stats


class Tape:
    """A streamer that keeps what it is given."""

    def __init__(self):
        self.chunks, self.origins, self.ends = [], [], 0

    def put(self, tokens):
        self.chunks.append(tokens.tolist())

    def put_origins(self, origins):
        self.origins.append(origins)

    def end(self):
        self.ends += 1
