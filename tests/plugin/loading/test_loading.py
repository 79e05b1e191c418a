import logging
import re
import sys

import pytest
import torch
import transformers as tf
from accelerate.utils import get_max_memory
from tokenizers import Tokenizer, models

import hf_specsample
from hf_specsample import load_pair
from hf_specsample.plugin.loading.budget import Budget, Footprint
from tests import toys

LAYERS = 6


def save(model, folder, tokenizer=None):
    model.save_pretrained(folder)
    (tokenizer or toys.tokenizer()).save_pretrained(folder)
    return folder


def shuffled_tokenizer():
    names = sorted(toys.tokenizer().get_vocab())
    return tf.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE({n: i for i, n in enumerate(names)}, [])))


def resident_bytes(*models):
    return sum(weight.nbytes for model in models for weight in model.parameters() if not weight.is_meta)


def assert_speculates_like(reference, target, draft):
    inputs = dict(toys.prompts(7), max_new_tokens=8)
    output = target.generate(**inputs, assistant_model=draft, num_assistant_tokens=2)
    stats = hf_specsample.last_stats(target)
    assert torch.equal(output, reference.generate(**inputs)) and stats.drafted and stats.fallback is None


@pytest.fixture(autouse=True)
def no_accelerator(monkeypatch):
    monkeypatch.setattr(
        "hf_specsample.plugin.loading.budget.get_max_memory",
        lambda limits=None: get_max_memory(limits or {"cpu": "1GB"}),
    )


@pytest.fixture(scope="module")
def reference():
    return toys.causal_lm(num_hidden_layers=LAYERS)


@pytest.fixture(scope="module")
def saved(tmp_path_factory, reference):
    folder = tmp_path_factory.mktemp("pair")
    return save(reference, folder / "target"), save(toys.causal_lm(num_hidden_layers=1), folder / "draft")


@pytest.fixture
def no_weights_read(monkeypatch):
    monkeypatch.setattr(tf.LlamaForCausalLM, "from_pretrained", lambda *_, **__: pytest.fail("weights were read"))


def test_it_returns_an_enabled_target_a_draft_and_the_tokenizer(saved, reference):
    state = torch.get_rng_state()
    target, draft, tokenizer = load_pair(*saved)
    assert torch.equal(torch.get_rng_state(), state)
    assert_speculates_like(reference, target, draft)
    assert tokenizer.get_vocab() == toys.tokenizer().get_vocab()
    assert load_pair(saved[0])[1] is None


def test_weights_keep_their_saved_type_unless_told(saved, tmp_path):
    half = save(toys.causal_lm().bfloat16(), tmp_path)
    assert [model.dtype for model in load_pair(half, saved[1])[:2]] == [torch.bfloat16, torch.float32]
    assert [model.dtype for model in load_pair(half, saved[1], dtype="float16")[:2]] == [torch.float16] * 2


def test_max_memory_holds_both_models_and_their_caches(saved, reference, caplog):
    limit, tokens = 250_000, 64
    with caplog.at_level(logging.INFO, "hf_specsample"):
        target, draft, _ = load_pair(*saved, max_memory={"cpu": limit}, cache_tokens=tokens)
    caches = (LAYERS + 1) * 2 * 16 * 4 * tokens
    assert resident_bytes(draft) == resident_bytes(toys.causal_lm(num_hidden_layers=1))
    assert 0 < resident_bytes(target) < resident_bytes(reference) < limit
    assert resident_bytes(target, draft) + caches <= limit
    assert re.search(r"kB on cpu, .* kB on disk", caplog.text) and "whole on cpu" in caplog.text
    assert_speculates_like(reference, target, draft)
    roomier, _, _ = load_pair(*saved, max_memory={"cpu": limit}, cache_tokens=0)
    assert resident_bytes(roomier) > resident_bytes(target)


@pytest.mark.parametrize(("limit", "what"), [("40KB", "the draft"), ("90KB", "even offloaded, the target")])
def test_it_says_what_is_short(saved, no_weights_read, limit, what):
    with pytest.raises(MemoryError, match=rf"^{what} .* kB short"):
        load_pair(*saved, max_memory={"cpu": limit}, cache_tokens=0)


def test_the_draft_takes_the_fastest_device_with_room_and_caches_lie_on_accelerators(monkeypatch):
    monkeypatch.setattr("hf_specsample.plugin.loading.budget.get_max_memory", dict)
    budget = Budget({0: 100, 1: 400, "cpu": 1000})
    assert budget.place_draft("draft", Footprint(weights=90, largest_layer=9, cache=10), None) == 0
    assert budget.place_draft("other", Footprint(weights=90, largest_layer=9, cache=10), None) == 1
    assert budget.place_draft("third", Footprint(weights=90, largest_layer=9, cache=10), "cpu") == "cpu"
    assert budget.for_target("target", Footprint(5000, largest_layer=50, cache=80)) == {0: 0, 1: 220, "cpu": 900}


