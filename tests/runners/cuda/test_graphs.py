"""With graphs, every round goes as it does eagerly. On any failure the eager runner carries on."""

import gc
import threading
import weakref

import accelerate
import peft
import pytest
import torch
import transformers as tf

import hf_specsample
from hf_specsample.memory import memory_of
from hf_specsample.runners import store
from hf_specsample.runners.cuda import capture, experts, graphs, pool

from ... import families, toys
from ...clocks import priced
from ...oracle import CACHE, COUPLED, GREEDY, SAMPLED, assert_same, plain, rewinds_every_cache, runner_of, speculative

CALL = dict(seeds=[0], **toys.prompts(), **SAMPLED)
WINDOWS = dict(sliding_window=5, head_dim=8, layer_types=["sliding_attention", "full_attention"])
EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)


def course(target, draft, config=COUPLED, **kwargs):
    output = speculative(target, draft, config=config, **kwargs)
    return output.tolist(), hf_specsample.last_stats(target).accepted_by_position


def stores_of(model):
    return [kept for own in memory_of(model).graphs.values() for kept in own.stores]


def assert_graphed(target, draft, **kwargs):
    stats = assert_same(target, draft, **CALL | kwargs)
    assert stats.runner == "cuda" and (draft is None or stores_of(draft))
    return stats


@pytest.fixture
def small_buffers(monkeypatch):
    monkeypatch.setattr(pool, "_FEWEST_SLOTS", 16)
    monkeypatch.setattr(pool, "_HEADROOM", 2)


@pytest.mark.parametrize(
    ("kind", "settings", "rule", "call"),
    [
        ("llama", {}, "coupled", GREEDY),
        ("llama", {}, "rejection", SAMPLED | dict(top_k=20, min_p=0.01)),
        ("llama", {}, "block", SAMPLED | dict(num_return_sequences=2, repetition_penalty=1.2)),
        ("mistral", dict(sliding_window=5), "coupled", SAMPLED),
        ("gemma3_text", WINDOWS, "coupled", SAMPLED),
        ("qwen3", dict(head_dim=8), "coupled", SAMPLED),
        ("gpt2", {}, "coupled", SAMPLED),
        ("qwen3_moe", EXPERTS, "coupled", SAMPLED),
        pytest.param("qwen3_5_text", families.DECODERS["qwen3_5_text"], "coupled", SAMPLED, marks=rewinds_every_cache),
        pytest.param(
            "qwen3_next", families.DECODERS["qwen3_5_text"] | EXPERTS, "block", SAMPLED, marks=rewinds_every_cache
        ),
    ],
)
def test_every_round_goes_as_it_does_eagerly(tapes, monkeypatch, kind, settings, rule, call):
    target, draft = toys.pair(kind, **settings)
    call = dict(call, **toys.prompts(9, 4), config=dict(draft_length=3, verification=rule, fast_kernels=False))
    graphed = course(target, draft, **call)
    assert runner_of(target) == "cuda" and sum(tape.replays for tape in tapes) > 12
    monkeypatch.setenv(capture.SWITCH, "0")
    assert graphed == course(target, draft, **call)
    assert hf_specsample.last_stats(target).runner.startswith(f"modules; not cuda: {capture.SWITCH} is 0")


def test_a_model_with_no_draft_is_graphed_too(tapes):
    target = toys.causal_lm()
    assert_graphed(target, None, config={"draft_length": 0, "verification": "coupled"}, gains=False)
    assert max(tape.replays for tape in tapes) >= 19


def test_later_calls_capture_nothing_whatever_their_mode_prompt_or_temperature(tapes):
    target, draft = toys.pair(noise=0)
    with torch.inference_mode():
        for _ in range(2):  # the first call's first pass makes the buffers
            speculative(target, draft, **toys.prompts(8), **SAMPLED)
    count = len(tapes)
    for seed, temperature in enumerate([0.3, 0.9, 1.7]):
        assert_graphed(target, draft, **toys.prompts(8, seed=seed), temperature=temperature, top_p=0.5 + seed / 9)
    assert len(tapes) == count


