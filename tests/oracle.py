"""Plain `generate` as the oracle for a speculative call."""

import contextlib
import re
from unittest import mock

import pytest
import torch

import hf_specsample
from hf_specsample.runners import compat

# A toy draft is as slow as its target, so a tuned length would switch it off: use a fixed one, or `clocks.priced`.
COUPLED = dict(draft_length=4, verification="coupled")
TRUSTING = dict(COUPLED, trust_hooks=True)
GREEDY = dict(do_sample=False)
SAMPLED = dict(do_sample=True, temperature=0.9, top_p=0.95)
both_modes = pytest.mark.parametrize("mode", [GREEDY, SAMPLED], ids=["greedy", "sampled"])
REWINDS_EVERY_CACHE = compat.REWINDS_RECURRENT_STATE  # static rollback arrived in the same release
rewinds_every_cache = pytest.mark.skipif(not REWINDS_EVERY_CACHE, reason="this transformers cannot rewind such a cache")
CACHE = compat.CACHE_KEYWORD
INEXACT = "the target gives other logits|later tokens"  # the self-check's verdicts


def plain(target, seed=0, **kwargs):
    torch.manual_seed(seed)
    return target.generate(**{"max_new_tokens": 20} | kwargs)


def assert_fallback(stats, expected):
    """`expected` is None, or a pattern to be found in the reason."""
    if expected is None:
        assert stats.fallback is None
    else:
        assert stats.fallback is not None and re.search(expected, stats.fallback), stats.fallback


def speculative(target, draft, seed=0, config=COUPLED, *, fallback=None, **kwargs):
    """A call that must speculate to its end, unless `fallback` says why it will not."""
    torch.manual_seed(seed)
    kwargs = {"max_new_tokens": 20} | kwargs
    output = hf_specsample.generate(target, assistant_model=draft, speculative_config=config, **kwargs)
    assert_fallback(hf_specsample.last_stats(target), fallback)
    return output


def assert_same(
    target, draft, *, config=COUPLED, fallback=None, gains=True, fresh=dict, only_ours=None, seeds=(0, 1), **kwargs
):
    """Equal tokens for each seed, with the `fallback` given. Returns the last call's stats.

    Without a fallback there must be fewer passes too, unless `gains` is False. `fresh()` makes each call's stateful
    arguments, and `only_ours` are those that plain `generate` does not get.
    """
    tokens = rounds = 0
    for seed in seeds:
        expected = plain(target, seed, **kwargs, **fresh())
        actual = speculative(target, draft, seed, config, fallback=fallback, **kwargs, **fresh(), **only_ours or {})
        assert actual.tolist() == expected.tolist()
        stats = hf_specsample.last_stats(target)
        tokens, rounds = tokens + stats.new_tokens, rounds + stats.rounds
    if gains and fallback is None:
        assert rounds < 0.9 * tokens
    return stats


@contextlib.contextmanager
def before_each_pass(model, watch):
    """`watch` is given the ids. Unlike a hook, it leaves the choice of a runner as it is."""
    embed, table = torch.embedding, model.get_input_embeddings()

    def watched(weight, ids, *args):
        if weight is table.weight:
            watch(ids)
        return embed(weight, ids, *args)

    with mock.patch.object(torch, "embedding", watched):
        yield


@contextlib.contextmanager
def passes(model):
    """The number of tokens in each pass of `model`. The cpu runner lays a batch's rows end to end."""
    widths = []
    with before_each_pass(model, lambda ids: widths.append(ids.shape[1])):
        yield widths


def runner_of(model):
    """The name alone of what ran its latest call."""
    return hf_specsample.last_stats(model).runner.partition(";")[0]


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
