"""When the copy is made, made again and freed, and what happens where there can be none."""

import gc
import io
import re
import sys
import types
import weakref

import pytest
import torch
import transformers as tf

import hf_specsample
from benchmarks import self_draft as benchmark
from hf_specsample import load_pair
from hf_specsample.drafters import copy_obstacles
from hf_specsample.kernels import int4
from hf_specsample.plugin.loading.budget import Footprint
from hf_specsample.runners.cpu import rounding
from hf_specsample.runners.projections import projections_of
from hf_specsample.tools.cli.main import main

from ... import families, toys
from ...clocks import priced
from ...oracle import GREEDY, Tape, assert_same, plain, speculative
from .helpers import SELF, SMALL, assert_drafts, copy_of, llama

MATRICES = 2 * 7 + 1
REPEATING = dict(toys.prompts(), **GREEDY, suppress_tokens=list(range(4, toys.VOCAB)), max_new_tokens=30)


def call(target, **kwargs):
    return speculative(target, None, config=SELF, **dict(toys.prompts(), max_new_tokens=4) | kwargs)


@pytest.fixture
def with_progress():
    was_on = tf.logging.is_progress_bar_enabled()
    tf.logging.enable_progress_bar()
    yield
    if not was_on:
        tf.logging.disable_progress_bar()


def test_it_is_made_once_after_the_first_token_with_a_progress_bar(roundings, capsys, with_progress):
    target, counts = llama(), []
    call(target, max_new_tokens=1)
    assert copy_of(target) is None
    tape = Tape()
    tape.put = lambda _: counts.append(len(roundings))
    call(target, streamer=tape)
    assert counts[:3] == [0, 0, MATRICES] and "Making the 4-bit copy" in capsys.readouterr().err
    with torch.inference_mode():
        call(target)
    assert len(roundings) == MATRICES


def test_on_a_terminal_the_bar_leaves_the_cursor_after_the_streamed_text(monkeypatch, with_progress):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    call(llama())
    drawn = re.findall("\x1b7([^\r\n\x1b]*)\x1b8", terminal.getvalue())
    assert "Making" in drawn[0] and not drawn[-1].strip()
    assert terminal.getvalue() == "".join(f"\x1b7{line}\x1b8" for line in drawn)


def test_making_it_leaves_the_model_and_the_random_numbers_alone():
    rope = dict(rope_type="longrope", rope_theta=1e4, factor=2.0, original_max_position_embeddings=32)
    target = llama(rope_parameters=rope | dict(short_factor=[1.0] * 16, long_factor=[4.0] * 16))
    before = {name: tensor.clone() for name, tensor in (*target.named_parameters(), *target.named_buffers())}
    state = torch.get_rng_state()
    with torch.no_grad():
        rounding.rounded_model(target, bits=4)
    after = dict(target.named_parameters()) | dict(target.named_buffers())
    assert all(torch.equal(after[name], tensor) for name, tensor in before.items())
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("change", ["in place", "through data", "replaced"])
def test_only_a_matrix_that_has_changed_is_rounded_again(change, roundings):
    target = llama()
    with torch.inference_mode():
        call(target)
    layer = target.model.layers[0].mlp.down_proj
    if change == "replaced":
        layer.weight = torch.nn.Parameter(-layer.weight)
    else:
        (layer.weight.detach() if change == "in place" else layer.weight.data).neg_()
    assert_drafts(target, **toys.prompts(), **GREEDY)
    assert len(roundings) == MATRICES + 1


def test_it_follows_an_adapter_that_is_switched_off_or_merged():
    config = families.lora(rank=8)
    config.lora_alpha = 16
    target, kwargs = families.adapted(llama(initializer_range=0.05), config), dict(toys.prompts(), **GREEDY)
    assert_drafts(target, **kwargs)
    with target.disable_adapter():
        assert_drafts(target, **kwargs)
    assert_drafts(target.merge_and_unload(), **kwargs)


