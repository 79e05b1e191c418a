"""`generate_batch`, against plain `generate` on one prompt at a time."""

import gc
import types

import peft
import pytest
import torch
import transformers as tf

import hf_specsample
from hf_specsample.engine import scheduler
from hf_specsample.engine.rows import Rows
from hf_specsample.plugin import jobs
from hf_specsample.plugin.batches import Answers
from hf_specsample.runners.store import KVStore

from .. import families, toys
from ..clocks import priced
from ..kernels import samples
from ..oracle import CACHE, COUPLED, Tape, before_each_pass, both_modes, runner_of

ENDS = dict(eos_token_id=list(range(3, 12)), max_new_tokens=16)
PROBLEM = "a prompt has no reply"


def prompts(*lengths):
    return [toys.prompts(length, seed=seed)["input_ids"][0].tolist() for seed, length in enumerate(lengths)]


def results(target, inputs, draft=None, config=COUPLED, **kwargs):
    config = config if draft is not None else config | dict(lookup=True)
    kwargs |= dict(assistant_model=draft, speculative_config=config, progress_bar=False)
    return list(hf_specsample.generate_batch(target, inputs, **kwargs).values())


def replies(*args, **kwargs):
    return [result.error or result.generated_tokens for result in results(*args, **kwargs)]


def alone(target, inputs, **kwargs):
    rows = [torch.tensor([ids]) for ids in inputs]
    outputs = [target.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **kwargs) for ids in rows]
    return [output[0, len(ids) :].tolist() for output, ids in zip(outputs, inputs, strict=True)]


def shapes_of_passes(target, *args, **kwargs):
    """In a second call, which has no self-check."""
    shapes = []
    replies(target, *args, **kwargs)
    with before_each_pass(target, lambda ids: shapes.append(tuple(ids.shape))):
        replies(target, *args, **kwargs)
    return shapes


@pytest.mark.parametrize("settings", [{}, dict(repetition_penalty=1.3, min_new_tokens=3), dict(guidance_scale=1.3)])
def test_each_reply_is_that_of_its_prompt_alone(runner, sizes, settings):
    target, draft = toys.pair(**sizes)
    inputs = prompts(9, 1, 30, 4, 17, 4)
    given = results(target, inputs, draft, max_batch_size=3, **ENDS, **settings)
    expected = alone(target, inputs, **ENDS, **settings)
    assert [result.generated_tokens for result in given] == expected and len(set(map(len, expected))) > 2
    assert [result.prompt_ids for result in given] == inputs
    stats = hf_specsample.last_stats(target)
    assert runner_of(target) == runner and stats.accepted and stats.total_tokens == sum(map(len, expected))


@pytest.mark.parametrize("config", [COUPLED, dict(draft_length=3), {}], ids=["coupled", "fixed", "tuned"])
def test_a_sampled_reply_depends_only_on_the_seed_and_its_place(runner, sizes, config):
    target, draft = toys.pair(**sizes)
    inputs = prompts(9, 3, 20, 6)

    def sampled(inputs, seed=1, **kwargs):
        torch.manual_seed(seed)
        with priced():
            return replies(target, inputs, draft, config, do_sample=True, **ENDS, **kwargs)

    expected = sampled(inputs)
    assert sampled(inputs, max_batch_size=1) == sampled(inputs, max_batch_size=3) == expected
    assert sampled([[7] * 40, inputs[1], [8], inputs[3], [9]])[1:4:2] == expected[1::2]
    assert sampled(inputs, seed=2) != expected


def test_a_private_seed_leaves_the_global_generator_alone():
    target, draft = toys.pair()
    state, arguments = torch.get_rng_state(), (target, prompts(5, 8), draft, COUPLED | dict(seed=3))
    assert replies(*arguments, do_sample=True, **ENDS) == replies(*arguments, do_sample=True, **ENDS)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("is_saved", [False, True])
