"""After any run of rounds a head guesses as after one fresh pass, and whatever it guesses, the text is the target's."""

import copy

import pytest
import torch
import transformers as tf

import hf_specsample
from hf_specsample.drafters.heads import dflash, eagle3, mtp
from hf_specsample.drafters.heads.base import CARRIED
from hf_specsample.runners import modules
from hf_specsample.runners.store import KVStore

from ... import families
from ...clocks import priced
from ...oracle import CACHE, GREEDY, SAMPLED, assert_same, plain
from ...runners.cpu.reading import Batch
from ...toys import VOCAB, prompts
from . import toys
from .watching import CLOSE, assert_fresh, run, steered

every_kind = pytest.mark.parametrize("kind", toys.PAIRS)
FEW = dict(
    suppress_tokens=toys.eagle3().target_ids()[3:].tolist()
    + list(set(range(VOCAB)) - set(toys.eagle3().target_ids().tolist()))
)


def watched(pair, inputs, tokens=12, config=None, **kwargs):
    """The output and the guesses of a call in which some are accepted and some are not."""
    text = plain(pair.target, **inputs, max_new_tokens=tokens)
    with steered(text, wrong_every=5) as guesses:
        output = run(pair, config, **inputs, max_new_tokens=tokens, return_dict_in_generate=True, **kwargs)
    assert output.sequences.tolist() == text.tolist()
    assert 0 < output.speculative_stats.accepted < output.speculative_stats.drafted
    return output, guesses


def next_turn(inputs, output):
    ids = torch.cat([output.sequences, prompts(*[4] * len(output.sequences), seed=1)["input_ids"]], 1)
    mask = inputs["attention_mask"]
    return dict(input_ids=ids, attention_mask=torch.nn.functional.pad(mask, (0, ids.shape[1] - mask.shape[1]), value=1))


@every_kind
def test_a_padded_batch_over_two_turns(kind, monkeypatch):
    monkeypatch.setattr(mtp, "COLUMNS_AT_ONCE", 5)
    if kind.startswith("eagle3"):  # its runner cuts up its backlog
        monkeypatch.setattr(modules, "_COLUMNS_AT_ONCE", 5)
    pair, inputs = toys.pair(kind), prompts(9, 5)
    first, guesses = watched(pair, inputs, prefill_chunk_size=4 if kind == "eagle3" else None)
    _, later = watched(pair, next_turn(inputs, first), **{CACHE: first[CACHE]})
    assert_fresh(pair, [*guesses[:2], *guesses[-2:], *later[2:4], *later[-2:]])


def two_turns(pair, inputs):
    first, guesses = watched(pair, inputs)
    return [logits for *_, logits in guesses + watched(pair, next_turn(inputs, first), **{CACHE: first[CACHE]})[1]]


@pytest.mark.parametrize("lengths", [(9,), (9, 5)], ids=["one", "padded"])
@pytest.mark.parametrize("kind", [kind for kind in toys.PAIRS if kind.startswith("mtp")])
def test_mtp_layers_guess_the_same_over_their_own_cache_as_over_the_store(kind, lengths, monkeypatch):
    pair, passes, run_layer = toys.pair(kind), [], mtp.OwnCacheRunner.run
    monkeypatch.setattr(mtp.OwnCacheRunner, "run", lambda *args: passes.append(None) or run_layer(*args))
    monkeypatch.setattr(mtp, "takes_masks", lambda _: True)
    expected = two_turns(pair, prompts(*lengths))
    assert not passes
    monkeypatch.setattr(mtp, "takes_masks", lambda _: False)
    torch.testing.assert_close(two_turns(pair, prompts(*lengths)), expected, **CLOSE)
    assert passes


@pytest.mark.parametrize("piece", [1, 5, 23])
def test_dflash_guesses_the_same_after_a_backlog_of_several_pieces(piece, monkeypatch):
    pair, inputs = toys.pair("dflash"), prompts(24, 9)
    expected = two_turns(pair, inputs)
    monkeypatch.setattr(dflash, "COLUMNS_AT_ONCE", piece)
    torch.testing.assert_close(two_turns(pair, inputs), expected, **CLOSE)


