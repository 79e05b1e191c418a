"""Every way in which transformers' loader calls an exported folder."""

import dataclasses
import os
import shutil
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers as tf

import hf_specsample
from hf_specsample.tools.hub import contents, publish

from ... import toys
from . import saved

SAMPLING = dict(do_sample=True, max_new_tokens=16, return_dict_in_generate=True)
FIXED = dict(draft_length=3, verification="coupled")


def through(folder):
    return dict(custom_generate=str(folder), trust_remote_code=True)


def sample(model, *args, **kwargs):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(3)
        return model.generate(*args, **SAMPLING | kwargs)


def assert_speculated_exactly(output, plain):
    assert torch.equal(output.sequences, plain.sequences)
    stats = output.speculative_stats
    assert stats.fallback is None and stats.accepted > 0


def carrying(model, exported, folder):
    """`model` loaded from a repository that holds the export too."""
    model.save_pretrained(folder)
    shutil.copytree(exported / "custom_generate", folder / "custom_generate")
    return type(model).from_pretrained(folder, trust_remote_code=True)


@pytest.mark.parametrize("config", [FIXED, hf_specsample.SpeculativeConfig(**FIXED)], ids=["dict", "installed class"])
def test_a_plain_model_speculates_and_is_left_as_it_was(exported, config):
    (target, draft), inputs = toys.pair(), toys.prompts(7, 4)
    output = sample(target, **inputs, **through(exported), assistant_model=draft, speculative_config=config)
    assert_speculated_exactly(output, sample(target, **inputs))
    assert len(output.speculative_stats.accepted_by_position) == 3
    assert "generate" not in vars(target)


def test_a_newer_config_works_while_its_new_options_are_unset(exported):
    newer = dataclasses.make_dataclass("Newer", [("draft_length", object, "auto"), ("novelty", bool, False)])
    (target, draft), inputs = toys.pair(), toys.prompts()
    output = sample(target, **inputs, **through(exported), assistant_model=draft, speculative_config=newer(2))
    assert len(output.speculative_stats.accepted_by_position) == 2


def test_without_a_draft_it_is_stock_generate(exported):
    target, inputs = toys.causal_lm(), toys.prompts()
    output = sample(target, **inputs, **through(exported))
    assert torch.equal(output.sequences, sample(target, **inputs).sequences)
    assert not hasattr(output, "speculative_stats")


def test_none_still_overrides_the_models_own_setting(exported):
    (target, draft), inputs = toys.pair(), toys.prompts()
    plain = sample(target, **inputs)
    target.generation_config.eos_token_id = int(plain.sequences[0, 8])
    output = sample(target, **inputs, **through(exported), assistant_model=draft, eos_token_id=None)
    assert torch.equal(output.sequences, plain.sequences)


def test_the_loaders_options_do_not_reach_the_model(exported):
    (target, draft), inputs = toys.pair(), toys.prompts()
    options = dict(revision="main", local_files_only=True, assistant_model=draft, speculative_config=FIXED)
    assert_speculated_exactly(sample(target, **inputs, **through(exported), **options), sample(target, **inputs))


@pytest.mark.filterwarnings("error:hf_specsample is not speculating")
def test_an_enabled_model_speculates_through_the_export(exported):
    (target, draft), inputs = toys.pair(), toys.prompts()
    hf_specsample.enable(target, None)
    output = sample(target, **inputs, **through(exported), assistant_model=draft, speculative_config=FIXED)
    assert_speculated_exactly(output, sample(target, **inputs))
    assert len(output.speculative_stats.accepted_by_position) == 3


@pytest.mark.parametrize(
    "adapter",
    [
        peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, lora_alpha=1),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ],
    ids=["lora", "prompt tuning"],
)
@pytest.mark.filterwarnings("ignore:Position ids are not supported")
def test_a_peft_model_keeps_its_adapter(exported, adapter):
    (base, draft), inputs = toys.pair(), toys.prompts()
    unadapted = sample(base, **inputs)
    target = toys.seeded(lambda: peft.get_peft_model(base, adapter))
    output = sample(target, **inputs, **through(exported), assistant_model=draft, speculative_config=FIXED)
    assert_speculated_exactly(output, sample(target, **inputs))
    assert not torch.equal(output.sequences, unadapted.sequences)


