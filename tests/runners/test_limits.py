"""Where a block must not go, and targets that cannot be scored in blocks at all."""

import pytest
import torch

import hf_specsample

from .. import toys
from ..oracle import (
    CACHE,
    GREEDY,
    REWINDS_EVERY_CACHE,
    SAMPLED,
    TRUSTING,
    Tape,
    assert_same,
    both_modes,
    plain,
    speculative,
)
from ..sweep.judging import FALLS_BACK, SPECULATES, judge


@pytest.mark.parametrize("prompt", [5, 15, 16])
def test_learned_positions_run_out_at_the_same_token(prompt):
    target, draft = toys.pair("gpt2", noise=0, max_position_embeddings=16)
    assert_same(target, draft, gains=False, max_new_tokens=17 - prompt, **toys.prompts(prompt), **SAMPLED)
    expected, actual = Tape(), Tape()
    with pytest.raises(IndexError):
        plain(target, streamer=expected, **toys.prompts(prompt))
    with pytest.raises(IndexError):
        speculative(target, draft, streamer=actual, **toys.prompts(prompt))
    assert actual.chunks == expected.chunks


LONG = dict(rope_type="longrope", short_factor=[1.0] * 4, long_factor=[4.0] * 4, original_max_position_embeddings=16)
PHI3 = None if REWINDS_EVERY_CACHE else "dropped its cache"  # as it does in older releases


@pytest.mark.parametrize("prompt", range(5, 10))
@pytest.mark.parametrize(
    ("kind", "settings", "fallback"),
    [
        ("llama", dict(max_position_embeddings=16, rope_parameters=dict(rope_type="dynamic", factor=4.0)), "dynamic"),
        ("llama", dict(max_position_embeddings=64, rope_parameters=LONG), None),
        ("phi3", dict(max_position_embeddings=64, original_max_position_embeddings=16, rope_parameters=LONG), PHI3),
    ],
    ids=["dynamic", "long", "phi3"],
)
def test_position_encodings_that_switch(kind, settings, fallback, prompt):
    kwargs = dict(return_dict_in_generate=True, output_logits=True, **toys.prompts(prompt), **GREEDY)
    expected = plain(toys.causal_lm(kind, **settings), **kwargs)
    actual = speculative(*toys.pair(kind, noise=0, **settings), fallback=fallback, **kwargs)
    torch.testing.assert_close(actual.logits, expected.logits, atol=1e-3, rtol=1e-3)
    assert actual.speculative_stats.accepted


def test_a_target_that_looks_ahead_is_found_out_and_warned_of_once(recwarn):
    target, draft = toys.pair()
    target.model.norm.register_forward_hook(lambda _, __, states: states + states.mean(1, keepdim=True))
    stats = assert_same(
        target, draft, config=TRUSTING, fallback="several tokens in one pass", **toys.prompts(), **SAMPLED
    )
    assert not stats.drafted
    assert [stats.fallback in str(warning.message) for warning in recwarn].count(True) == 1


def test_a_target_with_state_that_a_rewind_misses_is_found_out():
    def favour_the_count_of_tokens_read(_, __, kwargs, output):
        cache = output[CACHE]
        cache.count = getattr(cache, "count", 0) + kwargs["input_ids"].shape[1]
        output.logits += 9 * torch.eye(toys.VOCAB)[cache.count - output.logits.shape[1] : cache.count]

    target, draft = toys.pair()
    target.register_forward_hook(favour_the_count_of_tokens_read, with_kwargs=True)
    assert_same(target, draft, config=TRUSTING, fallback="is rewound", **toys.prompts(), **SAMPLED)


def test_a_target_with_dropout_switched_on_decodes_plainly():
    target, draft = toys.pair("gpt2")
    assert_same(target.train(), draft, fallback="training mode", **toys.prompts(), **SAMPLED)


def test_a_target_that_yields_nan_behaves_as_in_plain_generate():
    target, draft = toys.pair(noise=0)
    fourth = plain(target, **toys.prompts(), **GREEDY)[0, 10]
    target.get_input_embeddings().weight.data[fourth] = torch.nan
    assert_same(target, draft, fallback="NaN", **toys.prompts(), **GREEDY)
    tapes = Tape(), Tape()
    with pytest.raises(RuntimeError, match="probability tensor"):
        plain(target, streamer=tapes[0], do_sample=True, top_k=1, **toys.prompts())
    with pytest.raises(RuntimeError, match="probability tensor"):
        speculative(target, draft, streamer=tapes[1], do_sample=True, top_k=1, **toys.prompts())
    assert tapes[0].chunks == tapes[1].chunks


@both_modes
@pytest.mark.parametrize("setting", [{}, dict(cache_implementation="static")], ids=["dynamic", "static"])
def test_nan_from_a_rejected_draft_token_does_not_reach_the_output(setting, mode):
    (target, draft), bad = toys.pair(noise=0), toys.VOCAB - 1
    target.get_input_embeddings().weight.data[bad] = torch.nan
    steps = iter(range(10**6))
    draft.lm_head.register_forward_hook(
        lambda _, __, logits: logits.index_fill(2, torch.tensor([bad]), 99.0) if next(steps) % 4 == 3 else logits
    )
    ban = [lambda ids, scores: scores.index_fill(1, torch.tensor([bad]), -torch.inf)]
    fallback = "NaN" if REWINDS_EVERY_CACHE or not setting else "cannot be rewound"
    assert_same(target, draft, fallback=fallback, logits_processor=ban, **setting, **toys.prompts(), **mode)


@pytest.mark.parametrize(
    ("kind", "verdict"),
    [
        ("deepseek_v32", FALLS_BACK),  # sparse attention
        ("moshi", FALLS_BACK),  # a window that only its cache enforces
        ("recurrent_gemma", FALLS_BACK),  # state on its modules, which the self-check must not disturb
        ("gpt_neo", SPECULATES),  # but not with a static cache
        ("falcon_h1", SPECULATES if REWINDS_EVERY_CACHE else FALLS_BACK),  # it asks for one column of logits
    ],
)
def test_architectures_with_a_trap_equal_plain_generate(kind, verdict):
    assert judge(kind)[0] == verdict


@pytest.mark.parametrize("drafts", [dict(assistant_early_exit=1), dict(speculative_config=dict(lookup=True))])
def test_a_stretched_dynamic_rope_is_left_as_it_is(drafts):
    rope = dict(rope_type="dynamic", factor=4.0)
    ours, theirs = (toys.causal_lm(max_position_embeddings=16, rope_parameters=dict(rope)) for _ in range(2))
    kwargs = dict(max_new_tokens=14, return_dict_in_generate=True, output_logits=True, **toys.prompts(30))
    for model in (ours, theirs):
        model.generate(**kwargs)  # it stays stretched to the longest text so far
    actual = hf_specsample.generate(ours, **drafts, **kwargs)
    torch.testing.assert_close(actual.logits, theirs.generate(**kwargs).logits, rtol=0, atol=0)
    assert "dynamic RoPE" in actual.speculative_stats.fallback


def test_logits_kept_by_position():
    assert_same(*toys.pair(), fallback="logits_to_keep", logits_to_keep=torch.tensor([-1]), **toys.prompts(), **SAMPLED)
