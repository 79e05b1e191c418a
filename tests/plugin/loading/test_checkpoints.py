"""Adapters and revisions load as the model that was saved."""

import hashlib
import json
import shutil

import huggingface_hub
import peft
import pytest
import torch
import transformers as tf

from hf_specsample import enable, last_stats, load_pair
from hf_specsample.plugin.checkpoints.checkpoint import Checkpoint
from hf_specsample.plugin.checkpoints.named import named_draft

from ... import families, toys
from ...drafters.heads import toys as heads

IDS = toys.prompts()["input_ids"]
PLACEMENTS = dict(resident=dict(device_map="cpu"), offloaded=dict(max_memory={"cpu": "150KB"}, cache_tokens=0))


def save(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return str(folder)


def tuned(base, config=None, **settings):
    settings = dict(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], init_lora_weights=False) | settings
    return toys.seeded(lambda: peft.get_peft_model(base, config or peft.LoraConfig(**settings)))


def loaded_base(folder, **settings):
    return tf.AutoModelForCausalLM.from_pretrained(save(folder, toys.causal_lm(**settings), toys.tokenizer()))


@torch.no_grad()
def assert_same_model(actual, expected, ids=IDS):
    torch.testing.assert_close(actual(input_ids=ids).logits, expected(input_ids=ids).logits)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Gives the folder of a branch in a cache of the test's own, which is read offline. Its name is the commit."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "default"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def snapshot(name, branch="main", cache="default"):
        repository = tmp_path / cache / f"models--{name.replace('/', '--')}"
        commit = hashlib.sha1(branch.encode()).hexdigest()
        (repository / "refs").mkdir(parents=True, exist_ok=True)
        (repository / "refs" / branch).write_text(commit)
        return repository / "snapshots" / commit

    return snapshot


@pytest.mark.parametrize("kind", [tf.AutoModelForCausalLM, tf.AutoModelForImageTextToText], ids=["text", "whole"])
def test_an_adapter_gets_the_part_of_a_multimodal_model_that_it_was_trained_on(kind, tmp_path):
    vision = dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=2, out_hidden_size=32, patch_size=4)
    config = tf.Qwen3_5Config(text_config=families.decoder("qwen3_5_text").config.to_dict(), vision_config=vision)
    base = save(tmp_path / "base", toys.seeded(lambda: tf.Qwen3_5ForConditionalGeneration(config)), toys.tokenizer())
    expected = tuned(kind.from_pretrained(base))
    adapter = save(tmp_path / "adapter", expected)
    target, draft, _ = load_pair(adapter, adapter, max_memory={"cpu": "1GB"})
    for model in (target, draft, named_draft(adapter, toys.causal_lm())):
        assert_same_model(model, expected)
    if kind is tf.AutoModelForCausalLM:
        assert isinstance(Checkpoint.find(adapter).processor(), tf.PreTrainedTokenizerBase)


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize(
    ("rows", "tied", "settings"),
    [
        (98, False, dict(modules_to_save=["embed_tokens", "lm_head"])),
        (98, True, {}),
        (128, False, dict(target_modules=["embed_tokens", "lm_head", "q_proj"])),
    ],
    ids=["trained", "tied", "padded"],
)
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapter_with_added_tokens(rows, tied, settings, placement, tmp_path):
    base, tokenizer = loaded_base(tmp_path / "base", num_hidden_layers=6, tie_word_embeddings=tied), toys.tokenizer()
    tokenizer.add_tokens(["<a>", "<b>"])
    base.resize_token_embeddings(rows, mean_resizing=False)
    expected = tuned(base, **settings)
    adapter = save(tmp_path / "adapter", expected, tokenizer)
    target, _, tokenizer = load_pair(adapter, **PLACEMENTS[placement])
    assert any(weight.is_meta for weight in target.parameters()) == (placement == "offloaded")
    assert_same_model(target, expected, tokenizer("x<a>y<b>", return_tensors="pt").input_ids)


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(task_type="CAUSAL_LM", use_dora=True, init_lora_weights=False),
        peft.LoraConfig(task_type="CAUSAL_LM", trainable_token_indices=[5], init_lora_weights=False),
        peft.IA3Config(task_type="CAUSAL_LM", init_ia3_weights=False),
        peft.VeraConfig(task_type="CAUSAL_LM", r=4, init_weights=False),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
        peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ],
    ids=lambda config: type(config).__name__,
)
def test_other_kinds_of_adapter_load_as_in_peft(config, tmp_path):
    adapter = save(tmp_path / "adapter", tuned(loaded_base(tmp_path / "base"), config))
    target = load_pair(adapter, device_map="cpu")[0]
    assert_same_model(target, peft.AutoPeftModelForCausalLM.from_pretrained(adapter))
    assert not target.training