def test_another_tokenizer_is_refused_before_any_weight_is_read(saved, tmp_path, no_weights_read):
    other = save(toys.causal_lm(), tmp_path, shuffled_tokenizer())
    with pytest.raises(ValueError, match=r"different tokenizers.*other_tokenizer=True"):
        load_pair(saved[0], other)


def test_drafts_that_are_no_mismatch(saved, reference, tmp_path):
    padded = save(toys.causal_lm(vocab_size=128), tmp_path / "padded")
    toys.causal_lm().save_pretrained(tmp_path / "bare")
    for folder in (padded, tmp_path / "bare"):
        assert_speculates_like(reference, *load_pair(saved[0], folder)[:2])
    other = save(toys.causal_lm(), tmp_path / "other", shuffled_tokenizer())
    assert load_pair(saved[0], other, other_tokenizer=True)[1] is not None


@pytest.mark.parametrize("max_memory", [None, {"cpu": "200KB"}], ids=["resident", "offloaded"])
@pytest.mark.parametrize("extras", [{}, {"modules_to_save": ["lm_head"]}], ids=str)
def test_an_adapter_folder_loads_over_its_base(saved, tmp_path, max_memory, extras):
    peft = pytest.importorskip("peft")
    base = tf.AutoModelForCausalLM.from_pretrained(saved[0])
    lora = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, lora_alpha=64, **extras)
    tuned = toys.seeded(lambda: peft.get_peft_model(base, lora))
    for weight in tuned.parameters():
        weight.data = weight.data.flip(0) if weight.requires_grad else weight.data  # stands for training
    tuned.save_pretrained(tmp_path)
    files = {path: path.read_bytes() for folder in (tmp_path, saved[0]) for path in folder.iterdir()}
    target, draft, _ = load_pair(tmp_path, saved[1], max_memory=max_memory, cache_tokens=0)
    assert any(weight.is_meta for weight in target.parameters()) == bool(max_memory)
    assert_speculates_like(tuned, target, draft)
    assert isinstance(load_pair(saved[0], tmp_path)[1], peft.PeftModel)
    assert files == {path: path.read_bytes() for folder in (tmp_path, saved[0]) for path in folder.iterdir()}


def test_an_adapter_that_needs_its_base_weights_is_refused_under_offload(saved, tmp_path):
    peft = pytest.importorskip("peft")
    base = tf.AutoModelForCausalLM.from_pretrained(saved[0])
    peft.get_peft_model(base, peft.LoraConfig(use_dora=True)).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="only plain LoRA"):
        load_pair(tmp_path, max_memory={"cpu": "150KB"}, cache_tokens=0)


def test_an_adapter_without_peft_names_the_package(saved, tmp_path, monkeypatch):
    (tmp_path / "adapter_config.json").write_text(f'{{"base_model_name_or_path": "{saved[0].as_posix()}"}}')
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(ImportError, match="pip install peft"):
        load_pair(tmp_path)


def whole_models():
    ids = dict(vocab_size=toys.VOCAB, pad_token_id=0, bos_token_id=1, eos_token_id=2, decoder_start_token_id=1)
    halves = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in halves.items()}
    vision = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2, image_size=32)
    return {
        tf.T5ForConditionalGeneration: tf.T5Config(**ids, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2),
        tf.BartForConditionalGeneration: tf.BartConfig(**ids, **sizes, d_model=8),
        tf.WhisperForConditionalGeneration: tf.WhisperConfig(**ids, **sizes, d_model=8),
        tf.WhisperForCausalLM: tf.WhisperConfig(**ids, **sizes, d_model=8),
        tf.LlavaForConditionalGeneration: tf.LlavaConfig(
            vision_config=tf.CLIPVisionConfig(**vision), text_config=tf.LlamaConfig(**toys.SIZES)
        ),
    }


@pytest.mark.parametrize("kind", whole_models(), ids=lambda kind: kind.__name__)
def test_a_model_loads_as_the_class_it_was_saved_as(kind, tmp_path):
    save(toys.seeded(lambda: kind(whole_models()[kind])), tmp_path)
    assert [type(model) for model in load_pair(tmp_path, tmp_path)[:2]] == [kind, kind]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(dtype="int8"), "dtype must be"),
        (dict(cache_tokens=-1), "cache_tokens must be"),
        (dict(device_map="cpu", max_memory={"cpu": "1GB"}), "max_memory needs a device_map"),
        (dict(max_memory={"disk": "1GB"}), "must name a device"),
    ],
)
def test_bad_options_are_named(saved, no_weights_read, options, message):
    with pytest.raises(ValueError, match=message):
        load_pair(*saved, **options)


def test_folders_without_a_usable_model_are_named(tmp_path):
    with pytest.raises(OSError, match="neither a folder nor a model"):
        load_pair(tmp_path / "missing")
    with pytest.raises(OSError, match=r"has no config\.json"):
        load_pair(tmp_path)
    toys.causal_lm().save_pretrained(tmp_path)
    with pytest.raises(OSError, match="has no tokenizer"):
        load_pair(tmp_path)
    toys.tokenizer().save_pretrained(tmp_path)
    tf.ViTConfig().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="cannot generate text"):
        load_pair(tmp_path)
