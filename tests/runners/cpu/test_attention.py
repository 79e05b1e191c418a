"""The attention kernel in place of torch's, for models whose layers the cpu runner does not know."""

import pytest
import torch
import transformers as tf
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from hf_specsample.runners import compat
from hf_specsample.runners.cpu.swap import fast_kernels

from ... import toys
from ...kernels.samples import SIZES
from ...oracle import SAMPLED, assert_same

OTHER_FAMILIES = {
    "gpt2": {},
    "stablelm": {},
    "gemma3_text": dict(head_dim=48, sliding_window=5, layer_types=["sliding_attention", "full_attention"]),
    "phi": {},
}


@pytest.mark.parametrize("kind", OTHER_FAMILIES)
def test_any_family_on_the_attention_interface_takes_it(kind, attentions):
    target, draft = toys.pair(kind, noise=0.01, **SIZES | OTHER_FAMILIES[kind])
    config = target.config.to_dict()
    assert_same(target, draft, seeds=[0], **toys.prompts(3, 9), **SAMPLED)
    assert {queries.shape[2] for queries, *_ in attentions} >= {1, 5, 9}
    assert target.config.to_dict() == config and ALL_ATTENTION_FUNCTIONS["sdpa"] is compat.STOCK_SDPA


@torch.no_grad()
def test_an_encoder_and_cross_attention_take_it(attentions):
    sizes = dict(d_model=256, encoder_ffn_dim=256, decoder_ffn_dim=256, encoder_layers=1, decoder_layers=1)
    config = tf.BartConfig(vocab_size=96, encoder_attention_heads=4, decoder_attention_heads=4, init_std=0.06, **sizes)
    model = toys.seeded(lambda: tf.BartForConditionalGeneration(config))
    inputs = toys.prompts(3, 9) | dict(decoder_input_ids=toys.prompts(4, 4)["input_ids"])
    expected = model(**inputs).logits
    with fast_kernels([model]):
        torch.testing.assert_close(model(**inputs).logits, expected, atol=1e-4, rtol=1e-4)
    assert len(attentions) == 3


@torch.no_grad()
def test_what_it_does_not_compute_is_left_to_transformers(attentions):
    model, ids = toys.causal_lm("olmo2", **SIZES, attention_dropout=0.5), toys.prompts()["input_ids"]
    with fast_kernels([model]):
        model(ids, attention_mask=torch.zeros(1, 1, 7, 7))
        model(ids, position_bias=torch.ones(1, 4, 7, 7))
        model.train()(ids)
        model.eval().set_attn_implementation("eager")
        assert model(ids, output_attentions=True).attentions and not attentions
        model.set_attn_implementation("sdpa")
        model(ids)
    assert len(attentions) == 2


@pytest.mark.parametrize("when", ["before", "during"])
@torch.no_grad()
def test_an_attention_function_that_the_user_registers_is_the_one_that_runs(when, attentions, monkeypatch):
    model, theirs = toys.causal_lm("olmo2", **SIZES), []

    def own_function(*args, **kwargs):
        theirs.append(args)
        return compat.STOCK_SDPA(*args, **kwargs)

    if when == "before":
        monkeypatch.setitem(tf.AttentionInterface._global_mapping, "sdpa", own_function)
    with fast_kernels([model]):
        monkeypatch.setitem(tf.AttentionInterface._global_mapping, "sdpa", own_function)
        model(**toys.prompts())
    assert len(theirs) == 2 and not attentions
