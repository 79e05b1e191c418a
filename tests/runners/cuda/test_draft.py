"""A graphed draft guesses as the eager one does, and gives way to it on any failure."""

import gc
import threading
import weakref

import pytest
import torch
import transformers as tf
from hf_specsample.graphs import capture, pool, steps

import hf_specsample

from ... import toys
from ...clocks import priced
from ...oracle import CACHE, COUPLED, GREEDY, SAMPLED, assert_same, plain, speculative

pytestmark = pytest.mark.filterwarnings("error:hf_specsample")
CALL = dict(seeds=[0], **toys.prompts(), **SAMPLED)
WINDOWS = dict(sliding_window=5, head_dim=8, layer_types=["sliding_attention", "full_attention"])


def course(target, draft, config=COUPLED, **kwargs):
    output = speculative(target, draft, config=config, **kwargs)
    return output.tolist(), hf_specsample.last_stats(target).accepted_by_position


@pytest.mark.parametrize(
    ("kind", "settings", "rule", "call"),
    [
        ("llama", {}, "coupled", GREEDY),
        ("llama", {}, "rejection", SAMPLED | dict(top_k=20, min_p=0.01)),
        ("llama", {}, "block", SAMPLED | dict(num_return_sequences=1, repetition_penalty=1.2)),
        ("mistral", dict(sliding_window=5), "coupled", SAMPLED),
        ("gemma3_text", WINDOWS, "coupled", SAMPLED),
        ("qwen3", dict(head_dim=8), "coupled", SAMPLED),
        ("gpt2", {}, "coupled", SAMPLED),
    ],
)
def test_every_round_goes_as_with_the_eager_draft(tapes, monkeypatch, kind, settings, rule, call):
    target, draft = toys.pair(kind, **settings)
    call = dict(call, **toys.prompts(9, 4), config=dict(draft_length=3, verification=rule))
    graphed = course(target, draft, **call)
    assert len(tapes) == (1 if "repetition_penalty" in call else 2)
    assert all(tape.replays > 12 for tape in tapes)
    monkeypatch.setenv(capture.SWITCH, "0")
    assert graphed == course(target, draft, **call)


def test_one_capture_serves_later_calls_whatever_their_mode_or_cache(tapes):
    target, draft = (model.bfloat16() for model in toys.pair(noise=0))
    with torch.inference_mode():
        speculative(target, draft, **toys.prompts(), **SAMPLED)
    with priced():
        speculative(target, draft, config=None, **toys.prompts(12, seed=1), **SAMPLED)
    assert hf_specsample.last_stats(target).accepted > 8
    speculative(target, draft, use_cache=False, **toys.prompts(), **SAMPLED)
    assert len(tapes) == 2


def test_a_text_that_outgrows_its_cache_moves_to_a_larger_one(tapes, monkeypatch):
    monkeypatch.setattr(pool, "_SMALLEST", 16)
    monkeypatch.setattr(pool, "_HEADROOM", 2)
    monkeypatch.setattr(steps, "_MOST_COLUMNS", 6)
    stats = assert_same(*toys.pair(noise=0), max_new_tokens=40, **CALL)
    assert stats.accepted == stats.drafted and len(tapes) == 4


def test_the_next_turn_reads_only_what_is_new_unless_another_call_came_between(tapes, monkeypatch):
    (target, draft), starts, run = toys.pair(noise=0), [], steps.Steps.run
    monkeypatch.setattr(steps.Steps, "run", lambda *args: starts.append(args[2]) or run(*args))
    ids, cache = toys.prompts()["input_ids"], tf.DynamicCache()
    for turn, is_resumed in enumerate([False, True, False]):
        if turn == 2:
            speculative(target, draft, **toys.prompts(seed=5), **GREEDY)
        starts.clear()
        output = speculative(target, draft, input_ids=ids, **{CACHE: cache}, **GREEDY)
        stats = hf_specsample.last_stats(target)
        assert torch.equal(output, plain(target, input_ids=ids, **GREEDY)) and stats.accepted == stats.drafted
        assert (starts[0] > 0) == is_resumed
        ids = torch.cat([output, toys.prompts(3)["input_ids"]], 1)


def test_calls_at_the_same_time_get_a_cache_each(tapes):
    (target, draft), inner = toys.pair(noise=0), []

    def interrupt(ids, scores, **_):
        if ids.shape[1] == 14:
            thread = threading.Thread(target=lambda: inner.append(course(target, draft, **toys.prompts(seed=2))))
            thread.start()
            thread.join()
        return torch.zeros(1, dtype=torch.bool)

    speculative(target, draft, stopping_criteria=[interrupt], **toys.prompts())
    stats = hf_specsample.last_stats(target)
    assert stats.accepted == stats.drafted and inner == [course(target, draft, **toys.prompts(seed=2))]


def test_new_weights_get_a_new_graph_and_a_deleted_draft_is_freed(tapes):
    target, draft = toys.pair(noise=3)
    assert_same(target, draft, gains=False, **CALL)
    draft.load_state_dict(toys.perturbed(target, 0).state_dict(), assign=True)
    stats = assert_same(target, draft, **CALL)
    assert stats.accepted == stats.drafted
    reference = weakref.ref(draft)
    del draft
    gc.collect()
    assert reference() is None


def dynamic_rope(_):
    return toys.pair(rope_parameters=dict(rope_type="dynamic", factor=2.0, rope_theta=1e4))


def hooked(_):
    target, draft = toys.pair()
    draft.register_forward_hook(lambda *_: None)
    return target, draft


def slower(monkeypatch):
    monkeypatch.setattr(capture, "seconds", lambda step, _: isinstance(step, capture.record))
    return toys.pair()


def frozen(monkeypatch):
    monkeypatch.setattr(capture, "record", lambda step, _: (lambda outputs: lambda: outputs)(step()))
    return toys.pair()


def refused(monkeypatch):
    monkeypatch.setattr(capture, "record", lambda *_: torch.zeros(2).view(3))
    return toys.pair()


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (dynamic_rope, "between the host and the device"),
        (hooked, "skip its hooks"),
        (slower, "is slower"),
        (frozen, "other logits"),
        (refused, "its capture failed"),
    ],
)
def test_the_eager_draft_carries_on_with_one_warning(tapes, survived, monkeypatch, make, reason):
    target, draft = make(monkeypatch)
    with pytest.warns(UserWarning, match=f"without a CUDA graph: .*{reason}") as caught:
        assert_same(target, draft, **CALL | dict(seeds=[0, 1]))
    assert len(caught) == 1


def test_a_graph_that_fails_later_is_dropped(tapes, survived):
    target, draft = toys.pair(noise=0)
    assert_same(target, draft, **CALL)
    for tape in tapes:
        tape._operations.append((torch.ops.aten.view.default, (torch.zeros(2), [3]), {}, None))
    stats = assert_same(target, draft, **CALL)
    assert stats.accepted == stats.drafted and len(survived) == 2
