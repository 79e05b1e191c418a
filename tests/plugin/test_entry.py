import copy
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers as tf

import hf_specsample
from hf_specsample import SpeculativeConfig, last_stats

from .. import families, toys
from ..oracle import COUPLED, GREEDY, SAMPLED, plain, speculative

KWARGS = toys.prompts() | SAMPLED


@pytest.mark.parametrize("wrap", [lambda model: model, families.adapted], ids=["plain", "peft"])
def test_enable_is_idempotent_and_reversible(wrap):
    target = wrap(toys.causal_lm())
    draft, expected = toys.perturbed(target), plain(target, **KWARGS)
    signature, before = inspect.signature(target.generate), [set(vars(module)) for module in target.modules()]
    assert hf_specsample.enable(hf_specsample.enable(target), None) is target
    assert inspect.signature(target.generate) == signature
    assert torch.equal(plain(target, speculative_config=None, **KWARGS), expected) and last_stats(target) is None
    assert torch.equal(plain(target, assistant_model=draft, speculative_config=COUPLED, **KWARGS), expected)
    assert torch.equal(speculative(target, draft, **KWARGS), expected) and last_stats(target).accepted
    hf_specsample.disable(hf_specsample.disable(target))
    assert [set(vars(module)) for module in target.modules()] == before


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_an_enabled_model_is_its_own(clone, tmp_path):
    target, draft = toys.pair()
    expected = plain(hf_specsample.enable(target, None), assistant_model=draft, **KWARGS)
    twin = clone(target)
    target.lm_head.weight.data.neg_()
    assert torch.equal(plain(twin, assistant_model=draft, **KWARGS), expected) and last_stats(twin).rounds
    twin.save_pretrained(tmp_path)
    assert torch.equal(plain(tf.AutoModelForCausalLM.from_pretrained(tmp_path), **KWARGS), expected)


def test_the_mixin():
    class Fast(hf_specsample.SpeculativeSamplingMixin, tf.LlamaForCausalLM):
        pass

    target, draft = toys.pair(noise=0)
    model = Fast(target.config).eval()
    model.load_state_dict(target.state_dict())
    actual = plain(model, assistant_model=draft, speculative_config=SpeculativeConfig(**COUPLED), **KWARGS)
    assert torch.equal(actual, plain(target, **KWARGS)) and last_stats(model).acceptance_rate == 1
    with pytest.raises(TypeError, match="before the model class"):
        type("Backwards", (tf.LlamaForCausalLM, hf_specsample.SpeculativeSamplingMixin), {})


def test_positional_arguments_and_a_generation_config_that_stays_as_it_was():
    (target, draft), ids = toys.pair(noise=0), toys.prompts()["input_ids"]
    config = tf.GenerationConfig(max_new_tokens=13, stop_strings=["never"], num_assistant_tokens=9)
    before = config.to_dict()
    arguments = (ids, config, None, None, None, None, draft)
    actual = hf_specsample.generate(target, *arguments, num_assistant_tokens=2, tokenizer=toys.tokenizer())
    assert torch.equal(actual, target.generate(ids, config, tokenizer=toys.tokenizer()))
    assert (last_stats(target).rounds, last_stats(target).verification) == (5, "rejection")
    assert config.to_dict() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(config=dict(draft_length=True)), "draft_length must be"),
        (dict(config=dict(verification="quick")), "verification must be"),
        (dict(config=dict(sead=1)), "no option 'sead'"),
        (dict(config="auto"), "speculative_config must be"),
        (dict(config=None, num_assistant_tokens=-2), "num_assistant_tokens must be"),
        (dict(num_assistant_tokens=2), "contradicts"),
        (dict(config=dict(lookup=False), prompt_lookup_num_tokens=2), "switches off"),
        (dict(assistant_early_exit=1), "not both"),
        (dict(assistant_tokenizer=toys.tokenizer()), "pass tokenizer="),
        (dict(draft="gpt2"), "assistant_model must be a model"),
    ],
)
def test_a_bad_option_is_named(options, message):
    target, draft = toys.pair()
    with pytest.raises((TypeError, ValueError), match=message):
        speculative(target, **{"draft": draft} | options, **KWARGS)


