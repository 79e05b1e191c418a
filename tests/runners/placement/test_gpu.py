"""`pytest -m gpu`: what the simulated devices cannot show. `benchmarks.gpu_check --tiny` runs it on the CPU."""

import contextlib
import itertools
import os
import warnings

import pytest
import torch
import transformers as tf

import hf_specsample
from benchmarks.gpu_check import ON_THE_CPU
from benchmarks.scripted import counting_prompts, scripted_head, scripted_pair, shape
from benchmarks.tape import taped
from hf_specsample.engine.rounds import Rounds
from hf_specsample.runners.cuda import capture
from hf_specsample.sampling.distance import distance
from tests import toys
from tests.clocks import priced

from .simulated import SimulatedCuda, before, place

IS_TINY = os.environ.get(ON_THE_CPU) == "1"
DEVICE = "cpu" if IS_TINY else "cuda:0"
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not (IS_TINY or torch.cuda.is_available()), reason="needs a CUDA GPU"),
    pytest.mark.filterwarnings("error:hf_specsample (is not speculating|runs the draft without)"),
]

SAMPLED = dict(do_sample=True, temperature=0.8, top_k=20, top_p=0.95, max_new_tokens=32)
COUPLED = {"draft_length": 3, "verification": "coupled"}
both_lengths = pytest.mark.parametrize("config", [COUPLED, None], ids=["fixed", "tuned"])
both_runners = pytest.mark.parametrize("graphs", [False, True], ids=["eager", "graphed"], indirect=True)


@pytest.fixture
def graphs(request, monkeypatch):
    """Switches graphs on, unless it is given False. It holds an entry for each replay."""
    replays = []

    def counting(record):
        def recording(*args):
            replay = record(*args)
            return lambda: replays.append(None) or replay()

        return recording

    monkeypatch.setenv(capture.SWITCH, str(int(getattr(request, "param", True))))
    with taped() if IS_TINY else contextlib.nullcontext(), monkeypatch.context() as patch:
        patch.setattr(capture, "record", counting(capture.record))
        yield replays


def pair(dtype=None, **settings):
    return [model.to(DEVICE, dtype) for model in toys.pair(**settings)]


def prompts(*lengths, device=DEVICE):
    return {name: value.to(device) for name, value in toys.prompts(*lengths).items()}


def random_state():
    return torch.get_rng_state() if IS_TINY else torch.cuda.get_rng_state()


def assert_same_as_plain(target, draft, config=COUPLED, lengths=(7, 4), **settings):
    torch.manual_seed(0)
    expected, state = target.generate(**prompts(*lengths), **SAMPLED), random_state()
    torch.manual_seed(0)
    drafting = dict(assistant_model=draft, speculative_config=config)
    output = hf_specsample.generate(target, **prompts(*lengths), **SAMPLED, **drafting, **settings)
    stats = hf_specsample.last_stats(target)
    assert torch.equal(output, expected) and torch.equal(random_state(), state)
    assert stats.fallback is None and stats.accepted
    return stats


@both_lengths
@both_runners
def test_a_seed_gives_plain_text(config, graphs):
    with priced():
        stats = assert_same_as_plain(*pair(), config)
    assert (stats.runner == "cuda") == bool(graphs) == (os.environ[capture.SWITCH] == "1")


def test_graphs_outlast_many_temperatures_and_each_others_end(graphs):
    """To destroy a graph frees its stream's cuBLAS workspace, and torch has only 32 streams."""
    target, draft = pair()
    for step in range(45):
        call = dict(assistant_model=draft, speculative_config=COUPLED, temperature=0.5 + step / 50)
        hf_specsample.generate(target, **prompts(7, 4), **SAMPLED | call | dict(max_new_tokens=4))
        if step % 15 == 0:
            hf_specsample.disable(target)
    assert assert_same_as_plain(target, draft).runner == "cuda"


def test_a_lora_and_a_window_are_graphed(graphs):
    peft = pytest.importorskip("peft")
    target, draft = pair(kind="mistral", sliding_window=5, noise=0)
    config = peft.LoraConfig(r=2, lora_alpha=0.02, target_modules=["q_proj"], init_lora_weights=False)
    assert assert_same_as_plain(toys.seeded(lambda: peft.get_peft_model(target, config)), draft).runner == "cuda"


def test_a_draft_on_the_cpu():
    target, draft = pair()
    assert_same_as_plain(target, draft.cpu())


@pytest.mark.parametrize("elsewhere", ["cpu", "disk", 1])
def test_a_split_target(elsewhere, tmp_path):
    if elsewhere == 1 and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    target, draft = toys.pair()
    target.save_pretrained(tmp_path)
    device_map = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], "cpu" if IS_TINY else 0)
    device_map |= dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], elsewhere)
    target = tf.AutoModelForCausalLM.from_pretrained(tmp_path, device_map=device_map, offload_folder=tmp_path / "spill")
    assert_same_as_plain(target, draft.to(DEVICE))