def test_dflash_reads_a_prompt_that_is_longer_than_a_pass_of_its_runner(monkeypatch):
    length = modules._COLUMNS_AT_ONCE + 30
    pair = toys.Pair(toys.llama(max_position_embeddings=2 * length), toys.dflash())
    in_pieces = watched(pair, prompts(length))[1]
    monkeypatch.setattr(dflash, "COLUMNS_AT_ONCE", 2 * length)
    monkeypatch.setattr(modules, "_COLUMNS_AT_ONCE", 2 * length)
    torch.testing.assert_close(in_pieces, watched(pair, prompts(length))[1], **CLOSE)


@pytest.mark.parametrize("kind", ["eagle3", "mtp-deep", "gemma4", "dflash"])
def test_a_later_turn_that_is_given_without_the_earlier_ids(kind):
    pair, inputs = toys.pair(kind), prompts(7)
    first, _ = watched(pair, inputs)
    inputs, held = next_turn(inputs, first), first.sequences.shape[1] - 1
    text = plain(pair.target, **inputs, max_new_tokens=6)
    with steered(text[:, held:]) as guesses:
        run(pair, **inputs | dict(input_ids=inputs["input_ids"][:, held:]), max_new_tokens=6, **{CACHE: first[CACHE]})
    assert_fresh(pair, [(torch.cat([text[:, :held], ids], 1), start + held, row) for ids, start, row in guesses[:2]])


@pytest.mark.parametrize("kind", ["eagle3", "mtp"])
def test_a_cache_that_the_user_has_cut_back(kind):
    pair, inputs = toys.pair(kind), prompts(7)
    first, _ = watched(pair, inputs)
    first[CACHE].crop(-8)
    _, guesses = watched(pair, next_turn(inputs, first), **{CACHE: first[CACHE]})
    assert_fresh(pair, guesses[:2])


@pytest.mark.parametrize("kind", ["eagle3", "mtp-deep", "gemma4", "dflash"])
def test_a_cache_that_the_head_has_not_seen_filled(kind):
    pair, inputs = toys.pair(kind), prompts(9, 5)
    first, _ = watched(pair, inputs)
    inputs = next_turn(inputs, first)
    second = plain(pair.target, **inputs, max_new_tokens=3, return_dict_in_generate=True, **{CACHE: first[CACHE]})
    copied = copy.deepcopy(second[CACHE])
    _, after_a_gap = watched(pair, next_turn(inputs, second), **{CACHE: second[CACHE]})
    _, from_a_copy = watched(pair, next_turn(inputs, second), **{CACHE: copied})
    torch.testing.assert_close(after_a_gap[-2:], from_a_copy[-2:])


@pytest.mark.parametrize("kind", ["eagle3", "mtp-deep", "gemma4", "dflash"])
def test_it_catches_up_on_rounds_that_lookup_drafted(kind):
    pair, inputs = toys.pair(kind), prompts(7)
    text = plain(pair.target, **inputs, max_new_tokens=30, **FEW)
    with steered(text, wrong_every=5) as guesses:
        output = run(pair, dict(lookup=True), **inputs, max_new_tokens=30, **FEW)
    assert output.tolist() == text.tolist()
    assert len(guesses) < hf_specsample.last_stats(pair.target).drafted
    assert_fresh(pair, guesses[-2:])


@pytest.mark.parametrize("kind", ["eagle3", "mtp"])
def test_a_prompt_of_embeddings(kind):
    pair, inputs = toys.pair(kind), prompts(7)
    text = plain(pair.target, **inputs, max_new_tokens=6)
    with steered(text[:, 7:]) as guesses:
        run(pair, inputs_embeds=pair.target.get_input_embeddings()(inputs["input_ids"]), max_new_tokens=6)
    assert_fresh(pair, [(torch.cat([text[:, :7], ids], 1), start + 7, row) for ids, start, row in guesses[:2]])


@pytest.mark.skipif(CACHE != "cache", reason="5.17 cannot rewind a static cache")
@pytest.mark.parametrize("kind", ["eagle3", "mtp"])
def test_a_static_cache(kind):
    pair = toys.pair(kind)
    assert_fresh(pair, watched(pair, prompts(7), cache_implementation="static")[1][-2:])


