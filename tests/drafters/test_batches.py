"""Every kind of drafter where rows advance unevenly, join late, or begin with what an earlier call has read."""

import pytest
import torch

import hf_specsample
from hf_specsample import last_stats
from hf_specsample.memory import memory_of

from .. import toys
from ..oracle import COUPLED, GREEDY, assert_fallback, plain
from .heads import toys as heads
from .heads.test_rounds import FEW
from .heads.watching import assert_fresh, fresh_guess, run, steered
from .own_copy.helpers import SELF, llama
from .test_other_tokenizer import reversed_ids

NEW = 24
every_head = pytest.mark.parametrize("kind", heads.PAIRS)
every_drafter = pytest.mark.parametrize("kind", [*heads.PAIRS, "model", "self", "another tokenizer"])


def drafting(kind):
    """A target, our arguments for it, those that plain `generate` gets too, and the least acceptance to expect."""
    shared = dict(GREEDY, max_new_tokens=NEW)
    if kind in heads.PAIRS:  # a random head is right only by chance, so few tokens are allowed
        pair = heads.pair(kind)
        return pair.target, dict(pair.arguments, speculative_config=dict(draft_length=2)), shared | FEW, 0.02
    if kind == "self":
        return llama(), dict(speculative_config=SELF), shared, 0.3
    target, draft = toys.pair(noise=0.03)
    ours = dict(assistant_model=draft, speculative_config=COUPLED)
    if kind == "another tokenizer":
        for weight in (draft.lm_head.weight, draft.model.embed_tokens.weight):
            weight.data[3:] = weight.data[3:].flip(0)
        ours |= dict(tokenizer=toys.tokenizer(), assistant_tokenizer=reversed_ids(toys.tokenizer()))
    return target, ours, shared | dict(suppress_tokens=[0, 1, 2]), 0.3


def assert_accepts(target, least):
    stats = last_stats(target)
    assert_fallback(stats, None)
    assert stats.acceptance_rate > least
    return stats


def assert_nearly_fresh(pair, guesses):
    """Where a text branches off, the last of what the head has copied was made with the other text's next token."""
    for ids, start, logits in guesses:
        actual, expected = (one.nan_to_num(neginf=0) for one in (logits, fresh_guess(pair, ids[0], start)))
        assert (actual - expected).norm() < 0.15 * expected.norm()


def random_ids(length, seed):
    return toys.prompts(length, seed=seed)["input_ids"][0].tolist()


def many_prompts():
    """Some begin alike, for long enough to be read only once."""
    start = random_ids(60, 0)
    return [start + random_ids(5, 1), random_ids(3, 2), start + random_ids(2, 3), random_ids(9, 4), start]


def alone(target, ids, **kwargs):
    return plain(target, input_ids=torch.tensor([ids]), attention_mask=torch.ones(1, len(ids), dtype=int), **kwargs)[0]


def replies(target, prompts, rows=3, **kwargs):
    """Each after its prompt."""
    results = hf_specsample.generate_batch(target, prompts, max_batch_size=rows, progress_bar=False, **kwargs)
    return [result.prompt_ids + result.generated_tokens for result in results.values()]


@every_drafter
def test_a_padded_batch(kind):
    (target, ours, shared, least), inputs = drafting(kind), toys.prompts(9, 3, 14, 6)
    assert torch.equal(hf_specsample.generate(target, **inputs, **ours, **shared), plain(target, **inputs, **shared))
    assert assert_accepts(target, least).acceptance_rate < 1


@every_drafter
def test_more_prompts_than_rows(kind):
    (target, ours, shared, least), prompts = drafting(kind), many_prompts()
    assert replies(target, prompts, **ours, **shared) == [alone(target, ids, **shared).tolist() for ids in prompts]
    assert_accepts(target, least)


@every_drafter
@pytest.mark.parametrize("kept", [None, 25], ids=["goes on", "branches off"])
def test_a_second_call_with_the_prefix_cache(kind, kept):
    target, ours, shared, least = drafting(kind)
    ours["speculative_config"] = ours["speculative_config"] | dict(prefix_cache=True)
    first = hf_specsample.generate(target, **toys.prompts(20, seed=kept or 0), **ours, **shared)
    ids = torch.cat([first[:, :kept], toys.prompts(4, seed=1)["input_ids"]], 1)
    actual = hf_specsample.generate(target, ids, attention_mask=torch.ones_like(ids), **ours, **shared)
    assert torch.equal(actual[0], alone(target, ids[0].tolist(), **shared))
    stats = assert_accepts(target, least)
    assert stats.cached_tokens >= 25 or stats.runner.startswith("stock")


