"""Cheap drafters guessing for the 4-bit copy, from end to end. test_tuned_law.py has the other two rules."""

import contextlib
import gc
import weakref
from unittest import mock

import pytest
import torch

import hf_specsample
from hf_specsample.drafters import own_copy
from hf_specsample.drafters.lookup import LookupDrafter
from hf_specsample.drafters.own_copy import SelfDrafter, made_copy
from hf_specsample.engine import drafting
from hf_specsample.engine.planning.cascade import NAME, Cascade

from ... import toys
from ...clocks import priced
from ...drafters.heads import toys as heads
from ...oracle import CACHE, GREEDY, SAMPLED, assert_same, both_modes, plain, speculative
from ...scenarios.drawing import FEW_TOKENS

pytest.importorskip("numba")
PRICES = dict(step=0.04, copy=0.2, column=0.01)


@pytest.fixture(autouse=True)
def close_copy(monkeypatch):
    monkeypatch.setattr(own_copy, "made_copy", lambda target: toys.as_copy(toys.perturbed(target, 0.004)))


def with_copy(kind="llama", noise=0.05, **settings):
    target, draft = toys.pair(kind, noise, **toys.WIDE | settings)
    made_copy(target)
    return target, draft


@contextlib.contextmanager
def checks():
    """For each pass of the copy, the guesses that it had and the tokens that it added."""
    seen, step = [], SelfDrafter._step

    def noting(drafter, reader, draft):
        before = draft.length
        step(drafter, reader, draft)
        seen.append((0 if draft.guesses is None else draft.guesses.shape[1], draft.length - before))

    with mock.patch.object(SelfDrafter, "_step", noting):
        yield seen


@both_modes
@pytest.mark.parametrize("lengths", [(7,), (7, 3)], ids=["single", "batch"])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [("llama", {}), ("mistral", dict(sliding_window=6)), ("gpt2", {})],
    ids=["cpu", "sliding", "modules"],
)
def test_a_named_draft_guesses_for_the_copy(kind, settings, lengths, mode):
    call = dict(toys.prompts(*lengths), **mode, max_new_tokens=60, seeds=[0])
    with checks() as seen, priced(**PRICES):
        stats = assert_same(*with_copy(kind, **settings), config=None, **call)
    assert stats.drafters[NAME] > stats.accepted / 3 and sum(stats.drafters.values()) == stats.accepted
    assert any(added == guesses + 1 > 2 for guesses, added in seen), "no run of guesses held"
    assert any(added <= guesses for guesses, added in seen), "no guess was corrected"


def test_it_takes_less_time_than_either_drafter_alone():
    def seconds(with_draft=True, **config):
        (target, draft), call = with_copy(noise=0.07), dict(toys.prompts(), **GREEDY, max_new_tokens=150)
        with priced(**PRICES):
            for _ in range(2):
                speculative(target, draft if with_draft else None, config=dict(lookup=False, **config), **call)
        stats = hf_specsample.last_stats(target)
        return stats.draft_seconds + stats.target_seconds

    assert seconds() < 0.93 * min(seconds(fast_kernels=False), seconds(False, draft="self"))


def test_a_copy_that_is_worse_than_the_draft_is_passed_over(monkeypatch):
    monkeypatch.setattr(own_copy, "made_copy", lambda target: toys.as_copy(toys.perturbed(target, 0.3)))
    with priced(**PRICES):
        stats = assert_same(*with_copy(noise=0.02), config=None, **toys.prompts(), **GREEDY, max_new_tokens=100)
    assert stats.drafters["the draft"] > 0.8 * stats.accepted and stats.tokens_per_round > 2.5


def test_the_draft_carries_on_from_the_copys_corrections():
    """Each of its guesses must be what it would write after the same tokens, read afresh."""
    (target, draft), guessed, fill = with_copy(noise=0.07), [], Cascade.fill

    def noting(cascade, round_draft, *arguments):
        fill(cascade, round_draft, *arguments)
        text = round_draft.texts[0].tokens.tolist()
        guessed.extend(
            (text, own.first, own.tokens[0].tolist()) for own in cascade.guesses if own.drafter == "the draft"
        )

    with mock.patch.object(Cascade, "fill", noting), priced(**PRICES):
        speculative(target, draft, config=dict(lookup=False), **toys.prompts(), **GREEDY, max_new_tokens=80)
    assert sum(first > 0 for _, first, _ in guessed) > 5
    for text, first, tokens in guessed:
        likeliest = draft(torch.tensor([text + tokens[:-1]])).logits[0, len(text) + first - 1 :].argmax(-1)
        assert likeliest.tolist() == tokens[first:]


