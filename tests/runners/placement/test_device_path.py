"""The device path, on simulated devices."""

import itertools
from unittest import mock

import pytest
import torch

import hf_specsample
from benchmarks.tape import taped
from hf_specsample.drafters.model import ModelDrafter
from hf_specsample.engine.rounds import Rounds
from hf_specsample.runners import compat
from hf_specsample.runners.cuda import capture
from tests import toys
from tests.clocks import priced

from .simulated import SimulatedCuda, before, place

SAMPLED = dict(do_sample=True, temperature=0.8, top_k=20, top_p=0.9, min_p=0.01, repetition_penalty=1.1)


@pytest.fixture
def cuda(monkeypatch):
    """With no graphs, unless a test unsets the switch."""
    monkeypatch.setenv(capture.SWITCH, "0")
    return SimulatedCuda(monkeypatch)


def run(cuda, target, lengths=(7,), **kwargs):
    """The output, and for each full round the waits and the number of draft steps."""
    rounds, steps = [], []
    with cuda:
        kwargs |= {name: value.to("cuda:0") for name, value in toys.prompts(*lengths).items()}
        hf_specsample.generate(target, **kwargs, max_new_tokens=2)  # the first call checks the model
        torch.manual_seed(0)
        with (
            before(Rounds, "round", lambda: rounds.append((len(cuda.waits), len(steps), capture.count))),
            before(ModelDrafter, "score", lambda: steps.append(None)),
        ):
            output = hf_specsample.generate(target, **kwargs, max_new_tokens=20, min_new_tokens=20, eos_token_id=95)
    stats = hf_specsample.last_stats(target)
    assert stats.fallback is None and stats.drafted
    spans = [(one, other) for one, other in itertools.pairwise(rounds[1:]) if one[2] == other[2]]  # with no capture
    return output, [(cuda.waits[start:end], last - first) for (start, first, _), (end, last, _) in spans]


@pytest.mark.parametrize("lengths", [(7,), (7, 4)], ids=["single", "padded"])
@pytest.mark.parametrize(
    ("options", "sampling"),
    [
        ({}, {}),
        ({"verification": "rejection"}, SAMPLED),
        ({"verification": "block"}, SAMPLED),
        ({"verification": "coupled", "lookup": True}, SAMPLED),
    ],
    ids=["greedy", "rejection", "block", "coupled"],
)
def test_a_round_of_fixed_length_waits_for_the_device_once(cuda, options, sampling, lengths):
    target, draft = map(place, toys.pair())
    config = {"draft_length": 3, **options}
    _, rounds = run(cuda, target, lengths, assistant_model=draft, speculative_config=config, **sampling)
    assert len(rounds) > 2 and all(len(waits) == 1 for waits, _ in rounds), rounds


def test_a_tuned_length_adds_at_most_one_wait_for_each_draft_token(cuda):
    target, draft = map(place, toys.pair())
    with priced():
        _, rounds = run(cuda, target, assistant_model=draft, **SAMPLED)
    rounds = rounds[next(index for index, (_, steps) in enumerate(rounds) if steps) + 1 :]  # once the draft is open
    assert any(steps for _, steps in rounds)
    assert all(1 <= len(waits) <= 1 + steps for waits, steps in rounds), rounds


@pytest.mark.parametrize("lengths", [(7,), (7, 4)], ids=["single", "padded"])
@pytest.mark.parametrize("sampling", [{}, dict(do_sample=True, temperature=0.8, top_p=0.9)], ids=["greedy", "sampled"])
def test_a_default_round_with_graphs_waits_once_in_all(cuda, monkeypatch, sampling, lengths):
    monkeypatch.delenv(capture.SWITCH)
    target, draft = map(place, toys.pair(noise=0.08))
    with taped(), priced():
        call = dict(assistant_model=draft, **sampling)
        run(cuda, target, lengths, **call)  # it measures and captures
        _, rounds = run(cuda, target, lengths, **call)
    waits = [waits for waits, _ in rounds[1:]]  # once the draft is open
    assert len(waits) > 1 and all(len(each) == 1 for each in waits), waits