@every_head
def test_a_head_guesses_for_each_row_of_an_uneven_batch_as_for_that_row_alone(kind):
    pair, inputs = heads.pair(kind), toys.prompts(9, 3, 7)
    text = plain(pair.target, **inputs, max_new_tokens=12)
    with steered(text, wrong_every=5) as guesses:
        assert torch.equal(run(pair, **inputs, max_new_tokens=12), text)
    assert_accepts(pair.target, 0.3)
    assert_fresh(pair, guesses[::5])


@every_head
@pytest.mark.parametrize("rows", [1, 3])
def test_a_head_guesses_for_each_of_many_prompts_as_for_that_one_alone(kind, rows):
    pair, prompts = heads.pair(kind), many_prompts()
    texts = [alone(pair.target, ids, max_new_tokens=8) for ids in prompts]
    with steered(texts[::-1], wrong_every=5) as guesses:
        config = dict(draft_length=3)
        actual = replies(pair.target, prompts, rows, **pair.arguments, speculative_config=config, max_new_tokens=8)
    assert actual == [text.tolist() for text in texts]
    assert_accepts(pair.target, 0.3)
    assert_nearly_fresh(pair, guesses[::5])


@every_head
@pytest.mark.parametrize("kept", [None, 25], ids=["goes on", "branches off"])
def test_a_head_guesses_after_a_cached_prefix_as_after_reading_it(kind, kept):
    pair, config, inputs = heads.pair(kind), dict(prefix_cache=True), toys.prompts(20, seed=2 + (kept or 0))
    for _ in range(2):
        text = plain(pair.target, **inputs, max_new_tokens=12)
        with steered(text, wrong_every=5) as guesses:
            assert torch.equal(run(pair, config, **inputs, max_new_tokens=12), text)
        assert_accepts(pair.target, 0.3)
        (assert_nearly_fresh if kept else assert_fresh)(pair, [guesses[0], guesses[-1]])
        ids = torch.cat([text[:, :kept], toys.prompts(4, seed=int(text.sum()))["input_ids"]], 1)
        inputs = dict(input_ids=ids, attention_mask=torch.ones_like(ids))


def test_a_gemma4_assistant_sees_its_whole_window_in_the_targets_store():
    pair, inputs = heads.Pair(*heads.gemma4(sliding_window=6)), toys.prompts(12, 9)
    with steered(plain(pair.target, **inputs, max_new_tokens=12), wrong_every=5) as guesses:
        run(pair, **inputs, max_new_tokens=12)
    assert_fresh(pair, guesses[::3])


@pytest.mark.parametrize("kind", ["eagle3", "mtp-deep", "gemma4", "dflash"])
@pytest.mark.parametrize("runner", ["stock"], indirect=True)
def test_a_head_guesses_alike_for_a_batch_in_lock_step(kind, runner):
    pair, inputs = heads.PAIRS[kind](), toys.prompts(9, 3)
    text = plain(pair.target, **inputs, max_new_tokens=12)
    with steered(text, wrong_every=5) as guesses:
        assert torch.equal(run(pair, **inputs, max_new_tokens=12), text)
    assert assert_accepts(pair.target, 0.3).runner.startswith(runner)
    assert_fresh(pair, guesses[::5])


def test_an_int8_head_guesses_for_each_of_many_prompts_as_for_that_one_alone():
    sizes = dict(toys.WIDE, vocab_size=600, head_dim=64)
    pair, prompts = heads.Pair(heads.llama(**sizes), heads.eagle3(layer=sizes)), many_prompts()[:4]
    texts = [alone(pair.target, ids, max_new_tokens=8) for ids in prompts]
    with steered(texts, wrong_every=5) as guesses:
        config = dict(draft_length=3)
        actual = replies(pair.target, prompts, **pair.arguments, speculative_config=config, max_new_tokens=8)
    assert actual == [text.tolist() for text in texts] and 8 in memory_of(pair.head).copies
    assert assert_accepts(pair.target, 0.3).runner == "cpu"
    assert_nearly_fresh(pair, guesses[::5])


def test_a_gemma4_assistant_after_a_row_has_ended_with_its_first_token():
    pair, inputs = heads.pair("gemma4"), toys.prompts(9, 7, seed=1) | dict(max_new_tokens=8, prefill_chunk_size=4)
    inputs["eos_token_id"], other = plain(pair.target, **inputs)[:, 9].tolist()
    assert other != inputs["eos_token_id"]
    with steered(text := plain(pair.target, **inputs)) as guesses:
        assert torch.equal(run(pair, **inputs), text)
    assert_fresh(pair, guesses[:2])
