"""Gated delta-net layers in the KV store: rewinds, rings, copies, the caller's cache and the prefix cache."""

import functools

import pytest
import torch
import transformers as tf

import hf_specsample
from hf_specsample.runners.choice import on_cpu, on_modules
from hf_specsample.runners.cpu.runner import CpuRunner
from hf_specsample.runners.modules import ModulesRunner
from hf_specsample.runners.store import LOOK_BACK

from .. import toys
from ..kernels.samples import llama
from ..oracle import CACHE, COUPLED, SAMPLED, assert_same, plain, rewinds_every_cache, runner_of, speculative
from .cpu.test_ragged import Texts
from .test_prefixes import prompt, reused

pytestmark = [rewinds_every_cache, pytest.mark.parametrize("runner", ["cpu", "modules"])]


def texts_on(runner, rows, name="qwen3_5"):
    return Texts(llama(name), rows, on_cpu if runner == "cpu" else on_modules)


def options(runner, **others):
    return COUPLED | dict(fast_kernels=runner == "cpu") | others


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_next"])
@torch.no_grad()
def test_rows_go_back_to_any_token_of_a_draft_as_the_rings_turn(runner, name):
    texts = texts_on(runner, 3, name)
    texts.feed({0: 150, 1: 2, 2: 70}, logits=1)
    texts.rewind({0: 0, 1: 0, 2: 0})
    size = texts.store.recurrences[0].slots
    for turn in range(40):
        counts = {row: texts.random.randint(1, 9) for row in texts.random.sample(range(3), 2)}
        texts.feed(counts, checked=turn % 8 == 0)
        texts.rewind({row: texts.random.randrange(count + 1) for row, count in counts.items()})
    assert texts.store.recurrences[0].slots == size < 100
    texts.rewind({0: LOOK_BACK // 2})
    texts.feed({0: 100, 1: 1})  # a draft that outgrows the rings
    texts.rewind({0: 99})
    texts.feed({0: 2, 1: 2, 2: 2})


@torch.no_grad()
def test_a_prompt_in_several_pieces_and_a_rewind_too_far(runner):
    texts = texts_on(runner, 2)
    texts.feed({0: 1100, 1: 5}, logits=1)
    texts.rewind({0: LOOK_BACK + 1, 1: 1})
    texts.feed({0: 3, 1: 2})
    texts.rewind({0: 10})
    assert texts.rows[0].length == 0
    texts.texts[0].clear()
    texts.feed({0: 2, 1: 1})


@torch.no_grad()
def test_rows_join_with_a_shared_start_and_leave(runner):
    texts = texts_on(runner, 2)
    texts.feed({0: 90, 1: 7}, logits=1)
    for like in (texts.rows[0], texts.store.copy_of(texts.rows[0])):
        texts.rows.append(texts.store.add(like, 80))
        texts.texts.append(texts.texts[0][:80])
    texts.feed({2: 3, 0: 1, 3: 2})
    texts.store.drop(texts.rows[0])
    texts.rows[0], texts.texts[0] = texts.store.add(texts.rows[2], 20), []  # its state is past there
    texts.feed({0: 2, 1: 2, 2: 4, 3: 1})


@pytest.mark.parametrize("lengths", [(2,), (50, 9)], ids=str)
def test_the_callers_cache_is_plain_generates_and_goes_on(runner, lengths):
    target, inputs = llama("qwen3_5"), toys.prompts(*lengths)
    draft, (ours, theirs) = toys.perturbed(target, 0.02), (tf.DynamicCache(config=target.config) for _ in range(2))
    for _ in range(2):
        ids = plain(target, **inputs, **SAMPLED, **{CACHE: theirs})
        assert torch.equal(
            speculative(target, draft, config=options(runner), **inputs, **SAMPLED, **{CACHE: ours}), ids
        )
        assert runner_of(target) == runner and ours.get_seq_length() == theirs.get_seq_length()
        for name in ("conv_states", "recurrent_states"):
            torch.testing.assert_close(*(getattr(one.layers[0], name) for one in (ours, theirs)), atol=1e-4, rtol=1e-4)
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 60), value=1)
        inputs = dict(input_ids=torch.cat([ids, ids[:, -20:], ids[:, -20:]], 1), attention_mask=mask)


