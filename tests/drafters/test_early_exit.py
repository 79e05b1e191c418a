import copy

import pytest
import torch

from hf_specsample.drafters.early_exit import first_layers

from .. import families, toys
from ..oracle import SAMPLED, assert_same, speculative


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma3_text"])
def test_the_view_is_the_shorter_model_and_shares_every_weight(kind):
    target = families.decoder(kind)
    settings = families.DECODERS[kind] | ({"layer_types": ["sliding_attention"]} if kind == "gemma3_text" else {})
    short = toys.causal_lm(kind, num_hidden_layers=1, **settings)
    short.load_state_dict(target.state_dict(), strict=False)
    view, ids = first_layers(target, 1), toys.prompts(9)["input_ids"]
    torch.testing.assert_close(view(ids).logits, short(ids).logits)
    assert set(view.parameters()) < set(target.parameters())


@pytest.mark.parametrize("rule", ["rejection", "block", "coupled"])
@pytest.mark.parametrize(
    ("make", "inputs"),
    [
        (toys.causal_lm, toys.prompts(3, 6)),
        (lambda: families.adapted(toys.causal_lm()), toys.prompts()),
        (lambda: families.decoder("gemma3_text"), toys.prompts()),
        (families.bart, toys.prompts()),
        (lambda: families.llava()[0], families.picture()),
    ],
    ids=["llama", "lora", "gemma3", "bart", "llava"],
)
def test_the_output_is_the_targets_and_its_config_never_changes(make, inputs, rule):
    target = make()
    before = copy.deepcopy(target.config.to_dict())
    unchanged = []
    target.get_output_embeddings().register_forward_hook(lambda *_: unchanged.append(target.config.to_dict() == before))
    mode = SAMPLED if rule == "coupled" else dict(do_sample=True, top_k=1)
    options = dict(
        config=dict(draft_length=2, verification=rule, trust_hooks=True), only_ours=dict(assistant_early_exit=1)
    )
    stats = assert_same(target, None, gains=False, seeds=[0], **options, **inputs, **mode)
    assert stats.drafted and all(unchanged)


def test_all_layers_make_a_perfect_draft():
    stats = assert_same(toys.causal_lm(), None, only_ours=dict(assistant_early_exit=2), **toys.prompts(), **SAMPLED)
    assert stats.acceptance_rate == 1


@pytest.mark.parametrize("layers", [0, 3, 1.5])
def test_a_bad_number_of_layers_is_named(layers):
    with pytest.raises(ValueError, match="assistant_early_exit must be a number of layers from 1 to 2"):
        speculative(toys.causal_lm(), None, assistant_early_exit=layers, **toys.prompts())
