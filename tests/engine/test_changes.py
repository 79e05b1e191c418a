"""A processor, criterion or streamer may change the target in mid-reply. The next token is then the new model's."""

import copy

import peft
import pytest
import torch

from .. import families, toys
from ..oracle import CACHE, SAMPLED, Tape, assert_same, plain, runner_of, speculative

ROLES = ["processor", "criterion", "streamer"]
SINGLE, BATCH = (7,), (3, 7)


def changing(role, change, at):
    """The arguments for a callback that does nothing but make `change`, at its call number `at`."""
    calls = []

    def note():
        calls.append(None)
        if len(calls) == at:
            change()

    class Streamer(Tape):
        def put(self, tokens):
            note()

    return {
        "processor": dict(logits_processor=[lambda ids, scores: note() or scores]),
        "criterion": dict(stopping_criteria=[lambda ids, scores, **_: note() or ids[:, 0] < 0]),
        "streamer": dict(streamer=Streamer()),
    }[role]


def load_weights(model):
    model.load_state_dict(toys.perturbed(model, 0.5).state_dict())


def assign_weights(model):
    model.load_state_dict(toys.perturbed(model, 0.5).state_dict(), assign=True)


def write_through_data(model):
    model.model.layers[0].mlp.down_proj.weight.data *= -1


def add_an_adapter(model):
    toys.seeded(lambda: peft.inject_adapter_in_model(families.lora(), model))


def add_a_hook(model):
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, states: -states)


def assert_follows(original, draft, change, role, at=7, lengths=SINGLE, fallback="changed the target"):
    call = dict(
        max_new_tokens=14, return_dict_in_generate=True, output_logits=True, **toys.prompts(*lengths), **SAMPLED
    )
    ours, theirs = copy.deepcopy(original), copy.deepcopy(original)
    expected = plain(theirs, **changing(role, lambda: change(theirs), at), **call)
    assert not torch.allclose(expected.logits[at], plain(original, **call).logits[at], atol=1e-2)
    actual = speculative(ours, draft, fallback=fallback, **changing(role, lambda: change(ours), at), **call)
    assert torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(actual.logits, expected.logits, atol=1e-3, rtol=1e-3)
    assert actual[CACHE].get_seq_length() == expected[CACHE].get_seq_length()
    return actual.speculative_stats


@pytest.mark.parametrize(
    ("change", "role", "lengths"),
    [
        *((load_weights, role, BATCH) for role in ROLES),
        (assign_weights, "processor", SINGLE),
        (write_through_data, "criterion", SINGLE),
        (add_an_adapter, "streamer", SINGLE),
        (add_an_adapter, "processor", BATCH),
        (add_a_hook, "criterion", BATCH),
    ],
)
def test_a_change_amid_an_accepted_draft(change, role, lengths, runner, sizes):
    assert assert_follows(*toys.pair(noise=0, **sizes), change, role, lengths=lengths).accepted


@pytest.mark.parametrize(("role", "at"), [("streamer", 1), ("processor", 1), ("criterion", 2), ("processor", 6)])
def test_a_change_at_any_point_of_a_round_past_a_sliding_window(role, at, runner, sizes):
    fallback = None if (role, at) == ("streamer", 1) else "changed the target"  # its first call is before any pass
    target, draft = toys.pair("mistral", noise=0, sliding_window=6, **sizes)
    assert_follows(target, draft, load_weights, role, at, fallback=fallback)


SWITCHES = {
    "another": lambda model: model.set_adapter("other"),
    "off": lambda model: model.base_model.disable_adapter_layers(),
    "scaled": lambda model: [part.scale_layer(3) for part in model.modules() if hasattr(part, "lora_A")],
}


@pytest.mark.parametrize(
    ("switch", "role", "lengths"),
    [("another", "processor", SINGLE), ("off", "criterion", BATCH), ("scaled", "streamer", SINGLE)],
)
def test_a_switch_of_adapters(switch, role, lengths, runner, sizes):
    target = families.adapted(toys.causal_lm(**sizes))
    toys.seeded(lambda: (target.add_adapter("other", families.lora(3)), target)[1])
    assert assert_follows(target, copy.deepcopy(target), SWITCHES[switch], role, lengths=lengths).accepted


@pytest.mark.parametrize("role", ROLES)
def test_a_callback_that_changes_nothing_costs_no_speculation(role, runner, sizes):
    target, draft = toys.pair(noise=0, **sizes)
    stats = assert_same(
        target, draft, seeds=[0], fresh=lambda: changing(role, target.eval, 7), **toys.prompts(3, 7), **SAMPLED
    )
    assert (stats.acceptance_rate, runner_of(target)) == (1, runner)