def test_an_early_exit_and_its_target_both_keep_their_graphs(tapes):
    target, counts = toys.causal_lm(), []
    for _ in range(3):
        assert_graphed(target, None, only_ours=dict(assistant_early_exit=1), gains=False)
        counts.append(len(tapes))
    assert counts[1] == counts[2] and len(stores_of(target)) == 2


@pytest.mark.filterwarnings("ignore:hf_specsample")
def test_a_wholly_offloaded_target_is_not_captured(tapes):
    target, draft = toys.pair()
    stats = assert_same(accelerate.cpu_offload(target, torch.device("cpu")), draft, **CALL)
    assert "not all on one GPU" in stats.runner


def test_the_default_call_in_bfloat16_on_a_used_model_keeps_its_graphs(tapes):
    target, draft = (model.bfloat16() for model in toys.pair(noise=0))
    with priced():
        for seed in range(3):
            speculative(target, draft, config=None, **toys.prompts(12, seed=seed), **SAMPLED)
    assert hf_specsample.last_stats(target).accepted > 8 and runner_of(target) == "cuda"


@pytest.mark.parametrize(("kind", "settings"), [("llama", {}), ("gemma3_text", WINDOWS)])
def test_texts_outgrow_their_buffers_at_changing_widths(tapes, small_buffers, kind, settings):
    with priced(jitter=0.5):
        call = dict(config={"verification": "coupled"}, max_new_tokens=70, **toys.prompts(9, 3, 5))
        assert_graphed(*toys.pair(kind, noise=0.1, **settings), **call)
    assert len(tapes) > 8


def test_a_rare_shape_is_not_captured(tapes):
    own = graphs.Graphs(torch.device("cpu"), patience=2)
    for size in (1, 2, 1, 3, 1, 1):
        assert own.run("double", lambda values: (2 * values,), torch.ones(size))[0].tolist() == [2] * size
    assert [tape.replays for tape in tapes] == [2]


@pytest.mark.parametrize(("bound", "value"), [("_MOST_GRAPHS", 1), ("_MOST_BYTES", 100)])
def test_the_graphs_are_bounded(tapes, small_buffers, monkeypatch, bound, value):
    monkeypatch.setattr(graphs, bound, value)
    target, draft = toys.pair()
    assert_graphed(target, draft, max_new_tokens=40)
    (kept,) = stores_of(target)
    assert len(tapes) > 8 and all(len(own._graphs) == 1 for own in (kept.sampling, *kept._graphs.values()))


def test_the_callers_cache_shares_no_memory_with_a_graph(tapes):
    (target, draft), cache = toys.pair(noise=0), tf.DynamicCache()
    ids = toys.prompts()["input_ids"]
    for _ in range(3):
        output = speculative(target, draft, input_ids=ids, **{CACHE: cache}, **GREEDY)
        assert torch.equal(output, plain(target, input_ids=ids, **GREEDY)) and runner_of(target) == "cuda"
        speculative(target, draft, **toys.prompts(seed=5), **GREEDY)
        ids = torch.cat([output, toys.prompts(3)["input_ids"]], 1)


def test_recorded_scores_outlast_the_next_replay(tapes):
    target, draft = toys.pair()
    call = dict(toys.prompts(), **SAMPLED, output_scores=True, output_logits=True, return_dict_in_generate=True)
    ours, expected = speculative(target, draft, **call), plain(target, **call)
    assert runner_of(target) == "cuda"
    torch.testing.assert_close((ours.scores, ours.logits), (expected.scores, expected.logits), atol=1e-3, rtol=1e-3)