def test_samples_of_one_prompt_differ_and_read_it_once(is_saved):
    target, draft = toys.pair()
    settings = dict(do_sample=True, num_return_sequences=3)
    target.generation_config.update(**settings if is_saved else {})
    inputs = prompts(40, 30)
    given = results(target, inputs, draft, max_new_tokens=8, **{} if is_saved else settings)
    assert [result.prompt_ids for result in given] == [inputs[0]] * 3 + [inputs[1]] * 3
    assert len({tuple(result.generated_tokens) for result in given}) == 6
    assert hf_specsample.last_stats(target).cached_tokens >= 2 * (39 + 29)


@pytest.mark.parametrize("prefix_cache", [None, False])
def test_a_shared_start_outlives_its_row_but_not_the_call(prefix_cache):
    target, draft = toys.pair()
    inputs = [[*prompts(30)[0], last, 5] for last in (70, 71, 72)]
    for _ in range(2):
        given = replies(target, inputs, draft, COUPLED | dict(prefix_cache=prefix_cache), max_batch_size=1, **ENDS)
        assert given == alone(target, inputs, **ENDS)
        assert hf_specsample.last_stats(target).cached_tokens == (0 if prefix_cache is False else 60)


def test_rows_join_as_others_end():
    target, inputs = toys.causal_lm(), prompts(*[5] * 12)
    lengths = list(map(len, alone(target, inputs, **ENDS)))
    shapes = shapes_of_passes(target, inputs, config=dict(draft_length=0), max_batch_size=3, **ENDS)
    steps = [rows for rows, width in shapes if width == 1]
    assert max(steps) == 3
    assert len(steps) < sum(max(lengths[first : first + 3]) - 1 for first in range(0, 12, 3))


def test_a_long_prompt_is_read_in_pieces_between_rounds(monkeypatch):
    monkeypatch.setitem(scheduler._PIECE, True, 20)
    target, inputs, settings = toys.causal_lm(), prompts(4, 100), dict(max_new_tokens=12)
    widths = [width for _, width in shapes_of_passes(target, inputs, config=dict(draft_length=0), **settings)]
    assert max(widths) == 20 and widths[2:8] == [20, 1] * 3
    assert replies(target, inputs, toys.perturbed(target), **settings) == alone(target, inputs, **settings)


@pytest.mark.parametrize(("free", "rows"), [(0, 1), (2_000_000, 3), (10**12, 16)])
def test_the_batch_is_sized_to_the_free_memory(monkeypatch, free, rows):
    monkeypatch.setattr(jobs, "free_bytes", lambda device: free)  # a toy's row takes 0.16 MB, and as much for a draft
    target, draft = toys.pair()
    assert max(rows for rows, _ in shapes_of_passes(target, prompts(*[3] * 20), draft, max_new_tokens=4)) == rows


@pytest.mark.skipif("qwen3_5" not in samples.VARIANTS, reason="its recurrent layers stay on the stock runner")
def test_recurrent_states_count_against_the_free_memory(monkeypatch):
    monkeypatch.setattr(jobs, "free_bytes", lambda device: 40_000_000)

    def rows(size):
        target = samples.llama("qwen3_5", linear_key_head_dim=size, linear_value_head_dim=size)
        return jobs.rows_that_fit(types.SimpleNamespace(target=target, draft=None), 16)

    assert (rows(32), rows(256)) == (16, 4)  # a row's keys and values take 1.1 MB, and the larger state 3.1 MB


@pytest.mark.parametrize("bad", [[5] * 512, [], [5, toys.VOCAB], [-1]], ids=["long", "empty", "unknown", "negative"])
def test_a_bad_prompt_fails_alone(runner, sizes, bad):
    target, draft = toys.pair(**sizes)
    good = prompts(6, 3)
    with pytest.warns(UserWarning, match=PROBLEM):
        first, failed, last = results(target, [good[0], bad, good[1]], draft, **ENDS)
    assert failed.error.startswith("the prompt") and not failed.generated_tokens
    assert [first.generated_tokens, last.generated_tokens] == alone(target, good, **ENDS)


