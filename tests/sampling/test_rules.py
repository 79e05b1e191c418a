"""The joint law of whole sequences across rounds, by exact enumeration on toy models."""

import functools
import itertools
from collections import Counter

import pytest
import torch

from hf_specsample.sampling import rules

VOCAB, LENGTH = 3, 4


def toy(seed):
    @functools.cache
    def following(prefix):
        generator = torch.Generator().manual_seed(hash((seed, *prefix)) % 2**31)
        weights = torch.rand(VOCAB, generator=generator, dtype=torch.float64) ** 2
        weights[weights.argmin()] *= len(prefix) % 2  # every other step has an impossible token
        return weights / weights.sum()

    return following


TARGET, DRAFT = toy(1), toy(2)


def chance(model, prefix, tokens):
    return float(torch.stack([model(prefix + tokens[:at])[token] for at, token in enumerate(tokens)]).prod())


def drafts(prefix, length, stop):
    """Each possible draft and its probability. `stop(probability)` ends it after a token."""
    for token, probability in enumerate(DRAFT(prefix).tolist()):
        if probability and (length == 1 or stop(probability)):
            yield (token,), probability
        elif probability:
            yield from (((token, *rest), probability * p) for rest, p in drafts((*prefix, token), length - 1, stop))


def cells(tokens, draft, target):
    """Uniforms that stand for whole boxes in which no rule's outcome changes, and the boxes' volumes."""
    ratios = (target[0, :-1] / draft[0]).gather(1, tokens.T)[:, 0]
    thresholds = rules.block_thresholds(tokens, draft, target)[1][0]
    cuts = [sorted({0.0, 1.0, min(float(r), 1.0), float(h)}) for r, h in zip(ratios, thresholds, strict=True)]
    boxes = torch.tensor(list(itertools.product(*map(list, map(itertools.pairwise, cuts)))), dtype=torch.float64)
    return boxes.mean(2), boxes.diff(dim=2).prod(1)[:, 0]


def sequence_law(rule, length, stop=lambda _: False, discard=False):
    @functools.cache
    def law(prefix):
        if len(prefix) >= LENGTH:
            return {prefix[:LENGTH]: 1.0}
        outcomes = Counter()
        for drafted, probability in drafts(prefix, length, stop):
            if discard and len(drafted) > 1 and stop(float(DRAFT(prefix + drafted[:-1])[drafted[-1]])):
                drafted = drafted[:-1]
            tokens = torch.tensor([drafted])
            draft = torch.stack([DRAFT(prefix + drafted[:at]) for at in range(len(drafted))])[None]
            target = torch.stack([TARGET(prefix + drafted[:at]) for at in range(len(drafted) + 1)])[None]
            uniforms, volumes = cells(tokens, draft, target)
            batch = [part.expand(len(volumes), *part.shape[1:]) for part in (tokens, draft, target)]
            for kept, weights, volume in zip(*rule(*batch, uniforms), volumes.tolist(), strict=True):
                for token, share in enumerate((weights / weights.sum()).tolist()):
                    outcomes[(*prefix, *drafted[:kept], token)] += probability * volume * share
        total = Counter()
        for outcome, probability in outcomes.items():
            total.update({ending: probability * p for ending, p in law(outcome).items()} if probability else {})
        return total

    return law(())


def total_variation(law):
    endings = itertools.product(range(VOCAB), repeat=LENGTH)
    return sum(abs(law.get(ending, 0.0) - chance(TARGET, (), ending)) for ending in endings) / 2


@pytest.mark.parametrize("length", [1, 2, 3])
@pytest.mark.parametrize("rule", [rules.rejection, rules.block])
def test_whole_sequences_follow_the_target(rule, length):
    assert total_variation(sequence_law(rule, length)) < 1e-12


@pytest.mark.parametrize("rule", [rules.rejection, rules.block])
def test_stopping_after_an_unconfident_token_is_exact_and_discarding_it_is_not(rule):
    assert total_variation(sequence_law(rule, 3, stop=lambda p: p < 0.4)) < 1e-12
    assert total_variation(sequence_law(rule, 3, stop=lambda p: p < 0.4, discard=True)) > 1e-3


def resamples_from_the_target(tokens, draft, target, uniforms):
    kept, _ = rules.rejection(tokens, draft, target, uniforms)
    return kept, target[torch.arange(len(kept)), kept]


def block_with_the_ordinary_residual(tokens, draft, target, uniforms):
    kept, _ = rules.block(tokens, draft, target, uniforms)
    return kept, rules._residual(draft, target, kept, 1.0)


def verifies_against_another_draft(tokens, draft, target, uniforms):
    return rules.rejection(tokens, draft**2 / (draft**2).sum(-1, keepdim=True), target, uniforms)


@pytest.mark.parametrize(
    "wrong", [resamples_from_the_target, block_with_the_ordinary_residual, verifies_against_another_draft]
)
def test_wrong_rules_are_caught(wrong):
    assert total_variation(sequence_law(wrong, 2)) > 1e-4


@pytest.mark.parametrize(("rule", "expected"), [(rules.rejection, 10 / 9), (rules.block, 11 / 9)])
def test_tokens_kept_in_the_example_of_sun_et_al(rule, expected):
    target = torch.tensor([1 / 3, 2 / 3], dtype=torch.float64).expand(1, 3, 2)
    draft, mean = target.flip(2)[:, :2], 0.0
    for drafted in itertools.product(range(2), repeat=2):
        tokens = torch.tensor([drafted])
        for uniforms, volume in zip(*cells(tokens, draft, target), strict=True):
            mean += float(draft[0, 0, tokens[0]].prod() * volume * rule(tokens, draft, target, uniforms[None])[0])
    assert mean == pytest.approx(expected)


def test_a_residual_that_rounds_to_zero_falls_back_on_the_target():
    target = torch.tensor([[[0.25, 0.75], [0.5, 0.5]]])
    kept, weights = rules.rejection(torch.tensor([[0]]), target[:, :1] + 1e-3, target, torch.tensor([[0.999]]))
    assert (kept.tolist(), weights.tolist()) == ([0], [[0.25, 0.75]])
