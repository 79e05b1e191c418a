import contextlib
import copy
import functools

import pytest
import torch
import transformers as tf
from transformers.models.llama import modeling_llama

from hf_specsample.kernels import fused_layer
from hf_specsample.runners.cpu.swap import fast_kernels
from hf_specsample.sampling.distance import distance

from .. import families, toys
from ..oracle import CACHE, GREEDY, SAMPLED, assert_same, speculative
from .samples import DTYPES, VARIANTS, llama

VOCAB = 256  # so that the output layer is large enough for the kernels


@torch.no_grad()
def logits_of(model, cuts, *, fast=True, lengths=(150, 141)):
    """Of the real tokens of a left-padded batch, read in passes that end at `cuts`."""
    ids, mask = toys.prompts(*lengths).values()
    cache, positions, logits = tf.DynamicCache(config=model.config), (mask.cumsum(1) - 1).clamp(min=0), []
    with fast_kernels([model] if fast else []):
        for start, end in zip([0, *cuts], cuts, strict=False):
            inputs = dict(attention_mask=mask[:, :end], position_ids=positions[:, start:end])
            logits.append(model(ids[:, start:end], **inputs, **{CACHE: cache}).logits)
    return torch.cat(logits, 1)[mask[:, : cuts[-1]].bool()].float()


@pytest.mark.parametrize("lengths", [(90,), (90, 81)], ids=["one row", "padded"])
@pytest.mark.parametrize("name", VARIANTS)
def test_it_agrees_with_the_modules(name, lengths, fused_passes):
    run = functools.partial(logits_of, llama(name), [70, 71, 76, 90], lengths=lengths)
    assert distance(run(), run(fast=False)) < 1e-4
    assert len(fused_passes) >= 8


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_in_16_bits_it_is_no_further_from_float32_than_the_modules(dtype, fused_passes):
    model = llama("qwen3").to(dtype)
    ours, theirs = (logits_of(model, [70, 75, 150], fast=fast) for fast in (True, False))
    exact = logits_of(model.float(), [150], fast=False)
    assert len(fused_passes) >= 6 and (ours - exact).norm() < 1.05 * (theirs - exact).norm()


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@torch.no_grad()
def test_it_rounds_where_the_modules_round(dtype):
    """A first token attends to itself alone, so only the order of a product's sum can change its bits."""
    model, ids = llama("qwen3", num_hidden_layers=1).to(dtype), torch.arange(90)[:, None]
    inputs = dict(input_ids=ids, position_ids=ids)
    expected = model.model(**inputs)
    with fast_kernels([model]):
        actual = model.model(**inputs)
    keys = [output[CACHE].layers[0].keys for output in (actual, expected)]
    assert (keys[0] == keys[1]).float().mean() > 0.98
    assert (actual.last_hidden_state == expected.last_hidden_state).float().mean() > 0.85


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["llama", "qwen2"])
def test_a_token_gets_the_same_bits_in_any_block_and_on_any_number_of_threads(name, dtype):
    model = llama(name, vocab_size=VOCAB).to(dtype)
    torch.set_num_threads(1)
    expected = logits_of(model, range(70, 151))
    torch.set_num_threads(3)
    assert torch.equal(logits_of(model, [70, 135, 137, 144, 150]), expected)


def test_a_reply_has_the_same_logits_whatever_the_draft():
    target = llama(vocab_size=VOCAB).bfloat16()
    kwargs = dict(
        **toys.prompts(), **GREEDY | dict(max_new_tokens=80), return_dict_in_generate=True, output_logits=True
    )
    calls = [(None, 0), (toys.perturbed(target), 7), (toys.perturbed(target, 0.01), 3), (copy.deepcopy(target), 70)]
    replies = [speculative(target, draft, config=dict(draft_length=length), **kwargs) for draft, length in calls]
    assert all(torch.equal(torch.stack(reply.logits), torch.stack(replies[0].logits)) for reply in replies)


@pytest.mark.parametrize("name", ["llama", "qwen2"])
def test_generate_gives_plain_text(name, fused_passes):
    target = llama(name)
    assert_same(target, toys.perturbed(target, 0.01), seeds=[0], **toys.prompts(3, 9), **SAMPLED)
    assert fused_passes


def halved(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs) / 2)


def halve_output(module, args, output):
    return output / 2 if type(module) is modeling_llama.LlamaMLP else None