@pytest.mark.parametrize("where", ["argument", "config", "model"])
def test_a_prompt_past_max_length_fails_alone(where):
    target, inputs = toys.causal_lm(), prompts(20, 5)
    target.generation_config.max_length = 12 if where == "model" else None
    settings = {"argument": dict(max_length=12), "config": dict(generation_config=tf.GenerationConfig(max_length=12))}
    with pytest.warns(UserWarning, match=PROBLEM):
        failed, reply = replies(target, inputs, **settings.get(where, {}))
    assert "max_length is 12" in failed and [reply] == alone(target, inputs[1:], max_length=12)


@pytest.mark.parametrize("max_batch_size", [1, 3])
def test_a_prompt_with_no_distribution_fails_alone(runner, sizes, max_batch_size, survived):
    target, inputs = toys.causal_lm(**sizes), [*prompts(6, 3), [70, 5]]
    settings = dict(do_sample=True, top_k=1, max_new_tokens=6, suppress_tokens=[70])
    target.get_input_embeddings().weight.data[70] = torch.nan
    with pytest.warns(UserWarning, match=PROBLEM):
        *given, failed = replies(target, inputs, None, dict(draft_length=0), max_batch_size=max_batch_size, **settings)
    assert "nan" in failed and given == alone(target, inputs[:2], **settings)


def test_a_reply_ends_at_the_context(runner):
    target, draft = toys.pair("gpt2", max_position_embeddings=32)
    inputs = prompts(28, 4)
    expected = alone(target, inputs[:1], max_new_tokens=4) + alone(target, inputs[1:], max_new_tokens=10)
    assert replies(target, inputs, draft, max_new_tokens=10) == expected


def test_no_prompts_give_no_replies():
    assert hf_specsample.generate_batch(toys.causal_lm(), [], progress_bar=False) == {}


def test_a_stock_only_model_runs_in_batches_sorted_by_length():
    target, inputs = families.decoder("lfm2"), prompts(3, 21, 4, 20, 12, 11)
    shapes = shapes_of_passes(target, inputs, config=dict(draft_length=0), max_batch_size=2, **ENDS)
    assert [shape for shape in shapes if shape[1] > 1] == [(2, 21), (2, 12), (2, 4)]
    assert runner_of(target) == "stock"


def hooked():
    model = toys.causal_lm()
    model.get_input_embeddings().register_forward_hook(lambda _, __, states: states + states[:, :1])
    return model


