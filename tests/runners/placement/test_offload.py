"""Models whose weights accelerate reads in for each pass."""

import copy

import accelerate
import pytest
import torch
import transformers as tf

import hf_specsample
from tests import toys

MODULES = ("model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm", "model.rotary_emb", "lm_head")
SAMPLED = dict(do_sample=True, top_k=20, max_new_tokens=16)
COUPLED = {"draft_length": 3, "verification": "coupled"}


def on_disk(*modules):
    def offload(model, folder):
        model.save_pretrained(folder)
        device_map = {name: "disk" if name in modules else "cpu" for name in MODULES}
        return tf.AutoModelForCausalLM.from_pretrained(folder, device_map=device_map, offload_folder=folder / "spill")

    return offload


PLACEMENTS = {
    "a layer on disk": on_disk("model.layers.1"),
    "embeddings on disk": on_disk("model.embed_tokens", "model.layers.0", "lm_head"),
    "all on disk": lambda model, folder: accelerate.disk_offload(copy.deepcopy(model), folder, torch.device("cpu")),
    "all in host memory": lambda model, folder: accelerate.cpu_offload(copy.deepcopy(model), torch.device("cpu")),
}


def speculate(target, reference, inputs, config=COUPLED, **drafting):
    torch.manual_seed(0)
    expected = reference.generate(**inputs, **SAMPLED)
    torch.manual_seed(0)
    output = hf_specsample.generate(target, **inputs, **SAMPLED, **drafting, speculative_config=config)
    stats = hf_specsample.last_stats(target)
    assert torch.equal(output, expected)
    assert stats.fallback is None and 0 < stats.accepted < stats.drafted
    return stats.accepted_by_position


def layout(model):
    return [weight.device for weight in model.parameters()], [dict(vars(module)) for module in model.modules()]


@pytest.mark.parametrize("role", ["target", "draft"])
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_offload_changes_neither_the_text_nor_the_model(placement, role, tmp_path):
    models = dict(zip(["target", "draft"], toys.pair(), strict=True))
    reference = models["target"]
    models[role] = PLACEMENTS[placement](models[role], tmp_path)
    devices, attributes = layout(models[role])
    assert torch.device("meta") in devices
    speculate(models["target"], reference, toys.prompts(7, 4), assistant_model=models["draft"])
    assert layout(models[role]) == (devices, attributes)


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_an_offloaded_target_exits_early_as_a_resident_one_does(placement, tmp_path):
    model, inputs = toys.causal_lm(), toys.prompts(7)
    offloaded = PLACEMENTS[placement](model, tmp_path)
    accepted = [speculate(target, model, inputs, assistant_early_exit=1) for target in (model, offloaded)]
    assert accepted[0] == accepted[1]


def test_tied_embeddings_on_disk(tmp_path):
    reference, draft = toys.pair(tie_word_embeddings=True)
    offload = PLACEMENTS["embeddings on disk"]
    target, draft = offload(reference, tmp_path / "target"), offload(draft, tmp_path / "draft")
    speculate(target, reference, toys.prompts(7), assistant_model=draft)


def test_offloaded_weights_are_read_once_a_round(tmp_path):
    reference, draft = toys.pair()
    target, inputs, passes = PLACEMENTS["a layer on disk"](reference, tmp_path), toys.prompts(7), []
    target.model.layers[1].register_forward_hook(lambda *_: passes.append(None))
    for _ in range(2):  # the first call also checks the model
        passes.clear()
        speculate(target, reference, inputs, COUPLED | {"trust_hooks": True}, assistant_model=draft)
    assert len(passes) == hf_specsample.last_stats(target).rounds < SAMPLED["max_new_tokens"]