def test_an_interrupted_copy_is_finished_by_the_next_call(monkeypatch):
    target, round_into, done = llama(), int4.round_into, []

    def interrupted(*arguments):
        done.append(None)
        if len(done) == 5:
            raise KeyboardInterrupt
        round_into(*arguments)

    monkeypatch.setattr(int4, "round_into", interrupted)
    with pytest.raises(KeyboardInterrupt):
        call(target)
    assert_drafts(target, **toys.prompts(), **GREEDY)
    assert len(done) == MATRICES + 1


def test_a_model_that_cannot_read_the_made_up_text_is_rounded_without_it(monkeypatch, survived):
    monkeypatch.setattr(rounding, "_made_up_inputs", lambda _: {})
    assert_drafts(llama(), **toys.prompts(), **GREEDY)
    assert len(survived) == 1


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_it_is_freed_with_the_model_and_by_disable(kind):
    target = toys.causal_lm(kind, **toys.WIDE)
    call(target)
    gc.collect()  # the first use of a library leaves cycles that hold its caller's frames
    gc.disable()
    try:
        made = weakref.ref(copy_of(target).matrices[0].weight)
        hf_specsample.disable(target)
        assert made() is None
        call(target)
        made, weight = weakref.ref(copy_of(target).matrices[0].weight), weakref.ref(target.lm_head.weight)
        del target
        assert made() is None and weight() is None
    finally:
        gc.enable()


def test_an_encoder_is_left_out():
    assert not [layer.path for layer in projections_of(families.whisper()) if "model.encoder" in layer.path]
    assert not [layer.path for layer in projections_of(families.llava()[0]) if "vision" in layer.path]


def assert_uses_lookup(target, reason, config=SELF, **kwargs):
    with pytest.warns(UserWarning, match=reason):
        stats = assert_same(target, None, config=config, fallback=reason, seeds=(0,), **REPEATING | kwargs)
    assert stats.accepted > 0


def test_lookup_stands_in_where_it_cannot_run():
    assert_uses_lookup(llama(), "fast_kernels is False", SELF | dict(fast_kernels=False))
    assert_uses_lookup(llama(), "use_cache is False", use_cache=False)
    assert_uses_lookup(llama().double(), "no kernel for torch.float64")
    biased_experts = toys.causal_lm("gpt_oss", num_local_experts=8, num_experts_per_tok=2, head_dim=8)
    assert_uses_lookup(biased_experts, "most of the target's weights are in others")
    with priced():
        assert_uses_lookup(llama().double(), "no kernel", dict(draft="self"))


def test_its_obstacle_is_named_though_no_round_has_room_to_draft():
    config, reason = SELF | dict(fast_kernels=False), "fast_kernels is False"
    with pytest.warns(UserWarning, match=reason):
        speculative(llama(), None, config=config, fallback=reason, max_new_tokens=1, **toys.prompts())


def test_lookup_stays_off_if_it_was_switched_off():
    with pytest.warns(UserWarning, match="no kernel"):
        stats = assert_same(llama().double(), None, config=SELF | dict(lookup=False), fallback="no kernel", **REPEATING)
    assert not stats.drafted


def test_without_numba(monkeypatch):
    monkeypatch.setitem(sys.modules, "numba", None)
    assert_uses_lookup(toys.causal_lm(), "install the `cpu` extra")


def test_a_target_on_another_device():
    target = llama().to("meta")
    assert "runs only on a CPU" in copy_obstacles.in_target(target)


def test_too_little_free_memory(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: types.SimpleNamespace(available=1000))
    assert_uses_lookup(llama(), "more than the memory that is free")