_BART = dict(decoder_layers=2, encoder_layers=2, decoder_attention_heads=2, init_std=0.3, forced_eos_token_id=None)
STOCK_ONLY = {
    "hybrid": lambda: families.decoder("lfm2"),
    "mamba": lambda: families.decoder("mamba"),
    "bloom": lambda: toys.causal_lm("bloom"),
    # These would read the padding, or count it as positions.
    "rwkv": lambda: toys.causal_lm("rwkv", attention_hidden_size=32),
    "bart": lambda: toys.causal_lm("bart", **_BART),
    "prompt tuning": lambda: families.adapted(toys.causal_lm(), peft.PromptTuningConfig(num_virtual_tokens=3)),
    "hooked": hooked,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", STOCK_ONLY)
def test_padding_changes_no_reply(kind):
    target, inputs = STOCK_ONLY[kind](), prompts(20, 3, 9, 3)
    assert replies(target, inputs, **ENDS) == alone(target, inputs, **ENDS)


@pytest.mark.filterwarnings("ignore:hf_specsample is not speculating")
@pytest.mark.parametrize(
    ("context", "settings"), [(512, dict(cache_implementation="static")), (32, dict(use_cache=False))]
)
def test_padded_rows_each_reach_max_length(context, settings):
    target, inputs = toys.causal_lm("gpt2", max_position_embeddings=context), prompts(20, 3, 9)
    assert replies(target, inputs, max_length=30, **settings) == alone(target, inputs, max_length=30, **settings)


def test_stop_strings_end_each_reply(runner, sizes):
    target, draft = toys.pair(**sizes)
    inputs, settings = prompts(5, 9, 2), dict(max_new_tokens=30, stop_strings=list("aeiou"), tokenizer=toys.tokenizer())
    expected = alone(target, inputs, **settings)
    assert replies(target, inputs, draft, **settings) == expected and min(map(len, expected)) < 30


def test_a_users_processor_sees_one_prompt_at_a_time():
    target, draft = toys.pair()
    inputs, ours, theirs = prompts(5, 9, 2), [], []

    def noting(seen):
        return dict(logits_processor=[lambda ids, scores: seen.append(ids.tolist()) or scores], **ENDS)

    with pytest.warns(UserWarning, match="one prompt at a time"):
        assert replies(target, inputs, draft, **noting(ours)) == alone(target, inputs, **noting(theirs))
    assert ours == theirs


@pytest.mark.filterwarnings("ignore:hf_specsample")
def test_a_processor_that_changes_the_weights_acts_as_in_plain_calls_one_after_another():
    def changing(target):
        calls = []

        def change(ids, scores):
            calls.append(None)
            if len(calls) == 3:
                target.load_state_dict(toys.causal_lm(seed=1).state_dict())
            return scores

        return dict(logits_processor=[change], **ENDS)

    (target, draft), twin, inputs = toys.pair(), toys.causal_lm(), prompts(40) * 2
    assert replies(target, inputs, draft, **changing(target)) == alone(twin, inputs, **changing(twin))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(streamer=Tape()), "does not take streamer"),
        ({CACHE: tf.DynamicCache()}, f"does not take {CACHE}"),
        (dict(pixel_values=torch.zeros(1)), "does not take pixel_values"),
        (dict(adapter_names=["default"]), "does not take adapter_names"),
        (dict(output_scores=True), "does not take output_scores"),
        (dict(num_beams=2), "beam search"),
        (dict(max_batch_size=0), "max_batch_size must be"),
        (dict(max_batch_size=2.0), "max_batch_size must be"),
        (dict(max_new_token=3), "max_new_token"),
    ],
)
def test_refused_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        replies(toys.causal_lm(), prompts(4), **arguments)


@pytest.mark.parametrize("inputs", [["text"], [5, 6], [[1.5]]])
def test_inputs_must_be_lists_of_ids(inputs):
    with pytest.raises(TypeError, match=r"inputs\[0\] must be a list of token ids"):
        replies(toys.causal_lm(), inputs)


def test_an_encoder_decoder_is_refused():
    with pytest.raises(ValueError, match="decoder-only"):
        replies(families.t5(), prompts(4))


def test_nothing_is_retained_for_a_prompt_that_is_answered():
    target, draft = toys.pair()
    answers = Answers(target, 2, dict(assistant_model=draft, speculative_config=COUPLED, max_new_tokens=3))

    def alive():
        gc.collect()
        return sum(type(one) in (Rows, KVStore) for one in gc.get_objects())

    before, outcomes = alive(), enumerate(answers.to(dict(enumerate(prompts(*[6] * 60)))))
    early, late = (alive() for count, _ in outcomes if count in (12, 54))
    assert late <= early + 2 and alive() == before


@both_modes
def test_the_default_call_changes_no_bit(mode):
    """bfloat16, a tuned length, the cpu runner, an int8 draft, and a model that has been used before."""
    pytest.importorskip("numba")
    target, draft = (model.bfloat16() for model in toys.pair(noise=0.02, **toys.FUSED))
    inputs = prompts(12, 40, 7, 25, 12)

    def batch(**kwargs):
        torch.manual_seed(0)
        with priced(jitter=0.2):
            given = hf_specsample.generate_batch(target, inputs, max_new_tokens=24, **mode, **kwargs)
        return [result.generated_tokens for result in given.values()]

    hf_specsample.enable(target, draft)
    with priced():
        target.generate(**toys.prompts(9, 4), max_new_tokens=8)
    drafted = batch()
    stats = hf_specsample.last_stats(target)
    assert stats.runner == "cpu" and stats.fallback is None and stats.accepted > 20
    assert drafted == batch(max_batch_size=2) == batch(max_batch_size=1, speculative_config=dict(draft_length=0))
