"""Rows that advance at their own pace, and prompts that are read once, behind `generate`'s whole columns."""

import gc
import weakref

import pytest
import torch
import transformers as tf

import hf_specsample
from hf_specsample.engine import rows
from hf_specsample.runners import choice

from .. import families, toys
from ..oracle import CACHE, COUPLED, SAMPLED, Tape, assert_same, both_modes, plain, runner_of, speculative

ENDS = dict(eos_token_id=list(range(3, 8)), max_new_tokens=30)
UNDRAFTED = dict(COUPLED, draft_length=0)
on_a_store = pytest.mark.parametrize("runner", ["modules", "cpu"], indirect=True)


def lengths_of(replies):
    """Up to and with each one's end."""
    ends = torch.isin(replies, torch.tensor(ENDS["eos_token_id"]))
    return ((ends.cumsum(1) - ends.long()) == 0).sum(1).tolist()


def with_start(length, *lengths):
    """Left-padded prompts with a common start, and then so many tokens of their own."""
    start = toys.prompts(length, seed=9)["input_ids"][0].tolist()
    texts = [start + [60 + row] * own for row, own in enumerate(lengths)]
    return dict(toys.tokenizer().pad(dict(input_ids=texts), return_tensors="pt"))


@on_a_store
def test_a_batch_takes_fewer_rounds_than_in_lock_step(runner, sizes, monkeypatch):
    target, draft = toys.pair(noise=0.1, **sizes)
    inputs = toys.prompts(9, 3, 7, 12, 5, 8) | SAMPLED | dict(max_new_tokens=40, seeds=[0])
    ragged = assert_same(target, draft, **inputs)
    assert runner_of(target) == runner
    monkeypatch.setattr(choice, "BACK_ENDS", ())
    assert ragged.rounds < assert_same(target, draft, **inputs).rounds


@pytest.mark.parametrize("runner", ["cpu"], indirect=True)
@both_modes
def test_padding_and_finished_rows_are_not_computed(runner, sizes, mode):
    target, inputs = toys.causal_lm(**sizes), toys.prompts(30, 3, 11, 6) | mode | ENDS
    lengths = lengths_of(speculative(target, None, config=UNDRAFTED, **inputs)[:, 30:])
    stats = hf_specsample.last_stats(target)
    assert len(set(lengths)) > 1 and stats.total_tokens == sum(lengths)
    assert stats.scored_tokens == 50 + sum(lengths) - 4


@both_modes
def test_callbacks_and_the_generator_see_what_plain_generate_shows(runner, sizes, mode):
    target, draft = toys.pair(noise=0.1, **sizes)

    def witnessed(generate):
        tape, seen = Tape(), []

        def stops(ids, scores, **_):
            seen.append(ids.tolist())
            return ids[:, -1] % 23 == 11

        output = generate(**toys.prompts(9, 3, 7, 5), **mode, **ENDS, streamer=tape, stopping_criteria=[stops])
        return output.tolist(), tape.chunks, tape.ends, seen, torch.get_rng_state().tolist()

    expected = witnessed(lambda **kwargs: plain(target, **kwargs))
    assert witnessed(lambda **kwargs: speculative(target, draft, **kwargs)) == expected


@on_a_store
def test_a_row_waits_at_its_longest_lead(runner, sizes, monkeypatch):
    monkeypatch.setattr(rows, "LONGEST_LEAD", 2)
    target, draft = toys.pair(noise=0.2, **sizes)
    leads, commit = [], rows.Rows.commit
    monkeypatch.setattr(
        rows.Rows, "commit", lambda self: leads.extend(len(one.waiting) for one in self.replies) or commit(self)
    )
    assert_same(target, draft, **toys.prompts(9, 3, 7, 5), **SAMPLED, max_new_tokens=30, gains=False, seeds=[0])
    assert 2 < max(leads) <= 2 + COUPLED["draft_length"]