@pytest.mark.parametrize(("layers", "device", "hints"), [(2, "cuda:0", 1), (1, "cuda:0", 0), (2, "cpu", 0)])
def test_a_draft_as_deep_as_its_target_on_a_gpu_gets_one_hint(cuda, recwarn, layers, device, hints):
    target, draft = place(toys.causal_lm()), place(toys.causal_lm(num_hidden_layers=layers), device)
    run(cuda, target, assistant_model=draft, num_assistant_tokens=2)
    assert sum("a trained head" in str(warning.message) for warning in recwarn) == hints


@pytest.mark.parametrize(("is_hooked", "hints"), [(False, 0), (True, 1)], ids=["graphed", "no graph"])
def test_by_default_only_a_deep_draft_that_gets_no_graph_gets_the_hint(cuda, monkeypatch, recwarn, is_hooked, hints):
    monkeypatch.delenv(capture.SWITCH)
    target, draft = map(place, toys.pair())
    if is_hooked:
        draft.register_forward_pre_hook(lambda *_: None)
    with taped():
        run(cuda, target, assistant_model=draft, num_assistant_tokens=2)
    messages = [str(warning.message) for warning in recwarn if "a trained head" in str(warning.message)]
    assert len(messages) == hints and not any(capture.SWITCH in message for message in messages)


def test_drafting_is_timed_with_device_events_that_have_already_passed(cuda):
    target, draft = map(place, toys.pair())
    run(cuda, target, assistant_model=draft, num_assistant_tokens=3)
    assert cuda.events > hf_specsample.last_stats(target).drafted
    assert not any("Event" in wait for wait in cuda.waits)


def test_a_processor_that_reads_the_device_is_counted(cuda):
    def reading(ids, scores):
        return scores - scores.max().item()

    target, draft = map(place, toys.pair())
    _, rounds = run(cuda, target, assistant_model=draft, num_assistant_tokens=3, logits_processor=[reading])
    assert all(any(wait.startswith("item") for wait in waits) for waits, _ in rounds)


def test_records_are_where_the_ids_are(cuda, monkeypatch):
    monkeypatch.delenv(capture.SWITCH)
    target, draft = map(place, toys.pair())
    call = dict(toys.prompts(), max_new_tokens=24, output_scores=True, return_dict_in_generate=True)
    with cuda, taped():
        output = hf_specsample.generate(target, **call, assistant_model=draft, num_assistant_tokens=1)
        assert output.speculative_stats.runner == "cuda" and len({scores.device for scores in output.scores}) == 1


@pytest.mark.parametrize("draft_device", ["cuda:0", "cuda:1", "cpu", None])
def test_the_seed_gives_plain_text_wherever_the_draft_is(cuda, draft_device):
    target, draft = toys.pair()
    torch.manual_seed(0)
    expected = target.generate(**toys.prompts(7, 4), **SAMPLED, max_new_tokens=20, min_new_tokens=20, eos_token_id=95)
    drafting = {"assistant_model": place(draft, draft_device)} if draft_device else {"assistant_early_exit": 1}
    config = {"draft_length": 3, "verification": "coupled"}
    output, _ = run(cuda, place(target), (7, 4), **drafting, speculative_config=config, **SAMPLED)
    assert torch.equal(output, expected)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [(torch.Tensor.double, "float64"), (lambda scores: scores + torch.zeros(toys.VOCAB), "on cuda:0 and on cpu")],
)
def test_float64_or_a_stray_host_tensor_would_fail_these_tests(cuda, mistake, message):
    target, draft = map(place, toys.pair())
    with pytest.raises((TypeError, RuntimeError), match=message):
        run(cuda, target, assistant_model=draft, logits_processor=[lambda ids, scores: mistake(scores)])


@pytest.mark.parametrize("limit", [40, 3], ids=["ended by a token", "ended by the limit"])
def test_later_calls_have_plain_text_where_plain_learns_of_the_end_a_step_late(monkeypatch, limit):
    monkeypatch.setattr(compat.generation.DeferredStopCheck, "is_supported", lambda *_, **__: True)
    monkeypatch.setattr(torch, "Event", mock.Mock())
    target, draft = toys.pair()
    call = dict(toys.prompts(), do_sample=True, max_new_tokens=limit, eos_token_id=list(range(80, 96)))

    def texts(generate, **drafting):
        torch.manual_seed(0)
        return [generate(target, **call, **drafting).tolist() for _ in range(4)]

    config = {"draft_length": 3, "verification": "coupled"}
    ours = texts(hf_specsample.generate, assistant_model=draft, speculative_config=config)
    assert ours == texts(type(target).generate)
