import pytest
import torch
import transformers as tf

from hf_specsample import SpeculativeLogitsProcessor, SpeculativeSampler

from .. import families, toys
from ..oracle import GREEDY, plain


@torch.no_grad()
def own_loop(target, draft, sampler, ids, length):
    while ids.shape[1] < length:
        drafted, probs = ids, []
        for _ in range(min(3, length - ids.shape[1] - 1)):
            token, distribution = sampler.draw(drafted, draft(drafted).logits[:, -1])
            drafted, probs = torch.cat([drafted, token[:, None]], 1), [*probs, distribution]
        logits = target(drafted).logits[:, ids.shape[1] - 1 :]
        probs = torch.stack(probs, 1) if probs else logits[:, :0]
        tokens, counts = sampler.verify(ids, drafted[:, ids.shape[1] :], probs, logits)
        ids = torch.cat([ids, tokens[:, : counts.min()]], 1)
    return ids


@pytest.mark.parametrize("stateful", [[], [lambda ids, scores: scores + ids.shape[1] % 2 * scores]])
@pytest.mark.parametrize(("do_sample", "rule"), [(True, "coupled"), (False, "rejection"), (False, "block")])
def test_a_loop_of_ones_own_equals_plain_generate(do_sample, rule, stateful):
    (target, draft), ids = toys.pair(), toys.prompts(5, 5)["input_ids"]
    processors = tf.LogitsProcessorList([tf.RepetitionPenaltyLogitsProcessor(1.2), *stateful])
    expected = plain(target, 3, input_ids=ids, logits_processor=processors, do_sample=do_sample, top_k=0)
    sampler = SpeculativeSampler(processors, do_sample, rule, torch.Generator().manual_seed(3))
    assert torch.equal(own_loop(target, draft, sampler, ids, 25), expected)


@pytest.mark.parametrize("rule", ["rejection", "block"])
def test_the_first_token_follows_the_target_and_the_arguments_are_left_alone(rule):
    sampler = SpeculativeSampler(verification=rule, generator=torch.Generator().manual_seed(0))
    ids, logits = torch.zeros(20_000, 1, dtype=torch.long), torch.tensor([0.7, 0.2, 0.1]).log().repeat(20_000, 2, 1)
    token, probs = sampler.draw(ids, logits[:, 0].flip(1))
    before = logits.clone()
    tokens, counts = sampler.verify(ids, token[:, None], probs[:, None], logits)
    assert (tokens[:, 0].bincount() / 20_000).tolist() == pytest.approx([0.7, 0.2, 0.1], abs=0.01)
    assert (counts == 2).float().mean() == pytest.approx(0.4, abs=0.01)
    assert torch.equal(logits, before)


def test_mistakes_are_named():
    sampler, ids = SpeculativeSampler(), torch.zeros(1, 2, dtype=torch.long)
    with pytest.raises(ValueError, match="verification must be"):
        SpeculativeSampler(verification="fast")
    with pytest.raises(ValueError, match=r"draft_logits must be \[batch, vocab\]"):
        sampler.draw(ids, torch.zeros(1, 2, 5))
    with pytest.raises(ValueError, match="K \\+ 1"):
        sampler.verify(ids, ids, torch.ones(1, 2, 5), torch.ones(1, 2, 5))
    with pytest.raises(ValueError, match="target's width"):
        sampler.verify(ids, ids, torch.ones(1, 2, 4), torch.ones(1, 3, 5))
    with pytest.raises(RuntimeError, match="probability tensor"):
        sampler.verify(ids, ids, torch.ones(1, 2, 5) / 5, torch.full((1, 3, 5), torch.nan))


def test_the_logits_processor_serves_several_calls_and_counts_them_all():
    target, draft = toys.pair(noise=0)
    processor = SpeculativeLogitsProcessor(draft, SpeculativeSampler(do_sample=False))
    for length in (9, 4):
        expected = plain(target, **toys.prompts(length), **GREEDY)
        assert torch.equal(
            plain(target, logits_processor=[processor], do_sample=True, **toys.prompts(length)), expected
        )
    assert (processor.stats.drafted, processor.stats.accepted) == (40, 40)


@pytest.mark.parametrize("length", [4, 8, 20])
def test_an_abandoned_draft_leaves_no_noise_behind(length):
    sampler = SpeculativeSampler(verification="coupled", generator=torch.Generator().manual_seed(0))
    ids, logits = torch.zeros(1, 30, dtype=torch.long), torch.zeros(1, 5000)
    tokens = [int(sampler.draw(ids[:, :end], logits)[0]) for end in (9, length, length + 1)]
    assert len(set(tokens)) == 3


def test_the_logits_processor_refuses_a_draft_whose_encoder_it_cannot_feed():
    with pytest.raises(ValueError, match="decoder-only"):
        SpeculativeLogitsProcessor(families.bart())
