"""The default path from end to end: a tuned length, with rounds that draft and rounds that do not."""

import itertools

import pytest
import torch

import hf_specsample

from .. import families, toys
from ..clocks import priced
from ..oracle import REWINDS_EVERY_CACHE, SAMPLED, assert_same, both_modes, passes, plain, speculative

BATCHES = pytest.mark.parametrize("lengths", [(7,), (3, 9, 6)], ids=["single", "batch"])
KINDS = ["llama", "gemma3_text", "lfm2", *(["qwen3_5_text", "mamba"] if REWINDS_EVERY_CACHE else [])]


@BATCHES
@pytest.mark.parametrize("kind", KINDS)
def test_drafting_stops_and_starts_within_a_call_and_every_logit_is_plains(kind, lengths):
    target = families.decoder(kind)
    draft = toys.perturbed(target, 0.03)
    call = dict(
        max_new_tokens=40, return_dict_in_generate=True, output_logits=True, **toys.prompts(*lengths), **SAMPLED
    )
    expected, state = plain(target, **call), torch.get_rng_state()
    with passes(target) as widths, priced(step=0.6, column=0.15, jitter=0.4):
        actual = speculative(target, draft, 0, None, **call)
    assert torch.equal(actual.sequences, expected.sequences) and torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(actual.logits, expected.logits, atol=1e-3, rtol=1e-3)
    drafts = [width > 1 for width in widths[1 - actual.speculative_stats.rounds :]]
    assert {(True, False), (False, True)} <= set(itertools.pairwise(drafts))


@BATCHES
@both_modes
def test_a_cheap_draft_saves_passes(lengths, mode):
    with priced():
        stats = assert_same(*toys.pair(noise=0.01), config=None, max_new_tokens=40, **toys.prompts(*lengths), **mode)
    assert stats.tokens_per_round > 2 and stats.verification == "coupled"


@BATCHES
def test_a_dear_draft_is_switched_off(lengths):
    call = dict(config=dict(lookup=False), seeds=[0], max_new_tokens=40, **toys.prompts(*lengths), **SAMPLED)
    with priced(step=1.5):
        assert assert_same(*toys.pair(noise=0.01), gains=False, **call).rounds > 30


@BATCHES
def test_toys_wide_enough_for_the_kernels_and_a_fused_draft(lengths):
    target, draft = toys.pair(noise=0.01, **toys.FUSED)
    with priced():
        assert_same(target, draft, config=None, seeds=[0], max_new_tokens=30, **toys.prompts(*lengths), **SAMPLED)
    assert hf_specsample.last_stats(target).accepted > 5
