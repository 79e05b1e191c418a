"""`pytest -m gpu`: what the simulated devices cannot show."""

import itertools
import warnings

import pytest
import torch
import transformers as tf

import hf_specsample
from tests import toys
from tests.clocks import priced

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]

SAMPLED = dict(do_sample=True, temperature=0.8, top_k=20, max_new_tokens=32)
COUPLED = {"draft_length": 3, "verification": "coupled"}


def prompts(*lengths):
    return {name: value.cuda() for name, value in toys.prompts(*lengths).items()}


def assert_same_as_plain(target, draft, config=COUPLED, lengths=(7, 4), **settings):
    torch.manual_seed(0)
    expected, state = target.generate(**prompts(*lengths), **SAMPLED), torch.cuda.get_rng_state()
    torch.manual_seed(0)
    drafting = dict(assistant_model=draft, speculative_config=config)
    output = hf_specsample.generate(target, **prompts(*lengths), **SAMPLED, **drafting, **settings)
    stats = hf_specsample.last_stats(target)
    assert torch.equal(output, expected) and torch.equal(torch.cuda.get_rng_state(), state)
    assert stats.fallback is None and stats.accepted


@pytest.mark.parametrize("config", [COUPLED, None], ids=["fixed", "tuned"])
@pytest.mark.parametrize("draft_device", ["cuda:0", "cpu"])
def test_a_seed_gives_plain_text(config, draft_device):
    target, draft = toys.pair()
    with priced():
        assert_same_as_plain(target.cuda(), draft.to(draft_device), config)


@pytest.mark.parametrize("elsewhere", ["cpu", "disk", 1])
def test_a_split_target(elsewhere, tmp_path):
    if elsewhere == 1 and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    target, draft = toys.pair()
    target.save_pretrained(tmp_path)
    device_map = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], 0)
    device_map |= dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], elsewhere)
    target = tf.AutoModelForCausalLM.from_pretrained(tmp_path, device_map=device_map, offload_folder=tmp_path / "spill")
    assert_same_as_plain(target, draft.cuda())


@pytest.mark.skipif(not hasattr(tf.StaticLayer, "crop"), reason="this static cache cannot be rewound")
def test_cuda_graphs_give_plain_text():
    target, draft = (model.cuda() for model in toys.pair())
    for _ in range(2):  # the second call replays what the first recorded
        assert_same_as_plain(target, draft, lengths=(7,), cache_implementation="static")


@pytest.mark.parametrize("rule", ["rejection", "block", "coupled"])
def test_a_round_of_fixed_length_waits_for_the_device_once(rule):
    target, draft = (model.cuda() for model in toys.pair())
    call = dict(prompts(7), **SAMPLED, assistant_model=draft, speculative_config=COUPLED | {"verification": rule})
    hf_specsample.generate(target, **call)  # the first call checks the model
    passes = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        target.register_forward_pre_hook(lambda *_: passes.append(len(caught)))
        torch.cuda.set_sync_debug_mode("warn")
        try:
            hf_specsample.generate(target, **call)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert len(passes) > 3
    for start, end in itertools.pairwise(passes[1:]):
        waits = [(each.filename, each.lineno) for each in caught[start:end] if "synchronizing" in str(each.message)]
        assert len([wait for wait in waits if "masking_utils" not in wait[0]]) == 1, waits
