"""A mistake in a new drafter costs speed, never the call or the text."""

import pytest
import torch

from hf_specsample.drafters.base import Drafter
from hf_specsample.engine import drafting

from .. import toys
from ..clocks import priced
from ..oracle import COUPLED, SAMPLED, assert_same, speculative

CALL = dict(seeds=[0], gains=False, max_new_tokens=10, **toys.prompts(9, 5), **SAMPLED)


def install(monkeypatch, propose, **attributes):
    """`propose(draft, draw, scored)` becomes the call's only drafter."""

    def make_drafters(*_):
        methods = dict(propose=lambda self, draft: propose(draft, drafting.draw, self.scored))
        methods |= dict(observe=lambda self, _, scored: setattr(self, "scored", scored))
        return [type("New", (Drafter,), dict(name="the newcomer", **methods, **attributes))()]

    monkeypatch.setattr(drafting, "make_drafters", make_drafters)


@pytest.mark.parametrize("config", [COUPLED, {}], ids=["fixed", "tuned"])
@pytest.mark.parametrize(
    "propose",
    [
        lambda draft, *_: draft.add(torch.full_like(draft.ids(1), toys.VOCAB), torch.ones(1, 1)),
        lambda draft, *_: draft.add(torch.full_like(draft.ids(1), -1), torch.ones(1, 1)),
        lambda draft, *_: draft.add(draft.ids(1), torch.ones(1, 1, dtype=torch.bfloat16)),
        lambda draft, draw, _: draw(draft, torch.zeros(len(draft.texts), toys.VOCAB - 6)),
        lambda draft, draw, _: draw(draft, torch.zeros(len(draft.texts), toys.VOCAB + 6)),
    ],
    ids=["token too high", "token too low", "16-bit confidence", "too few logits", "too many logits"],
)
def test_odd_guesses_are_scored_like_any_other(monkeypatch, propose, config):
    install(monkeypatch, propose)
    with priced():
        assert assert_same(toys.causal_lm(), None, config=config, **CALL).drafted


@pytest.mark.parametrize(
    ("propose", "taps"),
    [
        (lambda draft, *_: draft.add(draft.ids(1), torch.ones(2)), ()),
        (lambda draft, *_: draft.add(draft.ids(1)[:1], torch.ones(1, 1)), ()),
        (lambda draft, _, scored: scored.states[9], (9,)),
    ],
    ids=["confidence of the wrong shape", "too few rows", "a tap past the last layer"],
)
def test_a_drafter_that_cannot_go_on_is_named(monkeypatch, survived, propose, taps):
    install(monkeypatch, propose, taps=taps)
    assert_same(toys.causal_lm(), None, fallback="the newcomer failed", **CALL)


def test_a_drafter_that_cannot_be_made_leaves_the_others(monkeypatch, survived):
    monkeypatch.setattr(drafting, "LookupDrafter", lambda: 1 / 0)
    config = COUPLED | dict(lookup=True)
    assert assert_same(*toys.pair(), config=config, fallback="ZeroDivisionError", **CALL).accepted


def test_a_free_drafter_that_samples_and_is_passed_over_does_not_bias_the_text(monkeypatch):
    """Its offer is taken only when it drew token 3. To verify that as a draw would favour the token."""
    logits = torch.full((1, toys.VOCAB), -torch.inf).index_fill(1, torch.tensor([3, 4]), 0.0)
    logits[0, 3] = 0.5

    def make_drafters(*_):
        free = dict(name="free", is_free=True, propose=lambda self, draft: drafting.draw(draft, logits))
        return [type("Free", (Drafter,), free)(), type("Silent", (Drafter,), dict(name="silent"))()]

    monkeypatch.setattr(drafting, "make_drafters", make_drafters)
    call = dict(toys.prompts(), do_sample=True, temperature=1.0, max_new_tokens=400, top_k=0)
    target = toys.causal_lm(num_hidden_layers=1)
    target.lm_head.weight.data.zero_()
    others = sorted(set(range(toys.VOCAB)) - {3, 4})
    output = speculative(target, None, config=dict(draft_length=1), suppress_tokens=others, **call)
    # A half is right. The bias would give 0.6.
    assert abs((output[0, 7:] == 3).float().mean() - 0.5) < 0.06
