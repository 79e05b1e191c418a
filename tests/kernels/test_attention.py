import pytest
import torch
import transformers as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_specsample.kernels import attention
from hf_specsample.runners import compat
from hf_specsample.runners.cpu.swap import fast_kernels

from .. import toys
from ..oracle import SAMPLED, assert_same
from .samples import DTYPES, SIZES, checked_attention, noise

OTHER_FAMILIES = {
    "gpt2": {},
    "olmo2": {},
    "gemma3_text": dict(head_dim=48, sliding_window=5, layer_types=["sliding_attention", "full_attention"]),
    "phi3": {},
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(
    tokens=st.integers(1, 9) | st.integers(40, 60),
    past=st.integers(0, 150),
    group=st.integers(1, 4),
    sizes=st.tuples(*[st.sampled_from([32, 64, 80, 128])] * 2),
    masking=st.sampled_from(["none", "causal", "window", "holes"]),
)
def test_any_shape_and_mask_agrees_with_the_reference(dtype, tokens, past, group, sizes, masking):
    length = past + tokens
    shapes = (2, tokens, 2 * group, sizes[0]), (2, 2, length + 3, sizes[0]), (2, 2, length, sizes[1])
    queries, keys, values = noise(*shapes, dtype=dtype)
    masks = {
        "window": torch.ones(1, 1, tokens, length, dtype=torch.bool).tril(past).triu(past - 20),
        "holes": noise((2, 2 * group, tokens, length))[0] > 0,
    }
    torch.set_num_threads(1 + past % 3)
    checked_attention(queries.transpose(1, 2), keys[:, :, 3:], values, masks.get(masking), masking == "causal")


@pytest.mark.parametrize("window", [37, 200])
def test_a_query_gets_the_same_bits_alone_and_wherever_its_keys_lie(window):
    queries, keys, values = noise((1, 4, 65, 64), (1, 2, 165, 64), (1, 2, 165, 64))
    mask = torch.ones(1, 1, 65, 165, dtype=torch.bool).tril(100).triu(101 - window)
    torch.set_num_threads(3)
    together = checked_attention(queries, keys, values, mask)
    torch.set_num_threads(1)
    for token in range(65):
        seen = mask[0, 0, token]
        alone = attention.attend(queries[:, :, [token]], keys[:, :, seen], values[:, :, seen], None, False, 0.3)
        assert torch.equal(alone[:, 0], together[:, token])


def test_padding_and_empty_slots_are_not_read_and_a_nan_that_is_seen_comes_through():
    queries, keys, values = noise((3, 1, 1, 32), (3, 1, 50, 32), (3, 1, 50, 32))
    mask = torch.zeros(3, 1, 1, 50, dtype=torch.bool)
    mask[:2, ..., 11:30] = True
    for states in (keys, values):
        states[:, :, :11] = states[:, :, 30:] = torch.nan
    keys[1, :, 20] = torch.nan
    output = attention.attend(queries, keys, values, mask, False, 0.3)
    assert output[0].isfinite().all() and output[1].isnan().all() and not output[2].any()


@pytest.mark.parametrize("kind", OTHER_FAMILIES)
def test_any_family_on_the_attention_interface_takes_it(kind, attentions):
    target, draft = toys.pair(kind, noise=0.01, **SIZES | OTHER_FAMILIES[kind])
    config = target.config.to_dict()
    assert_same(target, draft, seeds=[0], **toys.prompts(3, 9), **SAMPLED)
    assert {queries.shape[2] for queries, *_ in attentions} >= {1, 5, 9}
    assert target.config.to_dict() == config and compat.sdpa_function() is compat.STOCK_SDPA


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
def test_what_it_does_not_compute_is_left_to_transformers(attentions, monkeypatch):
    model, ids = toys.causal_lm("olmo2", **SIZES, attention_dropout=0.5), toys.prompts()["input_ids"]
    theirs = []

    def own_function(*args, **kwargs):
        theirs.append(args)
        return compat.STOCK_SDPA(*args, **kwargs)

    with fast_kernels([model]):
        model(ids, attention_mask=torch.zeros(1, 1, 7, 7))
        model(ids, position_bias=torch.ones(1, 4, 7, 7))
        model.train()(ids)
        model.eval().set_attn_implementation("eager")
        assert model(ids, output_attentions=True).attentions
        model.set_attn_implementation("sdpa")
        monkeypatch.setitem(tf.AttentionInterface._global_mapping, "sdpa", own_function)
        model(ids)
    assert len(theirs) == 2 and not attentions