def test_the_prefix_cache_serves_the_next_turn_and_a_prompt_that_leaves_the_reply_out(runner):
    target, config, first = llama("qwen3_5"), options(runner, prefix_cache=True), prompt(start=80)
    draft = toys.perturbed(target, 0.02)
    assert reused(target, draft, first, config, max_new_tokens=60) == 0
    reply = plain(target, **first, max_new_tokens=60)[0, 80:].tolist()
    assert reused(target, draft, prompt(*reply, 5, 6, start=80), config) == 139
    assert reused(target, draft, prompt(reply[0] ^ 1, 6, start=80), config) == 80
    early = {name: value[:, :30] for name, value in first.items()}
    assert reused(target, draft, early, config) == 0 and runner_of(target) == runner


@pytest.mark.parametrize("name", ["qwen3_5", "gemma3"])
def test_a_start_that_layers_have_let_go_of_is_kept_once_a_second_prompt_shares_it(runner, name):
    target, config = llama(name), options(runner, prefix_cache=True)
    endings = [toys.prompts(330, seed=seed)["input_ids"][0].tolist() for seed in (1, 2, 3)]
    calls = [prompt(70 + index, *ending, start=60) for index, ending in enumerate(endings)]
    assert [reused(target, target, inputs, config, max_new_tokens=3) for inputs in calls] == [0, 0, 60]


def test_samples_share_their_prompt_and_many_prompts_share_passes(runner):
    target, config = llama("qwen3_5"), options(runner)
    stats = assert_same(target, target, config=config, **prompt(start=70), **SAMPLED, num_return_sequences=3)
    assert stats.cached_tokens == 2 * 69
    prompts = [toys.prompts(length, seed=length)["input_ids"] for length in (5, 70, 33, 2, 18)]
    prompts += [prompt(*range(first, first + 40), start=50)["input_ids"] for first in (3, 4, 5)]
    call = dict(assistant_model=toys.perturbed(target, 0.02), speculative_config=config, max_new_tokens=12)
    replies = hf_specsample.generate_batch(target, [ids[0].tolist() for ids in prompts], max_batch_size=3, **call)
    expected = [plain(target, input_ids=ids, max_new_tokens=12)[0, -12:].tolist() for ids in prompts]
    assert [reply.generated_tokens for reply in replies.values()] == expected and runner_of(target) == runner
    assert hf_specsample.last_stats(target).cached_tokens >= 50


@torch.no_grad()
def test_a_rejected_token_that_gives_nan_leaves_no_trace(runner):
    texts = texts_on(runner, 1)
    texts.feed({0: 40}, logits=1)
    texts.rewind({0: 0})
    table = texts.model.get_input_embeddings().weight
    saved = table.clone()
    table.fill_(torch.nan)
    texts.feed({0: 4}, checked=False)
    table.copy_(saved)
    texts.rewind({0: 4})
    texts.store.scrub()
    texts.feed({0: 3})


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3"])
@pytest.mark.parametrize("method", ["run", "keep"])
def test_an_interrupt_between_the_reader_and_its_runner_leaves_a_cache_that_goes_on(runner, name, method, monkeypatch):
    """After a pass has lengthened the rows, or before a rewind has shortened them."""
    target, inputs = llama(name), toys.prompts(9)
    draft, cache = toys.perturbed(target, 0.3), tf.DynamicCache(config=target.config)
    call = functools.partial(speculative, target, draft, config=options(runner), **inputs)
    expected = call(return_dict_in_generate=True, output_logits=True)
    kind = CpuRunner if runner == "cpu" else ModulesRunner
    own, calls = getattr(kind, method), []

    def interrupted(self, argument):
        calls.append(self.store)
        is_due = calls.count(calls[0]) == 4 and self.store is calls[0]
        if is_due and method == "keep":
            raise KeyboardInterrupt
        result = own(self, argument)
        if is_due:
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(kind, method, interrupted)
    with pytest.raises(KeyboardInterrupt):
        call(**{CACHE: cache})
    length = int(cache.get_seq_length())
    with torch.no_grad():
        logits = target(expected.sequences[:, length : length + 1], **{CACHE: cache}).logits[:, -1]
    torch.testing.assert_close(logits, expected.logits[length - 8], atol=1e-3, rtol=1e-3)
