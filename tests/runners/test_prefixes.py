"""The prefix cache: what it reuses between calls, what it must not, and how much it keeps."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers as tf

import hf_specsample
from hf_specsample.runners import prefixes
from hf_specsample.runners.prefixes import PrefixCache
from hf_specsample.runners.store import KVStore

from .. import families, toys
from ..oracle import COUPLED, SAMPLED, passes, plain, speculative

KEEPING = dict(COUPLED, prefix_cache=True)
RECORDED = dict(max_new_tokens=6, return_dict_in_generate=True, output_logits=True)
on_a_store = pytest.mark.parametrize("runner", ["modules", "cpu"], indirect=True)


def prompt(*ending, start=40, seed=0):
    ids = torch.cat([toys.prompts(start, seed=seed)["input_ids"], torch.tensor([ending], dtype=int)], 1)
    return dict(input_ids=ids, attention_mask=torch.ones_like(ids))


def reused(target, draft, inputs, config=KEEPING, **kwargs):
    """The tokens that a call did not read again. Its logits must be plain `generate`'s."""
    arguments = RECORDED | inputs | kwargs
    expected, actual = plain(target, **arguments), speculative(target, draft, config=config, **arguments)
    torch.testing.assert_close(actual.logits, expected.logits, atol=1e-3, rtol=1e-3)
    return actual.speculative_stats.cached_tokens


def stores():
    gc.collect()
    return [one for one in gc.get_objects() if type(one) is KVStore]


@on_a_store
def test_a_start_is_read_once_over_calls(runner, sizes):
    target, draft = toys.pair(**sizes)
    assert reused(target, draft, prompt(70, 71)) == 0
    assert reused(target, draft, prompt(72, 73), **SAMPLED) == 40
    assert reused(target, draft, prompt(70, 71)) == 41  # the last is read for its logits
    assert reused(target, draft, prompt(70, 71), COUPLED) == 0
    output = speculative(target, draft, config=KEEPING, **RECORDED, **prompt(74), past_key_values=tf.DynamicCache())
    assert output.speculative_stats.cached_tokens == 40


@on_a_store
def test_the_next_turn_reuses_the_reply_too(runner, sizes):
    target, draft = toys.pair(**sizes)
    reply = speculative(target, draft, config=KEEPING, **prompt())[0, 40:].tolist()
    assert reused(target, draft, prompt(*reply, 70)) == 59


@on_a_store
def test_padded_rows_and_generate_batch_share_the_cache(runner, sizes):
    target, draft = toys.pair(**sizes)
    inputs = toys.prompts(30, 12)
    assert reused(target, draft, inputs) == 0 and reused(target, draft, inputs) == 29 + 11
    short = inputs["input_ids"][1:, -12:]
    arguments = dict(assistant_model=draft, speculative_config=KEEPING, max_new_tokens=6, progress_bar=False)
    (result,) = hf_specsample.generate_batch(target, short, **arguments).values()
    assert hf_specsample.last_stats(target).cached_tokens == 11
    assert result.generated_tokens == plain(target, input_ids=short, max_new_tokens=6)[0, 12:].tolist()


def test_the_draft_reads_a_start_once_too():
    target, draft = toys.pair()
    reused(target, draft, prompt(70, 71))
    with passes(draft) as widths:
        reused(target, draft, prompt(72, 73))
    assert widths and max(widths) <= 3


@pytest.mark.parametrize("is_its_own_draft", [False, True])
def test_a_drafts_rounded_keys_never_serve_it_as_a_target(is_its_own_draft):
    pytest.importorskip("numba")
    target, draft = toys.pair(**toys.FUSED)
    speculative(draft if is_its_own_draft else target, draft, config=KEEPING, **prompt(70))
    reused(draft, target, prompt(70))


def test_the_least_recently_used_goes_first():
    cache, texts = PrefixCache(most_bytes=30), {name: np.full(4, ord(name)) for name in "abcde"}
    for name in "abc":
        cache.put(texts[name], name, 10)
    assert cache.longest(texts["a"]) == ("a", 4)
    cache.put(texts["d"], "d", 10)
    cache.put(texts["e"], "e", 31)  # it could never fit, and so drives out nothing
    assert [cache.longest(tokens)[0] for tokens in texts.values()] == ["a", None, "c", "d", None]


def test_memory_stays_within_the_bound(monkeypatch):
    monkeypatch.setattr(prefixes, "MOST_BYTES", 30_000)  # a toy's text of 45 tokens takes 11,520
    target, config, before = toys.causal_lm(), KEEPING | dict(draft_length=0), stores()
    texts = [prompt(seed=seed) for seed in range(4)]
    for number, text in enumerate(texts):
        text["input_ids"][0, 0] = 70 + number
    assert [reused(target, None, texts[number], config) for number in (0, 1, 0, 2, 3, 2, 1)] == [0, 0, 39, 0, 0, 39, 0]
    assert sum(store.size for store in stores() if store not in before) <= 30_000


def test_a_draft_keeps_fewer_texts_than_a_target():
    model, texts = toys.causal_lm(), [np.full(4, token) for token in range(200)]
    for role, most in dict(target=128, draft=16).items():
        cache = prefixes.prefixes_of(model, role=role)
        for tokens in texts:
            cache.put(tokens, "held", 1)
        assert sum(bool(cache.shared(tokens)) for tokens in texts) == most