@every_kind
def test_sampled_text_is_plain_generates_at_a_fixed_and_a_tuned_length(kind):
    pair = toys.pair(kind)
    kwargs = dict(prompts(8, 5), **SAMPLED | dict(temperature=3.0), **FEW, seeds=(0,), gains=False)
    kwargs["only_ours"] = dict(use_mtp=pair.head is None)
    assert assert_same(pair.target, pair.head, **kwargs).accepted
    with priced():
        assert assert_same(pair.target, pair.head, config=dict(lookup=False), **kwargs).accepted


@pytest.mark.parametrize("kind", ["eagle3", "mtp", "gemma4", "dflash"])
def test_in_bfloat16_it_guesses_nearly_the_same(kind):
    pair, inputs = toys.pair(kind), prompts(7)
    head = pair.head and copy.deepcopy(pair.head).bfloat16()
    coarse = toys.Pair(copy.deepcopy(pair.target).bfloat16(), head)
    text = plain(pair.target, **inputs, max_new_tokens=6)
    logits = []
    for each in (pair, coarse, toys.Pair(coarse.target, pair.head)):
        with steered(text) as guesses:
            run(each, **inputs, max_new_tokens=6, suppress_tokens=list(set(range(VOCAB)) - {int(text[0, 7])}))
        logits.append(guesses[1][2].nan_to_num(neginf=0))
    assert all((other - logits[0]).norm() < 0.2 * logits[0].norm() for other in logits[1:])


def test_the_callers_hidden_states_are_plain_generates():
    pair, kwargs = toys.pair("eagle3"), dict(prompts(7), max_new_tokens=6, return_dict_in_generate=True)
    assert run(pair, **kwargs).hidden_states is None
    expected = plain(pair.target, **kwargs, output_hidden_states=True).hidden_states
    torch.testing.assert_close(run(pair, **kwargs, output_hidden_states=True).hidden_states, expected, **CLOSE)


def test_a_vision_language_target():
    target, _ = families.llava()
    assert assert_same(target, toys.eagle3(taps=(0, 1, 1)), gains=False, **families.picture(), **GREEDY).drafted


def test_an_adapted_target():
    assert assert_same(families.adapted(toys.llama()), toys.eagle3(), gains=False, **prompts(7)).drafted


def test_hooks_on_borrowed_layers_do_not_see_the_heads_passes():
    pair, seen = toys.Pair(toys.llama(), toys.dflash()), []
    with pair.target.lm_head.register_forward_hook(lambda *_: seen.append(1)):
        run(pair, dict(trust_hooks=True), **prompts(7), max_new_tokens=8)  # with the self-check's passes
        seen.clear()
        run(pair, dict(trust_hooks=True), **prompts(7), max_new_tokens=8)
    assert len(seen) == hf_specsample.last_stats(pair.target).rounds


@pytest.mark.parametrize("kind", ["eagle3", "eagle3-deep"])
@torch.no_grad()
def test_eagle3_steps_over_a_store_are_one_pass_over_a_growing_cache(kind):
    pair = toys.pair(kind)
    network = eagle3.Eagle3Network(pair.head, pair.target)
    ids, states = prompts(9)["input_ids"], torch.randn(1, 9, 32, generator=torch.Generator().manual_seed(0))
    batch = Batch(modules.ModulesRunner(network, KVStore((), 1), ids.device), 1)
    for end in (7, 8, 9):
        actual = batch.run(ids[:, :end], states=states[:, batch.length : end])
    normed, carried = pair.head(network.embeddings(ids), states, torch.arange(9)[None], None, tf.DynamicCache())
    torch.testing.assert_close((actual.logits, actual.states[CARRIED]), (network.logits(normed), carried), **CLOSE)


@pytest.mark.parametrize("kind", ["eagle3", "mtp", "gemma4", "dflash"])
@pytest.mark.filterwarnings("ignore:hf_specsample is not speculating")
def test_a_call_with_no_cache(kind):
    pair, kwargs = toys.pair(kind), dict(prompts(7, 4), max_new_tokens=6, use_cache=False)
    output = hf_specsample.generate(pair.target, speculative_config=dict(draft_length=2), **pair.arguments, **kwargs)
    assert torch.equal(output, plain(pair.target, **kwargs))