def test_an_allocation_that_fails(monkeypatch, survived):
    def refused(shapes):
        raise MemoryError

    monkeypatch.setattr(int4, "empty_matrices", refused)
    assert_uses_lookup(llama(), "the 4-bit copy ran out of memory")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder, the model in it, and the bytes of that model's largest layer and of its copy."""
    folder, model = (
        tmp_path_factory.mktemp("target"),
        llama(num_hidden_layers=4, attention_bias=True, max_position_embeddings=1024),
    )
    model.save_pretrained(folder)
    toys.tokenizer().save_pretrained(folder)
    return folder, model, Footprint.of(model, 0).largest_layer, copy_obstacles.size_of(projections_of(model))


@pytest.mark.parametrize("layers", [1, 3])
def test_load_pair_counts_it_and_makes_it_from_disk(saved, layers, module_rounds):
    folder, reference, layer_bytes, copy_bytes = saved
    limit = copy_bytes + layers * layer_bytes
    target, draft, _ = load_pair(folder, "self", max_memory={"cpu": limit}, cache_tokens=0)
    placed = [weight.is_meta for weight in target.parameters()]
    assert draft is None and any(placed)
    assert sum(weight.nbytes for weight in target.parameters() if not weight.is_meta) <= (layers - 1) * layer_bytes
    actual = plain(target, **toys.prompts(), **GREEDY, assistant_model=draft, num_assistant_tokens=4)
    assert actual.tolist() == plain(reference, **toys.prompts(), **GREEDY).tolist()
    stats = hf_specsample.last_stats(target)
    assert stats.fallback is None and stats.tokens_per_round > 1.5 and not module_rounds
    assert sum(matrix.weight.nbytes + matrix.scale.nbytes for matrix in copy_of(target).matrices) <= copy_bytes
    assert [weight.is_meta for weight in target.parameters()] == placed


@pytest.mark.parametrize("kind", ["gpt2", "lora"])
def test_other_offloaded_targets(kind, saved, tmp_path):
    config = families.lora(rank=8)
    config.lora_alpha = 8
    reference = families.adapted(saved[1], config) if kind == "lora" else toys.causal_lm(kind, **SMALL)
    if kind == "lora":
        config.base_model_name_or_path = str(saved[0])
    reference.save_pretrained(tmp_path)
    toys.tokenizer().save_pretrained(tmp_path)
    target, _, _ = load_pair(tmp_path, "self", max_memory={"cpu": "1700KB"}, cache_tokens=0)
    assert any(weight.is_meta for weight in target.parameters())
    actual = speculative(target, None, config=SELF, **toys.prompts(), **GREEDY)
    assert actual.tolist() == plain(reference, **toys.prompts(), **GREEDY).tolist()
    assert hf_specsample.last_stats(target).tokens_per_round > 2


def test_the_command_and_the_benchmark(saved, capsys):
    assert not main(
        ["generate", "--target", str(saved[0]), "--draft", "self", "--draft-length=3", "--max-new-tokens=9", "Hi"]
    )
    assert re.search(r" [1-9] of \d+ drafted tokens accepted", capsys.readouterr().out)
    for flags in (["--agreement"], ["--max-memory=3MB", "--cache-tokens=0"]):
        benchmark.main(["--target", str(saved[0]), "--tokens=4", *flags])
    assert re.search("(?s)The copy: .*It guessed .* geometric mean", capsys.readouterr().out)


def test_a_plan_without_room_for_it(saved):
    folder, _, layer_bytes, _ = saved
    model = llama(num_hidden_layers=12)
    model.save_pretrained(folder := folder.with_name("deep"))
    toys.tokenizer().save_pretrained(folder)
    target, _, _ = load_pair(folder, "self", max_memory={"cpu": 2 * layer_bytes + 1000}, cache_tokens=0)
    assert_uses_lookup(hf_specsample.disable(target), "raise max_memory")
    assert copy_of(target) is None


def test_a_folder_named_self_is_a_folder(saved, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    toys.causal_lm().save_pretrained("self")
    assert load_pair(saved[0], "./self")[1] is not None
