"""A head that is almost never accepted says so."""

import warnings

import pytest

import hf_specsample

from ... import toys
from ...clocks import priced
from ...drafters.heads import toys as heads
from ...drafters.heads.watching import steered
from ...oracle import plain

MESSAGE = "the head is almost never accepted"


def warnings_of(target, draft, tokens, calls=1, **config):
    with warnings.catch_warnings(record=True) as caught, priced():
        warnings.simplefilter("always")
        for seed in range(calls):
            call = dict(
                toys.prompts(seed=seed), max_new_tokens=tokens, speculative_config=config | dict(fast_kernels=False)
            )  # no 4-bit copy
            hf_specsample.generate(target, assistant_model=draft, **call)
    assert hf_specsample.last_stats(target).fallback is None
    return [str(warning.message) for warning in caught if "never accepted" in str(warning.message)]


@pytest.mark.parametrize("length", [3, "auto"])
def test_one_warning_comes_after_enough_drafts(length):
    target, head = heads.llama(), heads.eagle3()
    assert not warnings_of(target, head, 20, draft_length=length)
    (message,) = warnings_of(target, head, 100, calls=8 if length == "auto" else 2, draft_length=length)
    assert MESSAGE in message and "another target" in message


def test_a_head_that_is_often_wrong_gets_none_even_at_a_long_length():
    target = heads.llama()
    with steered(plain(target, **toys.prompts(), max_new_tokens=120), wrong_every=2):
        assert not warnings_of(target, heads.eagle3(), 120, draft_length=20)
    stats = hf_specsample.last_stats(target)
    assert stats.rounds > 50 and stats.acceptance_rate < 0.06


def test_a_draft_that_is_no_head_gets_none():
    target = toys.causal_lm()
    assert not warnings_of(target, toys.causal_lm(seed=1), 100, draft_length=1)
    assert hf_specsample.last_stats(target).acceptance_rate < 0.05