@on_a_store
@pytest.mark.parametrize("kind", [dict(kind="llama"), dict(kind="mistral", sliding_window=6)], ids=["full", "sliding"])
@pytest.mark.parametrize("ending", [ENDS, dict(max_new_tokens=90, stopping_criteria=[tf.MaxLengthCriteria(70)])])
@pytest.mark.filterwarnings("ignore")
def test_the_returned_cache_carries_on_as_plain_generates(runner, sizes, kind, ending):
    target, draft = toys.pair(noise=0.1, **kind, **sizes)
    inputs = toys.prompts(9, 3, 7, 5)

    def next_logits(output):
        ids = torch.cat([output.sequences, toys.prompts(2, 2, 2, 2)["input_ids"]], 1)
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, ids.shape[1] - 9), value=1)
        settings = dict(max_new_tokens=1, return_dict_in_generate=True, output_logits=True)
        return target.generate(ids, attention_mask=mask, **{CACHE: output[CACHE]}, **settings).logits

    arguments = inputs | SAMPLED | ending | dict(return_dict_in_generate=True)
    expected, actual = plain(target, **arguments), speculative(target, draft, **arguments)
    assert torch.equal(actual.sequences, expected.sequences)
    assert actual[CACHE].get_seq_length() == expected[CACHE].get_seq_length()
    torch.testing.assert_close(next_logits(actual), next_logits(expected), atol=2e-3, rtol=2e-3)


@on_a_store
def test_draft_tokens_after_a_rows_end_are_not_kept_as_its_padding(runner, sizes):
    target, draft = toys.pair(noise=0, **sizes)
    inputs = toys.prompts(9, 9) | dict(max_new_tokens=6, return_dict_in_generate=True)
    inputs["eos_token_id"] = int(plain(target, **inputs).sequences[0, 10])
    expected, actual = plain(target, **inputs), speculative(target, draft, **inputs)
    assert actual.sequences[0, -1] == 0 != actual.sequences[1, -1]
    torch.testing.assert_close(actual[CACHE].layers[1].keys, expected[CACHE].layers[1].keys, atol=1e-3, rtol=1e-3)


@on_a_store
def test_samples_of_one_prompt_read_it_once(runner, sizes):
    target, draft = toys.pair(**sizes)
    inputs = toys.prompts(40, 25) | SAMPLED | dict(num_return_sequences=3)
    assert assert_same(target, draft, **inputs).cached_tokens >= 2 * (39 + 24)
    speculative(target, draft, **inputs, max_new_tokens=1)
    assert hf_specsample.last_stats(target).scored_tokens < 2 * 40 + 10


@on_a_store
@pytest.mark.parametrize("kind", [dict(kind="llama"), dict(kind="mistral", sliding_window=6)], ids=["full", "sliding"])
def test_a_shared_start_is_read_once_whatever_its_padding(runner, sizes, kind):
    target, draft = toys.pair(**kind, **sizes)
    assert assert_same(target, draft, **with_start(30, 5, 1, 9), **SAMPLED).cached_tokens == 60


def test_a_recurrent_model_reads_each_prompt():
    target = families.decoder("lfm2")
    stats = assert_same(target, toys.perturbed(target), **with_start(30, 2, 2), gains=False)
    assert not stats.cached_tokens


@on_a_store
def test_a_model_changed_by_a_streamer_discards_what_rows_had_decided(runner, sizes):
    target, draft = toys.pair(noise=0.1, **sizes)
    weight = target.model.layers[0].mlp.down_proj.weight
    original = weight.detach().clone()

    class Meddler(Tape):
        def put(self, tokens):
            super().put(tokens)
            if len(self.chunks) in (1, 8):
                weight.copy_(original if len(self.chunks) == 1 else -original)

    with pytest.warns(UserWarning, match="changed the target"):
        inputs = toys.prompts(9, 3, 7, 5) | SAMPLED | ENDS
        assert_same(target, draft, **inputs, fresh=lambda: dict(streamer=Meddler()), fallback="changed the target")


def test_the_cache_is_freed_with_the_output(runner, sizes):
    """Not whenever the collector of cycles next runs, which knows nothing of a GPU's memory."""
    target, draft = toys.pair(**sizes)
    gc.disable()
    try:
        cache = weakref.ref(speculative(target, draft, **toys.prompts(9, 3), return_dict_in_generate=True)[CACHE])
        assert cache() is None
    finally:
        gc.enable()