def test_the_targets_cache_keeps_nothing_of_the_copys():
    (target, draft), call = with_copy(), dict(toys.prompts(), **GREEDY, max_new_tokens=50, return_dict_in_generate=True)
    with priced(**PRICES):
        actual = speculative(target, draft, config=None, **call)
    assert actual.speculative_stats.drafters[NAME]
    for ours, theirs in zip(actual[CACHE].layers, plain(target, **call)[CACHE].layers, strict=True):
        torch.testing.assert_close((ours.keys, ours.values), (theirs.keys, theirs.values), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("guesser", ["lookup", "head", "other tokenizer"])
def test_other_drafters_guess_too(guesser):
    (target, draft), config, ours = with_copy(), dict(lookup=guesser == "lookup", draft="auto"), {}
    if guesser == "head":
        target, draft = heads.llama(**toys.WIDE), heads.eagle3(layer=toys.WIDE | dict(head_dim=64))
        made_copy(target)
    if guesser == "other tokenizer":
        draft.resize_token_embeddings(toys.VOCAB)
        ours = dict(tokenizer=toys.tokenizer(), assistant_tokenizer=toys.tokenizer(reverse=True))
        order = torch.tensor([0, 1, 2, *range(toys.VOCAB - 1, 2, -1)])
        for table in (draft.get_input_embeddings(), draft.get_output_embeddings()):
            table.weight.data = table.weight.data[order]
    call = dict(toys.prompts(), **GREEDY, max_new_tokens=100, seeds=[0], only_ours=ours)
    call |= {} if ours else SAMPLED | FEW_TOKENS  # so that they are sometimes right
    with checks() as seen, priced(**PRICES | dict(step=0.005)):
        assert_same(target, None if guesser == "lookup" else draft, config=config, **call)
    assert sum(added > 1 for _, added in seen) >= 2


def test_rows_that_join_and_leave_share_one():
    (target, draft), prompts = with_copy(), [[5, 6, 7], [8, 9, 10, 11, 12], [13], [14, 15]]
    call = dict(GREEDY, max_new_tokens=40, eos_token_id=[20, 21])
    expected = [plain(target, input_ids=torch.tensor([ids]), **call)[0, len(ids) :].tolist() for ids in prompts]
    with priced(**PRICES):
        results = hf_specsample.generate_batch(
            target, prompts, assistant_model=draft, max_batch_size=2, progress_bar=False, **call
        )
    assert [result.generated_tokens for result in results.values()] == expected
    assert hf_specsample.last_stats(target).drafters[NAME] > 10


def test_the_models_are_freed_at_once_after_one():
    target, draft = with_copy()
    gc.disable()
    try:
        with priced(**PRICES):
            speculative(target, draft, config=None, **toys.prompts(), max_new_tokens=60)
        assert hf_specsample.last_stats(target).drafters[NAME]
        references = weakref.ref(target), weakref.ref(draft)
        del target, draft
        assert not any(reference() for reference in references)
    finally:
        gc.enable()


def test_a_sure_prediction_skips_the_copy():
    (target, draft), call = with_copy(), dict(toys.prompts(), **GREEDY, max_new_tokens=200)
    ours = dict(predicted_ids=plain(target, **call)[:, 7:])
    with priced(**PRICES):
        stats = assert_same(target, draft, config=None, only_ours=ours, **call)
    assert stats.drafters["the prediction"] > 0.8 * 200


def test_a_guesser_that_fails_leaves_the_copy_drafting(survived):
    (target, draft), passes = with_copy(), iter(range(12))
    draft.get_output_embeddings().register_forward_hook(lambda *_: [next(passes)].clear())
    with priced(**PRICES), pytest.warns(UserWarning, match="the draft failed"):
        stats = assert_same(
            target, draft, config=None, fallback="the draft", seeds=[0], max_new_tokens=100, **toys.prompts()
        )
    assert stats.tokens_per_round > 3


def test_a_standby_is_not_asked_beside_the_copy(monkeypatch):
    (target, draft), standby, make = with_copy(), LookupDrafter(is_standby=True), drafting.make_drafters
    standby.name, standby.propose = "the standby", mock.Mock()
    monkeypatch.setattr(drafting, "make_drafters", lambda *arguments: [*make(*arguments), standby])
    with priced(**PRICES):
        speculative(target, draft, config={}, max_new_tokens=120, **toys.prompts())
    assert NAME in hf_specsample.last_stats(target).drafters and not standby.propose.called
