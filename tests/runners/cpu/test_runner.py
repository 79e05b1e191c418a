import copy
import functools

import pytest
import torch

from hf_specsample.kernels.workers import emitter
from hf_specsample.runners.base import Taps
from hf_specsample.runners.cpu import stand_ins
from hf_specsample.sampling.distance import distance

from ... import toys
from ...kernels.samples import DTYPES, VARIANTS, llama
from ...oracle import CACHE, GREEDY, SAMPLED, assert_same, plain, speculative
from .reading import RECORDED, Batch, cpu_runner, logits_of

VOCAB = 256  # so that the output layer is large enough for the kernels


@pytest.mark.parametrize("lengths", [(90,), (90, 81)], ids=["one row", "padded"])
@pytest.mark.parametrize("name", VARIANTS)
def test_it_agrees_with_the_modules(name, lengths, fused_passes):
    run = functools.partial(logits_of, llama(name), [70, 71, 76, 90], lengths=lengths)
    assert distance(run(), run(fast=False)) < 1e-4
    assert len(fused_passes) == 4


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@torch.no_grad()
def test_it_rounds_where_the_modules_round(dtype):
    """A first token attends to itself alone, so only the order of a product's sum can change its bits."""
    model, ids = llama("qwen3", num_hidden_layers=1).to(dtype), torch.arange(90)[:, None]
    expected, runner = model.model(input_ids=ids, position_ids=ids), cpu_runner(model, len(ids))
    runner.store.reserve(runner.store.rows, [91] * len(ids))
    for position, row in enumerate(runner.store.rows):  # so that the keys are rotated, with none before them
        row.length = position
    Batch(runner, len(ids)).run(ids)
    keys = runner.store.layers[0].keys[ids[:, 0], :, ids[:, 0]]
    assert (keys == expected[CACHE].layers[0].keys[:, :, 0]).float().mean() > 0.98
    states = Batch(cpu_runner(model, len(ids)), len(ids)).run(ids, taps=Taps((-1,))).states[-1]
    assert (states == expected.last_hidden_state).float().mean() > 0.85


def reply(target, draft, length, inputs, tokens=80):
    kwargs = dict(**inputs, **GREEDY, **RECORDED, max_new_tokens=tokens)
    output = speculative(target, draft, config=dict(draft_length=length), **kwargs)
    assert output.speculative_stats.runner == "cpu"
    return torch.stack(output.logits)


@pytest.mark.parametrize("name, lengths", [("llama", (7,)), ("qwen2", (40, 9))])
def test_a_reply_has_the_same_logits_whatever_the_draft_and_the_threads(name, lengths):
    target, inputs = llama(name, vocab_size=VOCAB).bfloat16(), toys.prompts(*lengths)
    torch.set_num_threads(1)
    expected = reply(target, None, 0, inputs)
    for threads, noise, length in [(1, 0.04, 7), (2, 0.01, 3), (1, 0, 70)]:
        torch.set_num_threads(threads)
        assert torch.equal(reply(target, toys.perturbed(target, noise), length, inputs), expected)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("lengths", [(7,), (40, 9), (90,)], ids=str)
def test_the_first_call_has_the_logits_of_later_ones(lengths, dtype):
    target = llama("qwen2", vocab_size=VOCAB).to(dtype)
    call = functools.partial(reply, target, copy.deepcopy(target), 3, tokens=12)
    first = call(toys.prompts(*lengths))
    call(toys.prompts(5, 20, seed=1))
    assert torch.equal(call(toys.prompts(*lengths)), first)


@pytest.mark.parametrize("name", ["llama", "qwen2"])
def test_generate_gives_plain_text(name, fused_passes):
    target = llama(name)
    stats = assert_same(target, toys.perturbed(target, 0.01), seeds=[0], **toys.prompts(3, 9), **SAMPLED)
    assert fused_passes and stats.runner == "cpu"


@pytest.mark.parametrize(("has_units", "lengths"), [(False, (90,)), (True, (90,)), (True, (90, 70))], ids=str)
@pytest.mark.parametrize("name", ["llama", "qwen2"])
def test_with_matrix_units_torch_reads_a_lone_long_prompt_and_the_runner_adopts_it(
    name, has_units, lengths, monkeypatch, fused_passes
):
    monkeypatch.setattr(stand_ins, "torch_has_matrix_units", lambda dtype: has_units)
    target, inputs = llama(name), toys.prompts(*lengths)
    expected = plain(target, **inputs, **GREEDY, **RECORDED)
    actual = speculative(target, None, config=dict(draft_length=0), **inputs, **GREEDY, **RECORDED)
    assert actual.speculative_stats.runner == "cpu"
    is_ours = sum(lengths) in [len(places) for _, _, places in fused_passes]
    assert is_ours == (not has_units or len(lengths) > 1)
    assert distance(torch.stack(actual.logits), torch.stack(expected.logits)) < 1e-4
    assert actual[CACHE].get_seq_length() == expected[CACHE].get_seq_length()
    drafted = reply(target, toys.perturbed(target, 0.01), 4, inputs, tokens=20)
    assert distance(drafted, torch.stack(expected.logits)) < 1e-4


def test_with_matrix_units_a_short_prompt_stays_on_the_runner(monkeypatch, fused_passes):
    monkeypatch.setattr(emitter, "HAS_BFLOAT16_MATRICES", True)
    target = llama(vocab_size=VOCAB).bfloat16()
    undrafted = [reply(target, None, 0, toys.prompts(length), tokens=12) for length in (60, 90)]
    assert {len(places) for _, _, places in fused_passes} & {60, 90} == {60}
    assert torch.equal(reply(target, toys.perturbed(target), 5, toys.prompts(90), tokens=12), undrafted[1])