@pytest.mark.parametrize("lengths", [(40,), (40, 23)], ids=["single", "padded"])
def test_logits_in_bfloat16_are_as_near_to_float32_as_plain_steps_are(graphs, lengths, record_property):
    """Heads of 64 in 16 bits reach the fused attention kernels, which float32 does not."""
    target, draft = pair(torch.bfloat16, noise=0.01, **toys.WIDE)
    inputs, tokens = prompts(*lengths), 24
    call = dict(max_new_tokens=tokens, do_sample=False, output_logits=True, return_dict_in_generate=True)
    config = COUPLED | dict(fast_kernels=False)  # a tape cannot record the CPU kernels
    ours = hf_specsample.generate(target, **inputs, **call, assistant_model=draft, speculative_config=config)
    assert ours.speculative_stats.accepted and graphs

    def same_text(ids, scores):
        return torch.zeros_like(scores).scatter(1, ours.sequences[:, ids.shape[1], None], 1.0)

    def plain_logits(model):
        return torch.stack(model.generate(**inputs, **call, logits_processor=[same_text]).logits)

    plain, exact = plain_logits(target), plain_logits(target.float())
    our_error, plain_error = distance(torch.stack(ours.logits), exact), distance(plain, exact)
    record_property("distance from float32", f"ours {our_error:.4f}, plain {plain_error:.4f}")
    assert our_error < 2 * plain_error


@pytest.mark.parametrize("rule", ["rejection", "coupled"])
def test_a_replayed_draft_guesses_as_the_eager_one(graphs, monkeypatch, rule):
    target, draft = pair()

    def course():
        config = dict(draft_length=3, verification=rule, seed=0)
        output = hf_specsample.generate(
            target, **prompts(7, 4), **SAMPLED, assistant_model=draft, speculative_config=config
        )
        return output.tolist(), hf_specsample.last_stats(target).accepted_by_position

    with torch.inference_mode():
        first = course()
    graphs.clear()
    assert course() == first and len(graphs) > 40
    monkeypatch.setenv(capture.SWITCH, "0")
    assert course() == first


def test_a_replayed_head_guesses_as_scripted(graphs):
    sizes = shape(128, 128, 2, 2, 1, 300)
    target, _ = scripted_pair(sizes, sizes, 1.0, device=DEVICE, dtype=torch.bfloat16)
    call = dict(assistant_model=scripted_head(target, 1.0, 200), speculative_config=COUPLED, max_new_tokens=33)
    output = hf_specsample.generate(target, **counting_prompts(1, 8, target), **call, do_sample=False)
    assert output.tolist() == [list(range(41))]
    assert hf_specsample.last_stats(target).accepted == 24 and len(graphs) > 32


@pytest.mark.skipif(not hasattr(tf.StaticLayer, "crop"), reason="this static cache cannot be rewound")
def test_a_compiled_target_gives_plain_text(graphs):
    target, draft = pair(num_hidden_layers=1)
    for _ in range(2):  # the second call replays what the first recorded
        assert_same_as_plain(target, draft, lengths=(7,), cache_implementation="static")


@contextlib.contextmanager
def counting_waits(monkeypatch, *models):
    """Gives a list that grows with each wait for the device, transformers' own included."""
    if IS_TINY:
        for model in models:
            place(model)
        with SimulatedCuda(monkeypatch) as cuda:
            yield cuda.waits
        return
    waits = []

    def note(message, category, filename, lineno, *_):
        waits.extend([f"{filename}:{lineno}"] * ("synchronizing" in str(message)))

    with warnings.catch_warnings():
        warnings.filterwarnings("always", ".*synchronizing")
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("config", [None, dict(draft_length=3), dict(draft_length=3, verification="block")], ids=str)
def test_a_round_with_graphs_waits_for_the_device_once(graphs, config, monkeypatch, record_property):
    (target, draft), passes = pair(noise=0.08), []
    with counting_waits(monkeypatch, target, draft) as waits, priced():
        call = dict(prompts(7, 4, device="cuda:0"), **SAMPLED, assistant_model=draft, speculative_config=config)
        hf_specsample.generate(target, **call)  # the first call checks the model, and captures
        hf_specsample.generate(target, **call)
        with before(Rounds, "round", lambda: passes.append((len(waits), capture.count))):
            hf_specsample.generate(target, **call)
    spans = itertools.pairwise(passes[1:])
    rounds = [waits[start:end] for (start, first), (end, last) in spans if first == last]  # a capture is checked
    record_property("waits a round", max(map(len, rounds)))
    assert len(rounds) > 2 and all(len(each) == 1 for each in rounds), rounds
