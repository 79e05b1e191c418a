"""EAGLE-3 against the speculators package, which `make test-speculators` installs apart: it caps transformers.

Everywhere else, a few logits that it gave stand in for it.
"""

import pytest
import torch

from hf_specsample.plugin.checkpoints.named import named_draft
from hf_specsample.tools.cli.main import main

from ...distill import helpers
from ...oracle import plain
from ...toys import prompts
from . import toys
from .test_eagle3_layouts import publish
from .watching import CLOSE, K, run, steered

PROMPT, NEW = 10, 14
SCALED = dict(rope_type="yarn", rope_theta=50.0, factor=4.0, original_max_position_embeddings=128)
SLIDING = dict(layer_types=["sliding_attention", "full_attention"], sliding_window=6, use_sliding_window=True)
VARIANTS = {
    "plain": {},
    "trainers-default": dict(norm_before_fc=True, norm_output=True, norm_before_residual=True, own_embedding=True),
    "eagle-3.1": dict(kind="qwen3", fc_norm=True, norm_output=True, taps=(0, 1, 2, 3), draft_vocab_size=96),
    "deep": dict(layer=dict(num_hidden_layers=2, attention_bias=True, mlp_bias=True, rope_parameters=SCALED)),
    "borrowed-output": dict(layer=dict(head_dim=16), own_output=False),
    "sliding": dict(kind="qwen3", layer=dict(SLIDING, num_hidden_layers=2)),
}
# From speculators 0.9.0: the first logit of each step, in the first round.
RECORDED = {
    "plain": [0.3309, -0.959, -1.4337],
    "trainers-default": [-0.2137, -1.5645, 0.0495],
    "eagle-3.1": [1.6051, 1.0774, 1.2823],
    "deep": [0.2107, 0.6546, 0.6434],
    "borrowed-output": [-0.625, -0.506, -0.3791],
    "sliding": [-0.4629],
}


@pytest.fixture
def speculators():
    return pytest.importorskip("speculators")


def our_guesses(target, head):
    """The text, and by the draft's first column and a step, the logits in the head's vocabulary."""
    text = plain(target, **prompts(PROMPT), max_new_tokens=NEW)
    with steered(text, wrong_every=5) as guesses:
        run(toys.Pair(target, head), **prompts(PROMPT), max_new_tokens=NEW)
    true = [(ids, start, logits) for ids, start, logits in guesses if torch.equal(ids, text[:, : ids.shape[1]])]
    return text, {(start, ids.shape[1] - start): logits[0, head.target_ids()] for ids, start, logits in true}


@torch.no_grad()
def their_logits(model, target, text):
    """[steps, columns, draft vocab], from a training pass, which feeds each step the true tokens."""
    states, logits = target(text[:, :-1], output_hidden_states=True).hidden_states, []
    tapped = torch.cat([states[tap] for tap in model.target_layer_ids], -1)
    with model.lm_head.register_forward_hook(lambda _, __, output: logits.append(output)):
        model(hidden_states=tapped, input_ids=text[:, 1:], document_ids=torch.zeros_like(text[:, 1:]), ttt_steps=K)
    return torch.cat(logits)


def their_model(speculators, folder):
    config = speculators.SpeculatorModelConfig.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = "eager"
    return speculators.SpeculatorModel.from_pretrained(folder, config=config).float().eval()


def assert_same_guesses(model, target, head, steps=K):
    text, ours = our_guesses(target, head)
    theirs = their_logits(model, target, text)
    assert len({start for start, _ in ours}) > 2
    for (start, step), logits in ours.items():
        if step < steps:
            torch.testing.assert_close(logits, theirs[step, start - 2], **CLOSE)
    return theirs[:steps, PROMPT - 1, 0].tolist()


def steps_of(variant):
    """In training, a window stays where the draft began. In drafting it moves on with each step."""
    return 1 if variant == "sliding" else K


@pytest.mark.parametrize("variant", VARIANTS)
def test_it_loads_a_head_that_we_saved_and_gives_the_same_logits(speculators, tmp_path, variant):
    target, head = toys.llama(), toys.eagle3(**VARIANTS[variant])
    target.save_pretrained(tmp_path / "target")
    embedding = target.get_input_embeddings().weight
    name = toys.save_eagle3(head, tmp_path / "head", str(tmp_path / "target"), embedding=embedding)
    model = their_model(speculators, name)
    if head.lm_head is None:
        model.lm_head.weight.data = model.verifier_lm_head.weight.data  # its loader leaves a missing one unset
    first = assert_same_guesses(model, target, head, steps_of(variant))
    assert first == pytest.approx(RECORDED[variant], abs=1e-3)

    model.save_pretrained(tmp_path / "theirs")
    assert_same_guesses(model, target, named_draft(str(tmp_path / "theirs"), target), steps_of(variant))


def test_it_loads_a_head_that_we_trained_and_gives_the_same_logits(speculators, tmp_path):
    target, out = toys.llama(num_hidden_layers=8), str(tmp_path / "head")
    folder, _, data = helpers.saved_pair(tmp_path, count=16)
    target.save_pretrained(folder)
    flags = ["--max-new-tokens", "8", "--answers-per-prompt", "2", "--draft-vocab-size", "64", "--timed-prompts", "0"]
    assert main(["distill", "--head", "--target", folder, "--prompts", data, "--output", out, *flags]) == 0
    assert_same_guesses(their_model(speculators, out), target, named_draft(out, target))


def test_its_converter_reads_the_original_layout_and_the_default_taps_as_we_do(speculators, tmp_path):
    from speculators.convert.eagle.eagle3_converter import Eagle3Converter

    target = toys.llama(num_hidden_layers=8)
    target.save_pretrained(tmp_path / "target")
    (tmp_path / "head").mkdir()
    head = toys.eagle3(layer=dict(rope_theta=50.0), own_embedding=True)  # it leaves a missing one unset
    name = publish(head, tmp_path / "head", draft_vocab_size=64)
    Eagle3Converter().convert(name, tmp_path / "converted", str(tmp_path / "target"), validate=False)
    assert_same_guesses(their_model(speculators, str(tmp_path / "converted")), target, named_draft(name, target))


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_logits_that_it_gave(variant):
    _, ours = our_guesses(toys.llama(), toys.eagle3(**VARIANTS[variant]))
    first = [float(ours[PROMPT + 1, step][0]) for step in range(steps_of(variant))]
    assert first == pytest.approx(RECORDED[variant], abs=1e-3)
