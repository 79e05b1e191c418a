"""A tuned length looks at the draft's confidence to decide what to score. That must not bend the text's law.

The models are Markov chains, so one long text gives many samples, with a choice of length before each few.
"""

import pytest
import torch
from scipy.stats import chi2

import hf_specsample
from hf_specsample.engine.planning.tuned import TunedPlanner

from .. import toys
from ..clocks import priced
from ..oracle import speculative

# The row is the last token. The draft's favourite is mostly rejected and its other tokens never are, so a planner
# learns to tell them apart.
TARGET = torch.tensor([[0.2, 0.45, 0.35], [0.18, 0.37, 0.45], [0.22, 0.4, 0.38]])
DRAFT = torch.tensor([[0.5, 0.25, 0.25], [0.48, 0.27, 0.25], [0.52, 0.22, 0.26]])


def chain(table):
    """Its layer adds nothing to a one-hot embedding, which the final norm stretches to a length of 4."""
    sizes = dict(hidden_size=16, num_hidden_layers=1, max_position_embeddings=2048)
    model = toys.causal_lm(vocab_size=3, pad_token_id=None, **sizes)
    for weight in model.model.layers.parameters():
        weight.data.zero_()
    model.model.embed_tokens.weight.data = torch.eye(3, 16)
    model.lm_head.weight.data = torch.nn.functional.pad(table.log().T / 4, (0, 13))
    return model


def p_value(rule, rows=1):
    target = chain(TARGET)
    call = dict(input_ids=torch.ones(rows, 1, dtype=int), max_new_tokens=1200 // rows, do_sample=True)
    with priced(step=0.01, column=0.35, jitter=0.1):
        ids = speculative(target, chain(DRAFT), 0, dict(verification=rule, lookup=False, fast_kernels=False), **call)
    assert hf_specsample.last_stats(target).accepted > 100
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
