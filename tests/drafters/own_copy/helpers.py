from hf_specsample.memory import memory_of

from ... import toys
from ...oracle import COUPLED, assert_same

SELF = COUPLED | dict(draft="self")
SMALL = dict(hidden_size=128, intermediate_size=512, initializer_range=0.1)  # the least that all kernels take


def llama(**settings):
    return toys.causal_lm(**SMALL | settings)


def assert_drafts(target, config=SELF, **kwargs):
    """Plain `generate`'s tokens, in well under as many passes."""
    stats = assert_same(target, None, config=config, **{"seeds": (0,)} | kwargs)
    assert stats.tokens_per_round > 1.5
    return stats


def copy_of(model):
    return memory_of(model).copies.get(4)