def test_calls_at_the_same_time_get_a_store_each(tapes):
    (target, draft), inner = toys.pair(noise=0), []

    def interrupt(ids, scores, **_):
        if ids.shape[1] == 14:
            thread = threading.Thread(target=lambda: inner.append(course(target, draft, **toys.prompts(seed=2))))
            thread.start()
            thread.join()
        return torch.zeros(1, dtype=torch.bool)

    output = speculative(target, draft, stopping_criteria=[interrupt], **toys.prompts())
    assert torch.equal(output, plain(target, **toys.prompts()))
    assert inner == [course(target, draft, **toys.prompts(seed=2))]


def test_many_prompts_and_kept_prefixes(tapes, small_buffers):
    target, draft = toys.pair()
    start = toys.prompts(20)["input_ids"][0].tolist()
    prompts = [start + list(range(3, 4 + 2 * index)) for index in range(7)]
    call = dict(assistant_model=draft, speculative_config=COUPLED | dict(prefix_cache=True), max_new_tokens=12)
    for _ in range(2):
        results = hf_specsample.generate_batch(target, prompts, max_batch_size=3, progress_bar=False, **call)
        for ids, result in zip(prompts, results.values(), strict=True):
            expected = plain(target, input_ids=torch.tensor([ids]), max_new_tokens=12)[0, len(ids) :]
            assert result.generated_tokens == expected.tolist()
    stats = hf_specsample.last_stats(target)
    assert stats.runner == "cuda" and stats.cached_tokens >= 7 * len(start) and stats.accepted


def test_graphs_survive_weights_that_change_in_place(tapes):
    target, draft = toys.pair(noise=0)
    assert_graphed(target, draft, seeds=[0, 1])
    count, before = len(tapes), plain(target, **toys.prompts())
    for model in (target, draft):
        model.load_state_dict(toys.causal_lm(seed=1).state_dict())
    assert_graphed(target, draft)
    assert len(tapes) == count and not torch.equal(before, plain(target, **toys.prompts()))


def test_weights_that_move_get_new_graphs(tapes):
    target, draft = toys.pair(noise=0)
    assert_graphed(target, draft)
    for model in (target, draft):
        model.load_state_dict(toys.causal_lm(seed=1).state_dict(), assign=True)
    stats = assert_graphed(target, draft)
    assert stats.accepted == stats.drafted


def test_a_lora_is_graphed_and_its_graphs_go_with_each_switch(tapes):
    base, draft = toys.pair(noise=0)
    target = toys.seeded(lambda: peft.get_peft_model(base, families.lora(task_type="CAUSAL_LM")))
    toys.seeded(lambda: (target.add_adapter("other", families.lora(task_type="CAUSAL_LM")), target)[1], seed=1)
    texts = set()
    for name in ("default", "other", "default"):
        target.set_adapter(name)
        assert_graphed(target, draft, gains=False)
        texts.add(str(plain(target, **toys.prompts(), **SAMPLED)))
    with target.disable_adapter():
        assert_graphed(target, draft)
    assert len(texts) == 2


def test_a_target_in_4_bits_is_graphed(tapes, tmp_path, monkeypatch):
    bnb = pytest.importorskip("bitsandbytes")
    toys.causal_lm(hidden_size=64, intermediate_size=128).save_pretrained(tmp_path)
    quantisation = tf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    target = tf.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=quantisation, device_map="cpu")
    for layer in (module for module in target.modules() if isinstance(module, bnb.nn.Linear4bit)):
        layer.support_avx512bf16_for_cpu = False  # as on a GPU, the weights are not repacked
    assert_graphed(target, tf.AutoModelForCausalLM.from_pretrained(tmp_path))


@pytest.mark.parametrize("end", ["disable", "delete", "move"])
def test_graphs_and_their_stores_are_freed(tapes, end):
    models = list(toys.pair())
    assert_graphed(*models)
    stores = [weakref.ref(kept) for model in models for kept in stores_of(model)]
    assert len(stores) == 2
    tapes.clear()
    if end == "disable":
        hf_specsample.disable(models[0])
    elif end == "move":
        for model, kept in zip(models, stores, strict=True):
            kept()._graphs.clear()  # a tape holds the weights, and a true graph only their addresses
            model.half()
    else:
        models.clear()
    gc.collect()
    assert all(kept() is None for kept in stores)


