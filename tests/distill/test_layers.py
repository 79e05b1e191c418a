import copy

import accelerate
import peft
import pytest
import torch

from hf_specsample.distill.layers import copy_layers
from hf_specsample.drafters.early_exit import first_layers, layer_count
from tests import toys
from tests.distill import helpers


def logits(model):
    ids = toys.prompts(7)["input_ids"]
    return model(ids, use_cache=False, **dict(decoder_input_ids=ids) if model.config.is_encoder_decoder else {}).logits


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", dict(tie_word_embeddings=True)),
        ("gemma2", dict(head_dim=8)),
        ("smollm3", {}),
        ("gpt2", {}),
        ("t5", {}),
    ],
)
def test_the_first_layers_make_an_ordinary_model(kind, settings, tmp_path):
    model, _ = helpers.pair(kind, **settings)
    copy_layers(model, 1).save_pretrained(tmp_path)
    small = type(model).from_pretrained(tmp_path)
    assert (layer_count(small), layer_count(model)) == (1, 2)
    torch.testing.assert_close(logits(small), logits(first_layers(model, 1)))


def test_an_output_layer_of_its_own_is_not_tied_again():
    model = helpers.t5()
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().flip(0))
    torch.testing.assert_close(logits(copy_layers(model)), logits(model))


@pytest.mark.parametrize("use_dora", [False, True])
def test_adapters_are_merged_and_offloaded_weights_fetched(use_dora, tmp_path):
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, use_dora=use_dora)
    adapted = toys.seeded(lambda: peft.get_peft_model(toys.causal_lm(), config))
    for name, weight in adapted.named_parameters():
        if "magnitude" in name:
            weight.data *= 1.5
    offloaded = accelerate.disk_offload(copy.deepcopy(adapted), tmp_path, torch.device("cpu"))
    for source in (adapted, offloaded):
        torch.testing.assert_close(logits(copy_layers(source)), logits(adapted), atol=1e-3, rtol=1e-3)
