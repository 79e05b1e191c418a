"""A tuned length looks at the draft's confidence to decide what to score. That must not bend the text's law.

The models are Markov chains, so one long text gives many samples, with a choice of length before each few.
"""

import pytest
import torch
from scipy.stats import chi2

import hf_specsample
from hf_specsample.drafters import copy_obstacles, own_copy
from hf_specsample.engine.planning.tuned import TunedPlanner

from .. import toys
from ..clocks import priced
from ..oracle import speculative

# The row is the last token. The draft's favourite is mostly rejected and its other tokens never are, so a planner
# learns to tell them apart.
TARGET = torch.tensor([[0.2, 0.45, 0.35], [0.18, 0.37, 0.45], [0.22, 0.4, 0.38]])
DRAFT = torch.tensor([[0.5, 0.25, 0.25], [0.48, 0.27, 0.25], [0.52, 0.22, 0.26]])
COPY = torch.tensor([[0.25, 0.4, 0.35], [0.18, 0.43, 0.39], [0.17, 0.4, 0.43]])


def chain(table):
    """Its layer adds nothing to a one-hot embedding, which the final norm stretches to a length of 4."""
    sizes = dict(hidden_size=16, num_hidden_layers=1, max_position_embeddings=2048)
    model = toys.causal_lm(vocab_size=3, pad_token_id=None, **sizes)
    for weight in model.model.layers.parameters():
        weight.data.zero_()
    model.model.embed_tokens.weight.data = torch.eye(3, 16)
    model.lm_head.weight.data = torch.nn.functional.pad(table.log().T / 4, (0, 13))
    return model


def p_value(rule, rows=1, *, cascades=False):
    target = chain(TARGET)
    call = dict(input_ids=torch.ones(rows, 1, dtype=int), max_new_tokens=1200 // rows, do_sample=True)
    config = dict(verification=rule, lookup=False, fast_kernels=cascades)
    prices = dict(step=0.02, column=0.005, copy=0.15) if cascades else dict(step=0.01, column=0.45)
    with priced(**prices, jitter=0.1):
        ids = speculative(target, chain(DRAFT), 0, config, **call)
    assert hf_specsample.last_stats(target).drafters["the cascade" if cascades else "the draft"] > 100
    observed = torch.bincount((3 * ids[:, :-1] + ids[:, 1:]).flatten(), minlength=9).view(3, 3)
    expected = observed.sum(1, keepdim=True) * TARGET
    return chi2.sf(float(((observed - expected) ** 2 / expected).sum()), df=6)


@pytest.mark.parametrize(("rule", "rows"), [("rejection", 1), ("block", 1), ("block", 2)])
def test_the_text_follows_the_target(rule, rows):
    assert p_value(rule, rows) > 1e-3


@pytest.mark.parametrize("rule", ["rejection", "block"])
def test_discarding_a_sampled_token_is_caught(rule, monkeypatch):
    honest = TunedPlanner.draft

    def discarding(self, empty, room, pricing):
        return honest(self, empty, room, pricing._replace(may_discard=True))

    monkeypatch.setattr(TunedPlanner, "draft", discarding)
    assert p_value(rule) < 1e-4


@pytest.fixture
def rough_copy(monkeypatch):
    pytest.importorskip("numba")
    monkeypatch.setattr(copy_obstacles, "in_target", lambda _: None)  # a chain has next to no matrices
    monkeypatch.setattr(own_copy, "made_copy", lambda _: toys.as_copy(chain(COPY)))


@pytest.mark.parametrize(("rule", "rows"), [("rejection", 1), ("block", 1), ("block", 2)])
def test_the_text_follows_the_target_through_a_cascade(rule, rows, rough_copy):
    assert p_value(rule, rows, cascades=True) > 1e-3


def test_a_cascade_that_passes_guesses_off_as_the_copys_own_is_caught(rough_copy, monkeypatch):
    honest = own_copy.SelfDrafter._step

    def passing_off(self, reader, draft):
        first = draft.length
        honest(self, reader, draft)
        if draft.guesses is not None:
            draft.tokens[:, first] = draft.guesses[:, 0]

    monkeypatch.setattr(own_copy.SelfDrafter, "_step", passing_off)
    assert p_value("rejection", cascades=True) < 1e-4