def test_an_adapter_beside_a_copy_of_its_bases_config(tmp_path):
    expected = tuned(base := loaded_base(tmp_path / "base"))
    assert_same_model(load_pair(save(tmp_path / "adapter", expected, base.config), device_map="cpu")[0], expected)


@pytest.mark.parametrize(
    "change", [dict(num_hidden_layers=1), dict(num_hidden_layers=3), dict(hidden_size=64)], ids=str
)
def test_an_adapter_for_another_base_is_refused(change, tmp_path):
    adapter = save(tmp_path / "adapter", tuned(loaded_base(tmp_path / "base")))
    save(tmp_path / "base", toys.causal_lm(**change))
    with pytest.raises(ValueError, match="does not fit its base model"):
        load_pair(adapter, device_map="cpu")


def test_an_adapter_without_weights_is_named(tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps(dict(base_model_name_or_path="lab/base")))
    with pytest.raises(OSError, match="lacks weights"):
        load_pair(tmp_path)


@pytest.mark.parametrize("by_commit", [False, True])
def test_an_adapter_and_its_base_each_have_their_own_revision(hub, by_commit):
    old = toys.causal_lm()
    old.generation_config.max_new_tokens = 7
    save(hub("lab/base"), toys.causal_lm(seed=1), toys.tokenizer())
    save(hub("lab/base", "old"), old, toys.tokenizer(chat=True))
    revision = hub("lab/base", "old").name if by_commit else "old"
    expected = tuned(tf.AutoModelForCausalLM.from_pretrained("lab/base", revision=revision), revision=revision)
    expected.save_pretrained(folder := hub("lab/adapter", "v2"), save_embedding_layers=False)
    target, draft, tokenizer = load_pair("lab/adapter", folder, revision="v2", device_map="cpu")
    assert_same_model(target, expected)
    assert_same_model(draft, expected)
    assert tokenizer.chat_template and Checkpoint.find(folder).generation_config().max_new_tokens == 7


@pytest.mark.parametrize("option", ["revision", "commit", "subfolder", "cache_dir"])
def test_hub_options_reach_the_tokenizer_and_not_the_drafts_revision(hub, option, tmp_path):
    folder, options = {
        "revision": (hub("lab/model", "chat"), dict(revision="chat")),
        "commit": (hub("lab/model", "chat"), dict(revision=hub("lab/model", "chat").name)),
        "subfolder": (hub("lab/model") / "chat", dict(subfolder="chat")),
        "cache_dir": (hub("lab/model", cache="own"), dict(cache_dir=tmp_path / "own")),
    }[option]
    save(hub("lab/model"), toys.causal_lm(seed=1), toys.tokenizer(reverse=True))
    save(folder, toys.causal_lm(), toys.tokenizer(chat=True))
    small = save(
        hub("lab/small", cache="own" if option == "cache_dir" else "default"), toys.causal_lm(), toys.tokenizer()
    )
    target, draft, tokenizer = load_pair("lab/model", "lab/small", device_map="cpu", **options)
    assert_same_model(target, toys.causal_lm())
    assert_same_model(draft, toys.causal_lm())
    assert tokenizer.chat_template
    enable(target, small, draft_length=3).generate(IDS, max_new_tokens=9)
    assert last_stats(target).acceptance_rate == 1


def test_the_token_goes_with_every_file(hub, monkeypatch):
    save(hub("lab/model"), toys.causal_lm(), toys.tokenizer())
    tokens, cached_files = set(), tf.utils.hub.cached_files

    def watched(*args, **kwargs):
        tokens.add(kwargs.get("token"))
        return cached_files(*args, **kwargs)

    monkeypatch.setattr(tf.utils.hub, "cached_files", watched)
    load_pair("lab/model", "lab/model", token="made-up", device_map="cpu")
    assert tokens == {"made-up"}


def test_prediction_layers_come_from_the_targets_revision(hub):
    shutil.copytree(heads.with_mtp()[0].config.name_or_path, hub("lab/model", "mtp"))
    save(hub("lab/model", "mtp"), toys.tokenizer())
    target, _, _ = load_pair("lab/model", "mtp", revision="mtp", device_map="cpu")
    target.generate(IDS, max_new_tokens=9, num_assistant_tokens=1)
    assert last_stats(target).drafted and target.config.name_or_path == "lab/model"