CHANGES = {
    "hook": lambda layer, _: layer.mlp.register_forward_hook(halve_output),
    "pre-hook": lambda layer, _: layer.self_attn.o_proj.register_forward_pre_hook(lambda _, args: args[0] / 2),
    "hook on the layer": lambda layer, _: layer.register_forward_hook(lambda *args: args[2].roll(1, -1)),
    "global hook": lambda *_: torch.nn.modules.module.register_module_forward_hook(halve_output),
    "forward": lambda layer, _: setattr(layer.mlp, "forward", halved(layer.mlp.forward)),
    "part": lambda layer, _: setattr(layer.mlp, "act_fn", torch.nn.Tanh()),
    "weight": lambda layer, _: setattr(layer.mlp.up_proj.weight, "data", layer.mlp.up_proj.weight / 2),
    "weight in place": lambda layer, _: setattr(layer, "unused", layer.input_layernorm.weight.neg_().sum()),
    "class": lambda layer, patch: patch.setattr(type(layer.mlp), "forward", halved(type(layer.mlp).forward)),
    "function": lambda _, patch: patch.setattr(modeling_llama, "rotate_half", halved(modeling_llama.rotate_half)),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_users_change_inside_a_layer_still_acts(change, monkeypatch):
    """A class or a function is looked at once a call, and all else before every pass."""
    model, inputs = llama(), toys.prompts()
    with contextlib.ExitStack() as hooks:
        with fast_kernels([model]):
            before = model(**inputs).logits
            hooks.enter_context(CHANGES[change](model.model.layers[1], monkeypatch) or contextlib.nullcontext())
            actual = model(**inputs).logits
        if change in ("class", "function"):
            with fast_kernels([model]):
                actual = model(**inputs).logits
        expected = model(**inputs).logits
    assert distance(actual, expected) < 1e-4 and distance(before, expected) > 0.02


@torch.no_grad()
def test_only_the_hooked_layer_runs_its_modules_and_only_while_it_is_hooked(fused_passes):
    model, inputs, counts = llama(), toys.prompts(), []

    def count(**options):
        fused_passes.clear()
        output = model(**inputs, **options)
        counts.append(len(fused_passes))
        return output

    with fast_kernels([model]):
        model(**inputs)
        with model.model.layers[0].mlp.register_forward_hook(halve_output):
            count()
        states = count(output_hidden_states=True).hidden_states
    assert counts == [1, 2]
    torch.testing.assert_close(states, model(**inputs, output_hidden_states=True).hidden_states, atol=1e-4, rtol=1e-4)


def loop_of_ones_own(model, meddle):
    """Three steps after a prompt, with `meddle(states, arguments)` between the layers."""
    decoder, (ids, _) = model.model, toys.prompts(9).values()
    cache = decoder(ids[:, :6])[CACHE]
    for column in range(6, 9):
        states = decoder.embed_tokens(ids[:, column : column + 1])
        arguments = {"position_embeddings": decoder.rotary_emb(states, torch.tensor([[column]])), CACHE: cache}
        for layer in decoder.layers:
            states = layer(states, **arguments)
            meddle(states, arguments)
    return states


MEDDLING = {
    "states in place": lambda states, _: states.neg_(),
    "arguments": lambda _, arguments: arguments.update(position_embeddings=arguments["position_embeddings"][::-1]),
    "cache": lambda _, arguments: setattr(last := arguments[CACHE].layers[-1], "keys", last.keys.neg()),
    "values": lambda _, arguments: setattr(last := arguments[CACHE].layers[-1], "values", last.values.neg()),
}


@pytest.mark.parametrize("meddling", MEDDLING)
@torch.no_grad()
def test_a_layer_that_ran_ahead_runs_again_if_it_is_not_called_as_foreseen(meddling, fused_passes):
    model = llama()
    with fast_kernels([model]):
        untouched = loop_of_ones_own(model, lambda *_: None)
        fused_passes.clear()
        actual = loop_of_ones_own(model, MEDDLING[meddling])
    expected = loop_of_ones_own(model, MEDDLING[meddling])
    assert distance(actual, expected) < 1e-4 and distance(untouched, expected) > 0.02
    assert len(fused_passes) == 4 * len(model.model.layers) + 1  # it guesses wrong only once


@torch.no_grad()
def test_adapters_static_caches_and_odd_sizes_run_the_modules(fused_passes, products):
    plain, inputs = llama(), toys.prompts()
    static = lambda: {CACHE: tf.StaticCache(plain.config, 32)}  # noqa: E731
    for model, extra in [(families.adapted(llama()), dict), (plain, static), (llama(intermediate_size=300), dict)]:
        expected = model(**inputs, **extra()).logits
        products.clear()
        with fast_kernels([model]):
            assert distance(model(**inputs, **extra()).logits, expected) < 1e-4
        assert products
    assert {states.shape[1] for _, states, *_ in fused_passes} <= {fused_layer._CHECKED_TOKENS}


@torch.no_grad()
def test_a_layer_whose_code_it_does_not_reproduce_is_found_out(monkeypatch):
    """As if a new release of transformers had changed it."""
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", halved(modeling_llama.LlamaMLP.forward))
    monkeypatch.setattr("hf_specsample.runners.compat.is_stock", lambda function: True)
    model = llama()
    assert distance(logits_of(model, [20]), logits_of(model, [20], fast=False)) < 1e-4
