"""Chi-square tests of whole sequences through `generate`, with broken samplers as controls."""

import itertools

import pytest
import torch
import transformers as tf
from scipy.stats import chisquare

import hf_specsample
from hf_specsample.engine.sampler import Sampler
from hf_specsample.plugin.checkpoints.named import named_draft
from hf_specsample.sampling.noise import Randomness

from .. import toys
from ..drafters.heads import toys as heads
from ..oracle import plain, speculative

PROMPT, LENGTH, TEMPERATURE = torch.tensor([[1, 2, 0, 1]]), 5, 0.8
ENDINGS = torch.tensor(list(itertools.product(range(3), repeat=LENGTH)))


@pytest.fixture(scope="module")
def pair():
    return toys.pair(noise=0.5, vocab_size=3, pad_token_id=None, initializer_range=0.15, num_hidden_layers=1)


def p_value(target, sequences):
    with torch.no_grad():
        logits = target(torch.cat([PROMPT.expand(len(ENDINGS), -1), ENDINGS], 1)).logits[:, -LENGTH - 1 : -1]
    law = (logits.double() / TEMPERATURE).softmax(-1).gather(2, ENDINGS[..., None]).prod(1)[:, 0]
    observed = (sequences[:, None, -LENGTH:] == ENDINGS).all(2).sum(0).double()
    order = law.argsort()
    bins = (law[order].cumsum(0) * 60).long().unique(return_inverse=True)[1]  # pools the rare endings
    observed, law = (torch.bincount(bins, values[order]) for values in (observed, law))
    return chisquare(observed, law / law.sum() * observed.sum()).pvalue


def sample(pair, rule, batch=1000, calls=12, lookup=False, **kwargs):
    kwargs |= dict(input_ids=PROMPT.repeat(batch, 1), max_new_tokens=LENGTH, do_sample=True, temperature=TEMPERATURE)
    config = dict(draft_length=2, verification=rule, lookup=lookup)
    sequences = torch.cat([speculative(*pair, seed, config, **kwargs) for seed in range(calls)])
    assert hf_specsample.last_stats(pair[0]).drafted
    return sequences


@pytest.mark.parametrize("rule", ["rejection", "block", "coupled"])
def test_rows_that_run_ahead_follow_the_target(pair, rule):
    assert p_value(pair[0], sample(pair, rule)) > 1e-3


@pytest.mark.parametrize("rule", ["rejection", "block"])
def test_small_batches_follow_the_target(pair, rule):
    """Here whole blocks are often committed, which in a large batch never happens."""
    assert p_value(pair[0], sample(pair, rule, batch=3, calls=400)) > 1e-3


@pytest.mark.parametrize("rule", ["rejection", "block"])
def test_copied_drafts_follow_the_target(pair, rule):
    assert p_value(pair[0], sample((pair[0], None), rule, lookup=True)) > 1e-3


@pytest.fixture(scope="module", params=["eagle3", "mtp", "gemma4", "dflash"])
def with_head(request):
    """A target and its head. EAGLE-3's vocabulary lacks one of the three tokens."""
    sizes = dict(vocab_size=3, pad_token_id=None, initializer_range=0.15)
    if request.param == "gemma4":
        return heads.gemma4(**sizes)
    if request.param == "mtp":
        target, _ = heads.with_mtp(**sizes)
        return target, named_draft("mtp", target)
    head = (
        heads.eagle3(layer=sizes, taps=(0, 1, 1))
        if request.param == "eagle3"
        else heads.dflash(**sizes, target_layer_ids=[0])
    )
    return toys.causal_lm(**sizes), head


@pytest.mark.parametrize("rule", ["rejection", "block"])
def test_a_head_follows_the_target(with_head, rule):
    assert p_value(with_head[0], sample(with_head, rule, calls=3)) > 1e-3
    stats = hf_specsample.last_stats(with_head[0])
    assert 0 < stats.accepted < stats.drafted


@pytest.mark.parametrize("with_head", ["gemma4"], indirect=True)
def test_a_head_that_drafts_its_best_token_as_if_sampled_is_caught(with_head, monkeypatch):
    honest = Sampler.draw

    def greedy(self, part, logits, graphs):
        probs = (logits / TEMPERATURE).softmax(-1)
        confidence, token = probs.max(-1, keepdim=True)
        return honest(self, part, logits, graphs)._replace(token=token, confidence=confidence, probs=probs)

    monkeypatch.setattr(Sampler, "draw", greedy)
    assert p_value(with_head[0], sample(with_head, "rejection", calls=3)) < 1e-6


def test_lazy_verification_follows_the_target(pair):
    assert p_value(pair[0], sample(pair, "rejection", logits_processor=[lambda ids, scores: scores])) > 1e-3


def test_the_logits_processor_follows_the_target(pair):
    sampler = hf_specsample.SpeculativeSampler([tf.TemperatureLogitsWarper(TEMPERATURE)])
    processor = hf_specsample.SpeculativeLogitsProcessor(pair[1], sampler)
    ids = plain(pair[0], input_ids=PROMPT.repeat(10_000, 1), max_new_tokens=LENGTH, logits_processor=[processor])
    assert p_value(pair[0], ids) > 1e-3
    assert processor.stats.drafted == 10_000 * LENGTH
    assert 0.3 < processor.stats.acceptance_rate < 0.95


@pytest.mark.parametrize(("rule", "method"), [("rejection", "exponential"), ("block", "uniform")])
def test_reused_random_numbers_are_caught(pair, monkeypatch, rule, method):
    honest, drawn = getattr(Randomness, method), {}

    def reused(self, shape, device):
        return drawn.setdefault((self, shape), honest(self, shape, device))

    monkeypatch.setattr(Randomness, method, reused)
    assert p_value(pair[0], sample(pair, rule)) < 1e-6


def test_verifying_against_another_distribution_is_caught(pair, monkeypatch):
    honest = Sampler.draw

    def sharpened(self, part, logits, graphs):
        return honest(self, part, logits, graphs)._replace(probs=(2 * logits).softmax(-1))

    monkeypatch.setattr(Sampler, "draw", sharpened)
    assert p_value(pair[0], sample(pair, "rejection")) < 1e-6