@pytest.mark.parametrize("options", [dict(draft_length=3), dict(draft_length=3, verification="block", lookup=True), {}])
def test_with_a_seed_threads_equal_their_serial_runs_and_the_global_generator_is_untouched(options):
    target, draft = toys.pair()
    draft.train()

    def run(seed):
        config = dict(seed=seed, **options)
        return hf_specsample.generate(
            target, assistant_model=draft, speculative_config=config, max_new_tokens=25, **KWARGS
        ).tolist()

    state = torch.get_rng_state()
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(run, range(8)))
    assert together == [run(seed) for seed in range(8)] and together[0] != together[1]
    assert torch.equal(torch.get_rng_state(), state) and draft.training


def test_beam_search_runs_without_the_draft_and_honours_the_seed():
    target, draft = toys.pair()
    beams = dict(num_beams=2, return_dict_in_generate=True, **KWARGS)
    expected = plain(target, 5, **beams).sequences
    with pytest.warns(UserWarning, match="beam search"):
        output = speculative(target, draft, 0, dict(seed=5), fallback="beam search", **beams)
    assert torch.equal(output.sequences, expected)
    assert torch.equal(torch.get_rng_state(), torch.manual_seed(0).get_state())
    assert str(output.speculative_stats) == "no speculation: beam search does not use a draft; pass num_beams=1"


@pytest.mark.parametrize(
    ("options", "reason", "keeps_draft"),
    [
        (dict(cache_implementation="paged"), "paged", False),
        (dict(token_healing=True), "token healing", False),
        (dict(synced_gpus=True), "synced_gpus", False),
        (dict(speculation_type="dflash"), "DFlash", True),
        (dict(assistant_ensemble_weight=0.5), "inexact by design", True),
        (dict(custom_generate=print), "custom_generate", True),
    ],
)
def test_what_is_not_handled_goes_to_stock_generate(options, reason, keeps_draft):
    target, draft = toys.pair()
    target.generate = lambda **kwargs: kwargs
    with pytest.warns(UserWarning, match=reason):
        received = speculative(target, draft, fallback=reason, **options)
    assert received == options | dict(max_new_tokens=20) | (dict(assistant_model=draft) if keeps_draft else {})


def test_the_text_pipeline_in_batches():
    target, draft = toys.pair()
    pipe = tf.pipeline("text-generation", target, tokenizer=toys.tokenizer())
    texts, kwargs = ["one", "and another", "3"], dict(max_new_tokens=15, batch_size=2, **GREEDY)
    expected = pipe(texts, **kwargs)
    hf_specsample.enable(target, None)
    assert pipe(texts, assistant_model=draft, speculative_config=COUPLED, **kwargs) == expected
    assert last_stats(target).accepted


@pytest.mark.hub
def test_the_speech_pipeline_with_timestamps():
    pipe = tf.pipeline("automatic-speech-recognition", "openai/whisper-tiny", dtype=torch.float32)
    sound = torch.sin(torch.arange(33 * 16_000) ** 1.2 / 50).numpy()  # over 30 s, so it is decoded in parts
    options = dict(num_beams=1, max_new_tokens=12, language="en")
    expected = pipe(sound, return_timestamps=True, generate_kwargs=options)
    options |= dict(assistant_model=copy.deepcopy(pipe.model), num_assistant_tokens=3)
    hf_specsample.enable(pipe.model, None)
    assert pipe(sound, return_timestamps=True, generate_kwargs=options) == expected
    assert last_stats(pipe.model).acceptance_rate > 0.5 and last_stats(pipe.model).fallback is None


def test_lengths_as_stock_generate_takes_them():
    target, draft = toys.pair(noise=0)
    speculative(target, draft, 0, dict(seed=np.int64(1)), num_assistant_tokens=np.int64(3), **KWARGS)
    assert len(last_stats(target).accepted_by_position) == 3
    speculative(target, draft, 0, None, num_assistant_tokens=5, prompt_lookup_num_tokens=2, **KWARGS)
    assert len(last_stats(target).accepted_by_position) == 2


def test_a_length_with_nothing_to_draft_from_says_so():
    with pytest.warns(UserWarning, match="no draft, and lookup is off"):
        speculative(toys.causal_lm(), None, fallback="no draft", **KWARGS)


def test_a_vocabulary_that_padding_cannot_explain_is_warned_of():
    with pytest.warns(UserWarning, match="assistant_tokenizer"):
        speculative(toys.causal_lm(), toys.causal_lm(vocab_size=2000), **KWARGS)