def reading_the_host(monkeypatch):
    rsqrt = torch.rsqrt
    monkeypatch.setattr(torch, "rsqrt", lambda states: rsqrt(states) * float(states.new_ones(())))


def frozen(monkeypatch):
    monkeypatch.setattr(capture, "record", lambda step, *_: (lambda outputs: lambda: outputs)(step()))


def refused(monkeypatch):
    monkeypatch.setattr(capture, "record", lambda *_: torch.zeros(2).view(3))


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [(reading_the_host, "between the host and the device"), (frozen, "other numbers"), (refused, "capturing a graph")],
)
def test_the_eager_runner_carries_on_and_says_why(tapes, survived, monkeypatch, spoil, reason):
    target, draft = toys.pair()
    spoil(monkeypatch)
    with pytest.warns(UserWarning, match=f"the draft without a CUDA graph: .*{reason}") as caught:
        stats = assert_same(target, draft, **CALL | dict(seeds=[0, 1]))
    assert len(caught) == 1
    assert stats.runner.startswith("modules; not cuda") and reason in stats.runner


def test_a_trusted_hook_still_runs_in_every_pass(tapes):
    (target, draft), seen = toys.pair(), []
    target.model.norm.register_forward_hook(lambda *_: seen.append(None))
    speculative(target, draft, config=COUPLED | dict(trust_hooks=True), **toys.prompts())
    stats = hf_specsample.last_stats(target)
    assert "would skip its hooks" in stats.runner and len(seen) >= stats.rounds


@pytest.mark.filterwarnings("ignore:hf_specsample")
def test_a_graph_that_fails_later_is_dropped(tapes, survived):
    target, draft = toys.pair(noise=0)
    assert_graphed(target, draft)
    for tape in tapes:
        tape._operations.append((torch.ops.aten.view.default, (torch.zeros(2), [3]), {}, None))
    stats = assert_same(target, draft, **CALL)
    assert stats.accepted == stats.drafted and "replaying a graph" in stats.runner


@pytest.mark.filterwarnings("ignore:hf_specsample")
@pytest.mark.parametrize("lengths", [(7,), (7, 4)], ids=["single", "padded"])
@pytest.mark.parametrize("lacking", ["graphs", "buffers"])
def test_a_card_that_is_too_full_runs_eagerly_until_it_has_room(tapes, survived, monkeypatch, lacking, lengths):
    def record(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    def allocate(keys, values, layout):
        return record() if layout.slots >= pool._FEWEST_SLOTS else empty_layer(keys, values, layout)

    (target, draft), empty_layer = toys.pair(), store._empty_layer
    with monkeypatch.context() as patch:
        patch.setattr(*(capture, "record", record) if lacking == "graphs" else (store, "_empty_layer", allocate))
        assert assert_same(target, draft, **CALL | toys.prompts(*lengths)).runner.startswith("modules; not cuda")
    assert_graphed(target, draft, **toys.prompts(*lengths))


def test_experts_are_graphed_only_while_copying_them_for_each_token_pays(tapes, monkeypatch):
    target, draft = toys.pair("qwen3_moe", **EXPERTS)
    a_token = 2 * 3 * 16 * 32 * 4  # bytes
    monkeypatch.setattr(experts, "_MOST_GATHERED_BYTES", a_token)
    assert_graphed(target, draft)
    widths = [shapes[-1][0][1] for own in stores_of(target)[0]._graphs.values() for _, *shapes in own._graphs]
    assert set(widths) <= {1} and any(tape.replays for tape in tapes)
    monkeypatch.setattr(experts, "_MOST_GATHERED_BYTES", a_token - 1)
    assert "not cuda: in a graph on this card, its large experts" in assert_same(target, draft, **CALL).runner
