"""cuDNN's attention is off during the rounds on CUDA, and is left as it was found."""

import contextlib

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import hf_specsample
from hf_specsample.runners.cuda import capture
from hf_specsample.runners.cuda.cudnn import without_cudnn
from tests import toys
from tests.clocks import priced
from tests.oracle import before_each_pass
from tests.runners.placement.simulated import SimulatedCuda, place

CUDA = torch.device("cuda:0")
is_on = torch.backends.cuda.cudnn_sdp_enabled


def states(monkeypatch, device="cuda:0", fail_at=None):
    """The switch each time that the target's logits are processed."""
    monkeypatch.setenv(capture.SWITCH, "0")
    target, seen = place(toys.causal_lm(), device), []

    def note(ids, scores):
        seen.append(is_on())
        if len(seen) == fail_at:
            raise KeyboardInterrupt
        return scores

    with SimulatedCuda(monkeypatch), pytest.raises(KeyboardInterrupt) if fail_at else contextlib.nullcontext():
        inputs = {name: value.to(device) for name, value in toys.prompts().items()}
        call = dict(speculative_config={"draft_length": 0}, logits_processor=[note], max_new_tokens=4)
        hf_specsample.generate(target, **inputs, **call)
    return seen


def test_it_is_off_from_the_first_token_to_the_end_of_the_call(monkeypatch):
    assert states(monkeypatch) == [True, False, False, False] and is_on()


def test_the_default_call_in_bfloat16_has_it_off_in_every_pass_after_the_prompt(monkeypatch, tapes):
    (target, draft), seen = (place(model.bfloat16()) for model in toys.pair(noise=0)), []
    with SimulatedCuda(monkeypatch), priced(), before_each_pass(target, lambda _: seen.append(is_on())):
        ids = toys.prompts()["input_ids"].to(CUDA)
        hf_specsample.generate(target, input_ids=ids, assistant_model=draft, max_new_tokens=24)
    assert hf_specsample.last_stats(target).accepted and any(tape.replays for tape in tapes)
    assert seen[0] and not any(seen[1:]) and is_on()


def test_it_is_put_back_after_an_interruption(monkeypatch):
    assert states(monkeypatch, fail_at=3) == [True, False, False] and is_on()


def test_a_call_on_the_cpu_leaves_it_alone(monkeypatch):
    assert states(monkeypatch, "cpu") == [True] * 4


@pytest.mark.parametrize("chosen", [[SDPBackend.CUDNN_ATTENTION], [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]])
def test_a_choice_of_backends_stands(chosen):
    with sdpa_kernel(chosen):
        before = is_on()
        with without_cudnn():
            assert is_on() == before
        assert is_on() == before


def test_of_calls_that_overlap_the_last_to_end_puts_it_back():
    with contextlib.ExitStack() as first, contextlib.ExitStack() as second:
        for call in (first, second):
            call.enter_context(without_cudnn())
        first.close()
        assert not is_on()
    assert is_on()
