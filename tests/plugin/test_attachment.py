import copy
import gc
import json
import pickle
import weakref

import pytest
import torch
import transformers as tf

import hf_specsample
from hf_specsample import SpeculativeConfig, enable, last_stats
from hf_specsample.plugin.checkpoints.checkpoint import Checkpoint

from .. import families, toys
from ..oracle import COUPLED, SAMPLED, plain, speculative

KWARGS = toys.prompts(4, 7) | SAMPLED


@pytest.fixture
def folder(tmp_path):
    """A perfect draft for `toys.causal_lm()`."""
    toys.causal_lm().save_pretrained(tmp_path / "self")
    return tmp_path / "self"


@pytest.fixture
def loads(monkeypatch):
    names, load = [], Checkpoint.load
    monkeypatch.setattr(Checkpoint, "load", lambda self, **options: names.append(self.name) or load(self, **options))
    return names


def length(model):
    return len(last_stats(model).accepted_by_position)


@pytest.mark.parametrize("wrap", [lambda model: model, families.adapted], ids=["plain", "peft"])
def test_every_call_speculates_until_none_is_attached(wrap):
    target = wrap(toys.causal_lm())
    expected, names = plain(target, **KWARGS), list(target.state_dict())
    enable(target, toys.perturbed(target, 0), **COUPLED)
    assert torch.equal(plain(target, **KWARGS), expected) and last_stats(target).acceptance_rate == 1
    assert torch.equal(speculative(target, None, config=None, **KWARGS), expected) and last_stats(target).accepted
    assert list(target.state_dict()) == names
    stats = last_stats(target)
    assert torch.equal(plain(enable(target, None), **KWARGS), expected) and last_stats(target) is stats


@pytest.mark.parametrize(
    "arguments",
    [
        dict(speculative_config=dict(draft_length=2)),
        dict(speculative_config=SpeculativeConfig(draft_length=2)),
        dict(num_assistant_tokens=2),
        dict(prompt_lookup_num_tokens=2),
    ],
)
def test_a_call_overrides_the_options_one_by_one(arguments):
    target, draft = toys.pair(noise=0)
    expected = plain(target, 5, **KWARGS)
    enable(target, draft, seed=5, lookup=False, **COUPLED)
    assert torch.equal(plain(target, **KWARGS, **arguments), expected)
    assert length(target) == 2 and last_stats(target).accepted


def test_a_calls_draft_goes_before_the_attached_one(folder):
    target, draft = toys.pair()
    passes = []
    draft.lm_head.register_forward_hook(lambda *_: passes.append(1))
    enable(target, draft, **COUPLED)
    for arguments in (
        dict(assistant_model=toys.causal_lm(), speculative_config=dict(draft="never/fetched")),
        dict(speculative_config=dict(draft=folder)),
        dict(speculative_config=dict(draft=None, lookup=True)),
        dict(assistant_early_exit=1),
    ):
        plain(target, **KWARGS, **arguments)
        assert last_stats(target).fallback is None and not passes
    with pytest.raises(ValueError, match="not both"):
        plain(target, assistant_early_exit=1, speculative_config=dict(draft=folder), **KWARGS)


def test_a_call_left_to_stock_generate_keeps_its_own_seed():
    target, beams = families.adapted(toys.causal_lm()), dict(num_beams=2, **KWARGS)
    expected = plain(target, 5, **beams)
    enable(target, toys.causal_lm(), seed=1)
    with pytest.warns(UserWarning, match="beam search"):
        assert torch.equal(plain(target, speculative_config=dict(seed=5), **beams), expected)


def test_a_named_draft_loads_once_beside_the_target(folder, loads, monkeypatch):
    target = toys.causal_lm()
    expected = plain(target, **KWARGS)
    monkeypatch.chdir(folder.parent)
    assert torch.equal(speculative(target, None, config=COUPLED | dict(draft="./self"), **KWARGS), expected)
    enable(target, "./self", **COUPLED)
    monkeypatch.chdir(folder)
    assert torch.equal(plain(target, **KWARGS), expected) and last_stats(target).acceptance_rate == 1
    assert loads == [str(folder)]


def test_a_name_in_a_generation_config_is_not_loaded_unasked(folder, loads):
    target = enable(toys.causal_lm(), None)
    target.generation_config.speculative_config = dict(draft=str(folder), draft_length=2, lookup=True)
    for arguments in ({}, dict(generation_config=copy.deepcopy(target.generation_config))):
        target.generate(**toys.prompts(), **arguments)
        assert "named only by a generation config" in last_stats(target).fallback and not loads
    plain(enable(target, folder, draft_length=3), **KWARGS)
    assert last_stats(target).fallback is None and length(target) == 3 and len(loads) == 1


def test_a_named_draft_runs_no_code_of_its_own(folder):
    (folder / "own.py").write_text("raise SystemExit('it ran')")
    (folder / "config.json").write_text(json.dumps(dict(model_type="own", auto_map=dict(AutoConfig="own.Config"))))
    with pytest.raises(ValueError, match="load it with trust_remote_code=True and pass the model"):
        enable(toys.causal_lm(), folder)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("named", [False, True])
