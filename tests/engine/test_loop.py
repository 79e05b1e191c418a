"""Token for token as plain `generate`: batches, stopping, streaming and outputs."""

import functools

import pytest
import torch
import transformers as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import hf_specsample

from .. import families, toys
from ..clocks import priced
from ..oracle import CACHE, GREEDY, SAMPLED, Tape, assert_same, both_modes, plain, speculative

shared_pair = functools.cache(toys.pair)


@settings(derandomize=True, max_examples=120, deadline=None, database=None)
@given(
    lengths=st.lists(st.integers(1, 9), min_size=1, max_size=4),
    copies=st.integers(1, 2),
    draft_length=st.sampled_from([0, 1, 2, 5, 40, "auto"]),
    rule=st.sampled_from(["greedy rejection", "greedy block", "greedy coupled", "sampled coupled"]),
    lookup=st.booleans(),
    eos=st.none() | st.integers(4, 20).map(lambda end: list(range(3, end))),
    extra=st.sampled_from([{}, dict(repetition_penalty=1.3), dict(logits_processor=[lambda ids, scores: scores * 2])]),
    limit=st.integers(1, 16),
    noise=st.sampled_from([0, 0.05, 0.5]),
)
def test_any_call_equals_plain_generate(lengths, copies, draft_length, rule, lookup, eos, extra, limit, noise):
    (target, draft), (mode, rule) = shared_pair(noise=noise), rule.split()
    kwargs = dict(SAMPLED, num_return_sequences=copies) if mode == "sampled" else dict(GREEDY)
    kwargs |= dict(max_new_tokens=limit, eos_token_id=eos, **toys.prompts(*lengths), **extra)
    expected, actual = Tape(), Tape()
    ids, state = plain(target, streamer=expected, **kwargs), torch.get_rng_state()
    config = dict(draft_length=draft_length, verification=rule, lookup=lookup)
    with priced(jitter=0.3):
        assert torch.equal(speculative(target, draft, 0, config, streamer=actual, **kwargs), ids)
    assert torch.equal(torch.get_rng_state(), state)
    assert (actual.chunks, actual.ends) == (expected.chunks, 1)
    stats = hf_specsample.last_stats(target)
    assert stats.new_tokens == ids.shape[1] - max(lengths)
    assert sum(row.count("accepted") for row in actual.origins) == stats.accepted == sum(stats.accepted_by_position)
    assert stats.accepted <= stats.drafted


@pytest.mark.parametrize("rule", ["rejection", "block", "coupled"])
def test_a_perfect_draft_gives_a_bonus_token_every_round(rule):
    (target, draft), tape = toys.pair(noise=0), Tape()
    config = dict(draft_length=3, verification=rule)
    speculative(target, draft, 0, config, max_new_tokens=21, streamer=tape, **toys.prompts(), **SAMPLED)
    stats = hf_specsample.last_stats(target)
    assert (stats.rounds, stats.drafted, stats.accepted_by_position) == (6, 15, [5, 5, 5])
    assert tape.origins == [["bonus"], *[["accepted"], ["accepted"], ["accepted"], ["bonus"]] * 5]
    assert "21 tokens in 6 rounds" in str(stats) and stats.draft_seconds > 0 < stats.target_seconds


@pytest.mark.parametrize("rule", ["rejection", "block", "coupled"])
def test_rows_that_are_ahead_keep_their_tokens(rule):
    target, draft = toys.pair()
    kwargs = dict(max_new_tokens=50, **toys.prompts(*range(2, 10)), **SAMPLED)
    rounds = []
    for stateful in ([], [lambda ids, scores: scores]):
        speculative(target, draft, 0, dict(draft_length=4, verification=rule), logits_processor=stateful, **kwargs)
        rounds.append(hf_specsample.last_stats(target).rounds)
    assert rounds[0] < 0.75 * rounds[1]


@pytest.mark.parametrize("rule", ["rejection", "block"])
def test_finished_rows_are_padded(rule):
    kwargs = dict(max_new_tokens=40, eos_token_id=list(range(3, 12)), **toys.prompts(4, 4, 4, 4), **SAMPLED)
    new = speculative(*toys.pair(), 0, dict(draft_length=3, verification=rule), **kwargs)[:, 4:]
    after_end = ((new >= 3) & (new < 12)).cumsum(1)[:, :-1] > 0
    assert after_end.any() and not after_end[:, -1].all()
    assert not new[:, 1:][after_end].any()


