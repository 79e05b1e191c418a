import math

import pytest
import torch

from hf_specsample.distill import losses, scoring
from hf_specsample.distill.samples import Sample
from tests import toys
from tests.distill import helpers

SAMPLES = [Sample((5, 6, 7, 8), (9, 10, 11)), Sample((12,), (13, 14, 15, 16, 17, 18)), Sample((19, 20), (21,))]
KL = 0.25 * math.log(0.5) + 0.75 * math.log(1.5)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("forward_kl", KL),
        ("reverse_kl", 0.5 * math.log(2) + 0.5 * math.log(2 / 3)),
        ("total_variation", 0.25),
        ("acceptance", math.exp(-2.25) * KL + (1 - math.exp(-2.25)) * 0.25),
    ],
)
def test_losses_equal_their_formulas(name, expected):
    target, draft = torch.tensor([[0.25, 0.75]]).log(), torch.tensor([[0.5, 0.5]]).log()
    assert losses.LOSSES[name](target, draft).item() == pytest.approx(expected, abs=1e-6)


def test_the_acceptance_weight_carries_no_gradient():
    target, draft = torch.tensor([0.25, 0.75]).log(), torch.tensor([0.5, 0.5]).log().requires_grad_()
    weight = math.exp(-2.25)
    expected = -weight * torch.tensor([0.25, 0.75]) - (1 - weight) * torch.tensor([0, 0.5])
    torch.testing.assert_close(torch.autograd.grad(losses.acceptance(target, draft), draft)[0], expected)


def test_the_bucket_keeps_a_remainder_too_small_to_subtract():
    tokens, values = losses.likeliest(losses.log_probs(torch.tensor([[-30.0, 0.0, -30.0]]), 1.0), 1)
    assert tokens.tolist() == [[1]]
    assert values[0, 1].item() == pytest.approx(math.log(2) - 30)


def dense(model, temperature):
    """Each sample alone, through the model's own forward."""
    rows = []
    for sample in SAMPLES:
        if model.config.is_encoder_decoder:
            logits = model(torch.tensor([sample.prompt]), labels=torch.tensor([sample.answer])).logits[0]
        else:
            logits = model(torch.tensor([sample.prompt + sample.answer])).logits[0, len(sample.prompt) - 1 : -1]
        rows.append((logits / temperature).softmax(-1))
    return torch.cat(rows)


@pytest.mark.parametrize("top_k", [0, 5, 1000])
@pytest.mark.parametrize(
    ("kind", "settings", "name"),
    [
        *(("llama", {}, name) for name in losses.LOSSES),
        ("gemma2", dict(head_dim=8, final_logit_softcapping=2.0), "forward_kl"),
        ("granite", dict(logits_scaling=3.0), "acceptance"),
        ("t5", {}, "forward_kl"),
    ],
)
def test_chunks_equal_the_dense_form_in_value_and_gradient(kind, settings, name, top_k, monkeypatch):
    monkeypatch.setattr(scoring, "CHUNK", 4)
    target, draft = helpers.pair(kind, **settings)
    teacher, student = (scoring.Scorer(model, scoring.decoder_start(target)) for model in (target, draft))
    sides = [dense(target, 0.7).detach(), dense(draft, 0.7)]
    if 0 < top_k < toys.VOCAB:
        order = sides[0].argsort(-1, descending=True)
        ranked = [side.gather(-1, order) for side in sides]
        sides = [torch.cat([side[:, :top_k], side[:, top_k:].sum(-1, keepdim=True)], -1) for side in ranked]
    expected = losses.LOSSES[name](*(side.log() for side in sides))

    if top_k:
        reference = scoring.cached_reference([Sample((), (), *scoring.top_probabilities(teacher, SAMPLES, 0.7, top_k))])
    else:
        reference = scoring.live_reference(teacher, teacher.hidden(SAMPLES).detach(), 0.7)
    hidden = student.hidden(SAMPLES)
    (values,) = scoring.compare(
        [losses.LOSSES[name]], student.logits, hidden, reference, vocab_size=toys.VOCAB, temperature=0.7
    )

    torch.testing.assert_close(values, expected, atol=1e-4, rtol=1e-4)
    ours, theirs = (torch.autograd.grad(loss.mean(), list(draft.parameters())) for loss in (values, expected))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-3)


def test_logits_of_one_chunk_at_most_are_computed_or_kept(monkeypatch):
    monkeypatch.setattr(scoring, "CHUNK", 4)
    target, draft = helpers.pair()
    teacher, student = scoring.Scorer(target, None), scoring.Scorer(draft, None)
    computed, kept = [], []
    draft.lm_head.register_forward_hook(lambda _, args, output: computed.append(output.numel() // toys.VOCAB))
    reference = scoring.live_reference(teacher, teacher.hidden(SAMPLES).detach(), 1.0)
    hidden = student.hidden(SAMPLES)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.shape) or x, lambda x: x):
        scoring.compare([losses.forward_kl], student.logits, hidden, reference, vocab_size=toys.VOCAB, temperature=1.0)
    assert max(computed) == 4
    assert {shape[0] for shape in kept if shape[1:] == (toys.VOCAB,)} == {2, 32}  # the last chunk, and the weight