def test_a_copy_keeps_the_draft(clone, named, folder):
    target = enable(toys.causal_lm(), folder if named else toys.causal_lm(), **COUPLED)
    twin = clone(target)
    assert torch.equal(plain(twin, **KWARGS), plain(hf_specsample.disable(target), **KWARGS))
    assert last_stats(twin).acceptance_rate == 1


def test_a_model_pickled_before_there_were_attachments_still_loads(monkeypatch):
    target, draft = toys.pair(noise=0)
    with monkeypatch.context() as patch:
        patch.setattr(type(enable(target, None).generate), "__getstate__", lambda _: dict(model=target, previous=None))
        stored = pickle.dumps(target)
    twin = pickle.loads(stored)
    assert torch.equal(plain(twin, assistant_model=draft, speculative_config=COUPLED, **KWARGS), plain(twin, **KWARGS))


@pytest.mark.parametrize("named", [False, True])
def test_del_frees_the_model_and_its_draft_at_once(named, folder):
    target = enable(toys.causal_lm(), folder if named else toys.causal_lm(), **COUPLED)
    plain(target, **KWARGS)
    drafts = [draft for _, draft in hf_specsample.memory.memory_of(target).drafts.values()]
    references = [weakref.ref(model) for model in (target, *(drafts or [target.generate.attached.draft]))]
    gc.collect()
    gc.disable()
    try:
        del target, drafts
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("draft", "options", "message"),
    [
        (3, {}, "draft must be"),
        ("", {}, "draft must be"),
        (torch.nn.Linear(1, 1), {}, "draft must be a model that can generate"),
        ("./no/such/folder", {}, "neither a folder nor"),
        (None, dict(sead=1), "no option 'sead'"),
        ("self", dict(draft_length=-1), "draft_length must be"),
    ],
)
def test_a_bad_argument_is_named_and_changes_nothing(draft, options, message):
    target = toys.causal_lm()
    with pytest.raises((TypeError, ValueError, OSError), match=message):
        enable(target, draft, **options)
    assert "generate" not in vars(target)


def test_the_target_is_not_its_own_draft():
    target = toys.causal_lm()
    with pytest.raises(ValueError, match='pass "self"'):
        enable(target, target)


def saved_with(tokenizer, folder, model=None):
    for part in (model or toys.causal_lm(), tokenizer):
        part.save_pretrained(folder)
    return str(folder)


def reversed_twin():
    """`toys.causal_lm()` in the ids of the reversed tokenizer: a perfect draft, but only through text."""
    twin, order = toys.causal_lm(), [0, 1, 2, *range(toys.VOCAB - 1, 2, -1)]
    for layer in (twin.get_input_embeddings(), twin.get_output_embeddings()):
        layer.weight.data = layer.weight.data[order]
    return twin


@pytest.mark.parametrize("route", ["enable", "config", "load_pair", "the call's tokenizer"])
def test_a_named_draft_with_another_tokenizer_drafts_through_text(route, tmp_path):
    name = saved_with(toys.tokenizer(), tmp_path / "target")
    other = saved_with(toys.tokenizer(reverse=True), tmp_path / "draft", reversed_twin())
    target, arguments = tf.AutoModelForCausalLM.from_pretrained(name), dict(speculative_config=COUPLED)
    if route == "enable":
        enable(target, other)
    elif route == "config":
        arguments["speculative_config"] = COUPLED | dict(draft=other)
    elif route == "load_pair":
        target, arguments["assistant_model"], _ = hf_specsample.load_pair(
            name, other, other_tokenizer=True, device_map="cpu"
        )
    else:
        target, arguments["tokenizer"] = enable(toys.causal_lm(), other), toys.tokenizer()
    call = dict(toys.prompts(), max_new_tokens=20, suppress_tokens=[0, 1, 2])
    assert torch.equal(hf_specsample.generate(target, **call, **arguments), toys.causal_lm().generate(**call))
    assert last_stats(target).fallback is None and last_stats(target).accepted >= 10


def test_an_encoder_decoder_refuses_a_named_draft_with_another_tokenizer(tmp_path):
    config = tf.T5Config(vocab_size=toys.VOCAB, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=1)
    model = toys.seeded(lambda: tf.T5ForConditionalGeneration(config))
    target = type(model).from_pretrained(saved_with(toys.tokenizer(), tmp_path / "target", model))
    with pytest.raises(ValueError, match="different tokenizers; an encoder-decoder"):
        enable(target, saved_with(toys.tokenizer(reverse=True), tmp_path / "draft", model))


def test_loading_a_named_adapter_leaves_the_seed_alone(folder, tmp_path):
    families.adapted(tf.AutoModelForCausalLM.from_pretrained(folder)).save_pretrained(tmp_path / "adapter")
    target = toys.causal_lm()
    actual = speculative(target, None, config=COUPLED | dict(draft=tmp_path / "adapter"), **KWARGS)
    assert torch.equal(actual, plain(target, **KWARGS))


def test_a_pipeline_speculates_without_being_told():
    target, draft = toys.pair()
    pipe = tf.pipeline("text-generation", target, tokenizer=toys.tokenizer(), max_new_tokens=15, do_sample=False)
    expected = pipe("one")
    enable(pipe.model, draft, draft_length=3)
    assert pipe("one") == expected and length(target) == 3 and last_stats(target).accepted