@pytest.mark.parametrize("carried", [False, True], ids=["named in the call", "carried"])
def test_whisper_keeps_its_rule_for_the_first_token(exported, tmp_path, carried):
    target, draft = saved.whisper_pair()
    features = torch.randn(1, 80, 100, generator=torch.Generator().manual_seed(0))
    settings = dict(max_new_tokens=12, return_dict_in_generate=True)
    unsuppressed = target.generate(features, **settings).sequences
    target.generation_config.begin_suppress_tokens = [int(unsuppressed[0, 1])]
    plain = target.generate(features, **settings)
    assert plain.sequences[0, 1] != unsuppressed[0, 1]

    target, route = (carrying(target, exported, tmp_path), {}) if carried else (target, through(exported))
    passes = []
    draft.model.decoder.register_forward_hook(lambda *_: passes.append(1))
    output = target.generate(features, **settings, **route, assistant_model=draft, speculative_config=FIXED)
    assert torch.equal(output.sequences, plain.sequences)
    assert passes


@pytest.mark.parametrize("also", ["nothing", "enabled", "named in the call"])
def test_a_model_repository_can_carry_the_folder(exported, tmp_path, also):
    (original, draft), ids = toys.pair(), toys.prompts()["input_ids"]
    target, plain = carrying(original, exported, tmp_path), sample(original, ids)
    if also == "enabled":
        hf_specsample.enable(target, None)
    route = through(exported) if also == "named in the call" else {}
    assert_speculated_exactly(sample(target, ids, **route, assistant_model=draft, speculative_config=FIXED), plain)
    assert torch.equal(sample(target, ids).sequences, plain.sequences)


def test_different_exports_and_the_installed_package_coexist(exported, tmp_path):
    files = contents.repository_files("other")
    files["custom_generate/sources.py"] = files["custom_generate/sources.py"].replace(" rounds (", " laps (")
    publish.write(files, tmp_path / exported.name)
    (target, draft), inputs = toys.pair(), toys.prompts()
    folders = (exported, tmp_path / exported.name, exported)
    stats = [sample(target, **inputs, **through(each), assistant_model=draft).speculative_stats for each in folders]
    assert ["laps" in str(each) for each in stats] == [False, True, False]
    assert not any(isinstance(each, hf_specsample.SpeculativeStats) for each in stats)


def test_the_cards_examples_run(exported, tmp_path):
    card = (exported / "README.md").read_text()
    code = "".join(block.split("```")[0] for block in card.split("```python\n")[1:])
    target, draft = saved.chat_pair(tmp_path)
    names = {}
    exec(code.replace(contents.TARGET, target).replace(contents.DRAFT, draft), names)
    plain = tf.AutoModelForCausalLM.from_pretrained(target).generate(**names["inputs"], max_new_tokens=64)
    assert torch.equal(names["output"].sequences, plain) and torch.equal(names["ids"], plain)
    assert names["output"].speculative_stats.drafted


def test_an_export_uses_its_own_kernels_and_caches_their_compiled_code(exported):
    pytest.importorskip("numba")
    target, inputs, forwards = toys.causal_lm(intermediate_size=2048, num_hidden_layers=1), toys.prompts(), []
    plain = sample(target, **inputs, do_sample=False)
    layer = target.model.layers[0].mlp.up_proj
    layer.register_forward_hook(lambda layer, *_: forwards.append(layer.forward))
    output = sample(target, **inputs, **through(exported), do_sample=False, speculative_config=dict(draft_length=0))
    assert torch.equal(output.sequences, plain.sequences)
    kernels = sys.modules[type(forwards[-1]).__module__]
    assert kernels.__name__.startswith("hf_specsample_")
    assert list(Path(os.environ.get("NUMBA_CACHE_DIR") or Path(kernels.__file__).parents[2]).rglob("*.nbc"))
