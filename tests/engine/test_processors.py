import json

import pytest
import torch
import transformers as tf
import xgrammar
from hypothesis import given, settings
from hypothesis import strategies as st

import hf_specsample
from hf_specsample.engine.processors import apply
from hf_specsample.sampling.nucleus import outside_nucleus

from .. import toys
from ..oracle import SAMPLED, assert_same, both_modes, plain, speculative


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.integers(0, 999), st.floats(0, 1), st.integers(1, 3), st.sampled_from([0.01, 1, 9]), st.booleans())
def test_fast_top_p_equals_the_stock_one(seed, top_p, keep, spread, masked):
    scores = torch.randn(2, 5000, generator=torch.Generator().manual_seed(seed)) * spread
    scores = scores.bfloat16().float() if seed % 2 else scores  # with and without ties
    scores[:, 40:] -= torch.inf if masked else 0
    warper = tf.TopPLogitsWarper(top_p, min_tokens_to_keep=keep)
    assert torch.equal(apply([warper], None, scores), warper(None, scores))


@pytest.mark.parametrize(("top_p", "kept"), [(0.3, [7]), (0.5, None), (0.7, [7, 8, 9])])
def test_top_p_sorts_indices_only_when_the_cut_splits_a_tie(monkeypatch, top_p, kept):
    scores = torch.full((1, 5000), 0.2 / 4997)
    scores[0, 7:10] = torch.tensor([0.4, 0.2, 0.2])
    if kept is None:
        assert outside_nucleus(scores.log(), top_p, 1) is None
        return
    monkeypatch.delattr(torch, "sort")
    processed = apply([tf.TopPLogitsWarper(top_p)], None, scores.log())
    assert processed[0].isfinite().nonzero()[:, 0].tolist() == kept


def test_rows_with_and_without_ties_at_the_cut_equal_the_stock_top_p():
    scores = torch.randn(6, 4096, generator=torch.Generator().manual_seed(0))
    scores[::2] = scores[::2].round()
    warper = tf.TopPLogitsWarper(0.9)
    assert [outside_nucleus(row[None], 0.9, 1) is None for row in scores] == [True, False] * 3
    assert torch.equal(apply([warper], None, scores), warper(None, scores))


def test_fast_top_p_passes_nan_on():
    scores, warper = torch.full((1, 5000), torch.nan), tf.TopPLogitsWarper(0.9)
    assert apply([warper], None, scores).isnan().any()


@pytest.mark.parametrize(
    "setting",
    [
        dict(top_k=5),
        dict(min_p=0.1),
        dict(typical_p=0.8),
        dict(epsilon_cutoff=0.01, eta_cutoff=0.02),
        dict(repetition_penalty=1.5, no_repeat_ngram_size=2),
        dict(bad_words_ids=[[5], [6, 7]], sequence_bias=[[[9], 2.0]]),
        dict(min_new_tokens=12, eos_token_id=list(range(10, 50))),
        dict(forced_eos_token_id=2, begin_suppress_tokens=list(range(40)), renormalize_logits=True),
        dict(guidance_scale=1.3),
        dict(prefix_allowed_tokens_fn=lambda row, ids: [t for t in range(90) if (t + len(ids)) % 9]),
        dict(watermarking_config=tf.WatermarkingConfig(bias=0.5)),
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_built_in_processors(setting):
    assert_same(*toys.pair(noise=0.02), **toys.prompts(6), **SAMPLED | setting)


class Witness(tf.TemperatureLogitsWarper):
    """A subclass of a stateless processor that keeps state, and draws random numbers."""

    def __init__(self):
        super().__init__(0.9)
        self.calls = []

    def __call__(self, input_ids, scores):
        self.calls.append((input_ids.tolist(), float(torch.rand(()))))
        return super().__call__(input_ids, scores)


@both_modes
def test_a_stateful_processor_sees_the_calls_of_plain_generate(mode):
    (target, draft), expected, actual = toys.pair(noise=0.02), Witness(), Witness()
    kwargs = dict(eos_token_id=list(range(8, 14)), **toys.prompts(4, 7), **mode)
    plain(target, logits_processor=[expected], **kwargs)
    speculative(target, draft, logits_processor=[actual], **kwargs)
    assert actual.calls == expected.calls
    assert hf_specsample.last_stats(target).accepted


@pytest.mark.parametrize("rule", ["rejection", "block"])
def test_a_stateful_processor_never_sees_a_rejected_prefix(rule):
    (target, draft), witness = toys.pair(noise=0.1), Witness()
    config = dict(draft_length=3, verification=rule)
    ids = speculative(target, draft, 0, config, logits_processor=[witness], **toys.prompts(5, 5), **SAMPLED)
    assert [seen for seen, _ in witness.calls] == [ids[:, :end].tolist() for end in range(5, 25)]
    assert hf_specsample.last_stats(target).verification == "rejection"


def test_a_grammar_engine_writes_valid_json_in_fewer_passes():
    (target, draft), tokenizer = toys.pair(noise=0.02), toys.tokenizer()
    digits = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 9}, "maxItems": 2}
    fields = {"name": {"type": "string", "minLength": 25, "maxLength": 30}, "digits": digits}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    info = xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=toys.VOCAB)
    grammar = xgrammar.GrammarCompiler(info).compile_json_schema(json.dumps(schema), any_whitespace=False)

    def fresh():
        return dict(logits_processor=[xgrammar.contrib.hf.LogitsProcessor(grammar)])

    kwargs = dict(max_new_tokens=120, eos_token_id=2, suppress_tokens=[0, 1], **toys.prompts(4), **SAMPLED)
    assert_same(target, draft, fresh=fresh, **kwargs)
    text = tokenizer.decode(speculative(target, draft, **kwargs, **fresh())[0, 4:], skip_special_tokens=True)
    assert set(json.loads(text)) == set(fields)