def test_disable_frees_the_targets_and_the_drafts():
    target, draft = toys.pair()
    before = stores()
    reused(target, draft, prompt())
    assert len(stores()) == len(before) + 2
    hf_specsample.disable(target)
    assert len(stores()) == len(before) and reused(target, draft, prompt()) == 0


def _train(model):
    with torch.enable_grad():
        model(**prompt(), labels=prompt()["input_ids"]).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()


CHANGES = {
    "one value": lambda model: model.model.layers[0].self_attn.v_proj.weight[1, 1].add_(1),
    "a step of training": _train,
    "a checkpoint": lambda model: model.load_state_dict(toys.perturbed(model, 0.3).state_dict()),
    "all through data": lambda model: model.model.layers[0].self_attn.v_proj.weight.data.mul_(2),
    "a buffer": lambda model: model.model.rotary_emb.inv_freq.mul_(0.5),
    "an attribute": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 1.0),
    "the dtype": lambda model: model.double(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_nothing_is_reused_after_the_model_changes(change):
    target, draft = toys.pair()
    reused(target, draft, prompt())
    with torch.no_grad():
        CHANGES[change](target)
    assert reused(target, draft, prompt()) == 0 and reused(target, draft, prompt()) == 39


def test_nothing_is_reused_past_a_trusted_hook():
    """What it does may hang on anything."""
    target, draft = toys.pair()
    strength = [1.0]
    target.model.layers[0].mlp.register_forward_hook(lambda _, __, states: strength[0] * states)
    for strength[0] in (1.0, -1.0):
        assert reused(target, draft, prompt(), KEEPING | dict(trust_hooks=True)) == 0


@on_a_store
def test_nothing_is_reused_across_adapters(runner, sizes):
    base, draft = toys.pair(**sizes)
    target = families.adapted(base, name="first")
    toys.seeded(lambda: (target.add_adapter("second", families.lora(3)), target)[1])
    assert reused(target, draft, prompt()) == 0 and reused(target, draft, prompt()) == 39
    target.set_adapter("second")
    assert reused(target, draft, prompt()) == 0
    with target.disable_adapter():
        assert reused(target, draft, prompt()) == 0
    assert reused(target, draft, prompt()) == 0
    assert reused(target, draft, prompt(), adapter_names=["first"]) == 0


def test_nothing_is_reused_across_images():
    target, draft = families.llava()
    inputs = families.picture()
    pixels = inputs.pop("pixel_values")
    for image in (dict(pixel_values=pixels), dict(pixel_values=-pixels), {}, dict(pixel_values=pixels)):
        assert reused(target, draft, inputs | image) == 0


@pytest.mark.parametrize("with_ids", [False, True])
def test_nothing_is_reused_across_embeddings(with_ids):
    target, draft = toys.pair()
    inputs = prompt()
    embeddings = target.get_input_embeddings()(inputs["input_ids"]).detach()
    for scale in (2, -1):
        assert reused(target, draft, inputs if with_ids else {}, inputs_embeds=scale * embeddings) == 0
    assert reused(target, draft, inputs) == 0
    assert reused(target, draft, inputs if with_ids else {}, inputs_embeds=-embeddings) == 0


def test_nothing_is_reused_at_other_positions():
    target, draft = toys.pair("gpt2")
    reused(target, draft, prompt())
    assert reused(target, draft, prompt(), position_ids=torch.arange(5, 45)[None]) == 0
    assert reused(target, draft, prompt(), token_type_ids=torch.ones(1, 40, dtype=int)) == 0


@on_a_store
def test_a_sliding_layer_reuses_only_what_it_still_holds(runner, sizes):
    target, draft = toys.pair("mistral", sliding_window=6, **sizes)
    long = prompt(start=400)
    early = {name: value[:, :100] for name, value in long.items()}
    assert reused(target, draft, long, max_new_tokens=3) == 0
    assert reused(target, draft, prompt(70, start=400)) == 400
    assert reused(target, draft, early) == 0


@pytest.mark.parametrize("kind", ["lfm2", "mamba"])
@pytest.mark.filterwarnings("ignore")
def test_a_recurrent_layer_on_the_stock_runner_reuses_nothing(kind):
    target = families.decoder(kind)
    for ending in (70, 71):
        assert reused(target, None, prompt(ending), KEEPING | dict(draft_length=0)) == 0


@on_a_store
def test_threads_share_one_cache(runner, sizes):
    target, draft = toys.pair(**sizes)
    texts = [prompt(70 + number % 5, 5) | dict(max_new_tokens=8) for number in range(12)]

    def call(inputs):
        return hf_specsample.generate(
            target, assistant_model=draft, speculative_config=KEEPING, return_dict_in_generate=True, **inputs
        )

    with ThreadPoolExecutor(3) as pool:
        outputs = list(pool.map(call, texts))
    assert [one.sequences.tolist() for one in outputs] == [target.generate(**inputs).tolist() for inputs in texts]
    assert sum(one.speculative_stats.cached_tokens >= 40 for one in outputs) >= 6
