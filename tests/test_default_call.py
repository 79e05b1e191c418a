"""The README's call, all at once: bfloat16, a tuned length, the cpu runner, an int8 draft and a model used before."""

import copy

import pytest
import torch

import hf_specsample
from hf_specsample.engine.sampler import Sampler

from . import toys
from .clocks import priced
from .oracle import CACHE, both_modes

TOKENS = 40
RECORDED = dict(max_new_tokens=TOKENS, return_dict_in_generate=True, output_logits=True)
UNDRAFTED = dict(speculative_config=dict(draft_length=0, verification="coupled"))


@pytest.fixture(scope="module")
def used_pair(tmp_path_factory):
    """From `load_pair`, after calls of other kinds have left their copies, caches and measurements behind."""
    folders = [str(tmp_path_factory.mktemp(name)) for name in ("target", "draft")]
    for folder, model in zip(folders, toys.pair(noise=0.02, **toys.FUSED), strict=True):
        model.bfloat16().save_pretrained(folder)
        toys.tokenizer().save_pretrained(folder)
    target, draft, _ = hf_specsample.load_pair(*folders)
    assert target.dtype == draft.dtype == torch.bfloat16
    with priced():
        target.generate(**toys.prompts(9, 4, seed=1), assistant_model=draft, max_new_tokens=8, do_sample=True)
        target.generate(**toys.prompts(30, seed=2), max_new_tokens=2)
        target.generate(**toys.prompts(5, seed=3), assistant_model=draft, max_new_tokens=12)
    return target, draft


def call(target, **arguments):
    torch.manual_seed(0)
    # A toy's 4-bit copy is so often wrong that it pays alone only if it is cheap.
    with priced(jitter=0.2, copy=0.3 if "assistant_model" in arguments else None):
        return target.generate(**RECORDED | arguments)


def logits_of(output):
    return torch.stack(output.logits, 1)


def assert_one_text(drafted, undrafted, tokens_per_round=1.5):
    """Only the kernels give the same bits at every width of a pass."""
    stats = drafted.speculative_stats
    assert stats.fallback is None and stats.tokens_per_round > tokens_per_round
    assert stats.runner == undrafted.speculative_stats.runner == "cpu"
    assert 0 < stats.accepted < stats.drafted
    assert torch.equal(drafted.sequences, undrafted.sequences)
    assert torch.equal(logits_of(drafted), logits_of(undrafted))


@both_modes
@pytest.mark.parametrize("lengths", [(12,), (12, 7)], ids=["single", "padded"])
@pytest.mark.parametrize("kind", ["model", "self"])
def test_the_draft_saves_passes_and_changes_no_bit(used_pair, kind, lengths, mode):
    target, draft = used_pair
    inputs = toys.prompts(*lengths) | mode
    drafting = dict(assistant_model=draft) if kind == "model" else dict(speculative_config=dict(draft="self"))
    drafted = call(target, **inputs, **drafting)
    # Random weights make 15,000 tokens almost level, so 4 bits often pick another.
    assert_one_text(drafted, call(target, **inputs, **UNDRAFTED), 1.5 if kind == "model" else 1.1)


@both_modes
def test_so_does_a_model_that_is_only_enabled(used_pair, mode):
    target, inputs = hf_specsample.enable(copy.deepcopy(used_pair[0])), toys.prompts(12) | mode
    for _ in range(4):  # until they have repaid the 4-bit copy
        drafted = call(target, **inputs)
    assert drafted.speculative_stats.drafters["the 4-bit copy"]
    assert_one_text(drafted, call(target, **inputs, **UNDRAFTED), 1.1)


@both_modes
def test_so_does_a_prediction_with_a_wrong_part(used_pair, mode):
    target, inputs = used_pair[0], toys.prompts(12) | mode
    undrafted = call(target, **inputs, **UNDRAFTED)
    reply = undrafted.sequences[0, 12:].tolist()
    drafted = call(target, **inputs, speculative_config={}, predicted_ids=[*reply[:15], 3, 4, 5, *reply[20:]])
    assert drafted.speculative_stats.drafters["the prediction"] > TOKENS // 2
    assert_one_text(drafted, undrafted)


def test_so_does_a_draft_after_a_cached_prefix(used_pair):
    target, draft = used_pair
    first, second = toys.prompts(120), toys.prompts(120)
    second["input_ids"][:, 80:] = toys.prompts(40, seed=5)["input_ids"]
    drafting = dict(assistant_model=draft, speculative_config=dict(prefix_cache=True))
    call(target, **first, **drafting)
    drafted = call(target, **second, **drafting)
    assert drafted.speculative_stats.cached_tokens == 80
    assert_one_text(drafted, call(target, **second, **UNDRAFTED))


def test_the_draft_runs_as_its_int8_copy(used_pair, monkeypatch):
    target, draft = used_pair
    logits, draw = [], Sampler.draw

    def noted(sampler, part, guessed, *args):
        logits.append((part.texts(part.length)[0][1], guessed.clone()))
        return draw(sampler, part, guessed, *args)

    monkeypatch.setattr(Sampler, "draw", noted)
    call(target, **toys.prompts(12), assistant_model=draft, num_assistant_tokens=3)  # so that no other drafter draws
    ids, guessed = logits[0]
    with torch.no_grad():
        exact, own = (model(ids).logits[:, -1].float() for model in (copy.deepcopy(draft).float(), draft))
    assert 1.6 * (own - exact).norm() < (guessed - exact).norm() < 0.1 * exact.norm()  # 8 bits round more than 16


def test_the_logits_are_as_near_to_float32s_as_the_models_own(used_pair):
    target, draft = used_pair
    output = call(target, **toys.prompts(12), assistant_model=draft)
    exact = hf_specsample.disable(copy.deepcopy(target)).float()
    with torch.no_grad():
        expected, own = (model(output.sequences).logits[:, 11:-1].float() for model in (exact, target))
    assert (logits_of(output) - expected).norm() < 1.25 * (own - expected).norm()
    assert torch.equal(logits_of(output).argmax(-1), output.sequences[:, 12:])


def test_a_second_turn_on_the_returned_cache(used_pair):
    target, draft = used_pair

    def second_turn(**drafting):
        first = call(target, **toys.prompts(12), **drafting)
        ids = torch.cat([first.sequences, toys.prompts(5, seed=4)["input_ids"]], 1)
        return call(target, input_ids=ids, attention_mask=torch.ones_like(ids), **{CACHE: first[CACHE]}, **drafting)

    assert_one_text(second_turn(assistant_model=draft), second_turn(**UNDRAFTED))


def test_a_reply_stops_at_its_end_of_text(used_pair):
    target, draft = used_pair
    whole = call(target, **toys.prompts(12), **UNDRAFTED).sequences[0].tolist()
    end = whole.index(whole[12 + TOKENS // 2], 12)
    ended = call(target, **toys.prompts(12), assistant_model=draft, eos_token_id=whole[end])
    assert ended.sequences[0].tolist() == whole[: end + 1] and ended.speculative_stats.accepted
