"""Settings that arrive in a generation config rather than as keywords."""

import pytest
import torch
import transformers as tf

import hf_specsample
from hf_specsample import SpeculativeLogitsProcessor, SpeculativeSampler, last_stats

from .. import toys
from ..clocks import priced
from ..oracle import SAMPLED, plain, speculative


def call(target, draft, config, **kwargs):
    torch.manual_seed(0)
    return hf_specsample.generate(target, assistant_model=draft, generation_config=config, **toys.prompts(), **kwargs)


@pytest.mark.parametrize("length", [1, 3, 20])
def test_a_length_in_a_passed_config_acts_as_the_keyword_does(length):
    target, draft = toys.pair(noise=0)
    config = tf.GenerationConfig(max_new_tokens=2 * length + 3, num_assistant_tokens=length, **SAMPLED)
    actual = call(target, draft, config)
    assert (last_stats(target).accepted_by_position, last_stats(target).verification) == ([2] * length, "rejection")
    settings = dict(max_new_tokens=2 * length + 3, num_assistant_tokens=length, **toys.prompts(), **SAMPLED)
    assert torch.equal(actual, speculative(target, draft, 0, None, **settings))


@pytest.mark.parametrize("option", [dict(num_assistant_tokens=2), dict(speculative_config=dict(draft_length=2))])
def test_the_calls_own_length_goes_before_the_configs(option):
    target, draft = toys.pair(noise=0)
    call(target, draft, tf.GenerationConfig(max_new_tokens=13, num_assistant_tokens=5), **option)
    assert last_stats(target).accepted_by_position == [4, 4]


@pytest.mark.parametrize("passed", [False, True], ids=["saved", "passed on, as by a pipeline"])
def test_a_length_saved_with_the_model_leaves_the_length_tuned(passed):
    target, draft = toys.pair(noise=0)
    target.generation_config.num_assistant_tokens = 1
    arguments = dict(generation_config=target.generation_config) if passed else {}
    with priced():
        speculative(target, draft, 0, None, max_new_tokens=40, **toys.prompts(), **arguments)
    assert last_stats(target).tokens_per_round > 2


@pytest.mark.parametrize(("size", "length"), [(None, 2), (3, 3)], ids=["made with it", "called with it"])
def test_a_pipelines_length_is_used(size, length):
    target, draft = toys.pair(noise=0)
    settings = dict(assistant_model=draft, num_assistant_tokens=2, max_new_tokens=13, do_sample=False)
    pipe = tf.pipeline("text-generation", hf_specsample.enable(target, None), tokenizer=toys.tokenizer(), **settings)
    pipe("once", **dict(num_assistant_tokens=size) if size else {})
    assert last_stats(target).accepted_by_position == [12 // (length + 1)] * length


@pytest.mark.parametrize(
    "saved", [dict(repetition_penalty=1.5), dict(no_repeat_ngram_size=1)], ids=lambda s: next(iter(s))
)
def test_the_measuring_processor_under_a_saved_penalty(saved):
    target, draft = toys.pair(noise=0)
    target.generation_config.update(**saved)
    processor = SpeculativeLogitsProcessor(draft, SpeculativeSampler())
    plain(target, max_new_tokens=50, logits_processor=[processor], **toys.prompts())
    assert processor.stats.acceptance_rate == 1


def test_the_measuring_processor_names_an_earlier_one_that_the_draft_cannot_see():
    target, draft = toys.pair(noise=0)
    call = dict(prefix_allowed_tokens_fn=lambda row, ids: list(range(10)), **toys.prompts())
    with pytest.warns(UserWarning, match="PrefixConstrainedLogitsProcessor"):
        plain(target, logits_processor=[SpeculativeLogitsProcessor(draft, SpeculativeSampler())], **call)