@pytest.mark.parametrize("end", range(2, 8))
def test_a_stop_string_inside_a_round(end):
    (target, draft), tokenizer = shared_pair(noise=0), toys.tokenizer()
    kwargs = dict(suppress_tokens=[0, 1, 2, 3, 4], **toys.prompts(), **GREEDY)
    stop = tokenizer.decode(plain(target, max_new_tokens=end, **kwargs)[0, -2:])
    assert assert_same(target, draft, gains=False, stop_strings=stop, tokenizer=tokenizer, **kwargs).new_tokens <= end


def test_a_custom_criterion_sees_the_calls_of_plain_generate():
    (target, draft), calls = toys.pair(), []

    def criterion(ids, scores, **_):
        calls.append((ids.tolist(), len(scores)))
        return ids[:, -1] % 7 == 0

    kwargs = dict(return_dict_in_generate=True, output_scores=True, stopping_criteria=[criterion], max_new_tokens=40)
    plain(target, **kwargs, **toys.prompts(3, 6), **SAMPLED)
    expected, calls[:] = list(calls), []
    speculative(target, draft, **kwargs, **toys.prompts(3, 6), **SAMPLED)
    assert calls == expected


def test_max_time_stops_after_one_token():
    assert assert_same(*toys.pair(noise=0), gains=False, max_time=1e-9, **toys.prompts()).new_tokens == 1


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_an_exception_ends_the_stream_and_leaves_no_draft_token_in_the_cache(error):
    def fail(ids, scores):
        if ids.shape[1] == 14:
            raise error
        return scores

    target = families.decoder("mistral")
    cache, tape, draft = tf.DynamicCache(config=target.config), Tape(), toys.perturbed(target, 0).train()
    with pytest.raises(error):
        speculative(target, draft, logits_processor=[fail], streamer=tape, **{CACHE: cache}, **toys.prompts(7))
    assert (tape.ends, cache.get_seq_length()) == (1, 13)
    assert not any(layer.record_past for layer in cache.layers)
    assert all(module.training for module in draft.modules())


@pytest.mark.parametrize("options", [dict(config=dict(draft_length=-1)), dict(nonsense=1), dict(num_beams=2)])
def test_a_refused_call_ends_the_stream(options):
    tape = Tape()
    with pytest.raises(ValueError):
        speculative(*toys.pair(), streamer=tape, **options, **toys.prompts())
    assert tape.ends == 1


@both_modes
@pytest.mark.parametrize("make", [toys.causal_lm, families.t5, families.bart])
def test_every_output_equals_plain_generates(make, mode):
    target = make()
    target.set_attn_implementation("eager")
    flags = {f"output_{name}": True for name in ("scores", "logits", "hidden_states", "attentions")}
    kwargs = dict(return_dict_in_generate=True, eos_token_id=[7, 8], **flags, **toys.prompts(4, 7), **mode)
    expected, actual = plain(target, **kwargs), speculative(target, toys.perturbed(target, 0.01), **kwargs)
    assert type(actual) is type(expected) and list(actual) == list(expected)
    assert actual.speculative_stats.rounds < actual.speculative_stats.new_tokens
    for name in set(expected) - {CACHE}:
        torch.testing.assert_close(actual[name], expected[name], atol=1e-3, rtol=1e-3)
    scores = [
        target.compute_transition_scores(o.sequences, o.scores, normalize_logits=True) for o in (actual, expected)
    ]
    torch.testing.assert_close(*scores, atol=1e-3, rtol=1e-3)


@pytest.mark.hub
@both_modes
def test_gpt2_with_distilgpt2_equals_plain_generate(mode):
    target, draft, tokenizer = hf_specsample.load_pair("openai-community/gpt2", "distilbert/distilgpt2")
    inputs = tokenizer("The history of the bicycle begins", return_tensors="pt")
    assert_same(target, draft, pad_token_id=0, **inputs, **mode)
    with priced():
        assert_same(target, draft, config=None, seeds=[2], pad_token_id=0, **inputs, **mode)
