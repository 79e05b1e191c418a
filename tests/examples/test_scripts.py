"""Each example, run as a script on small models, prints what plain `generate` gives."""

import io
import json
import runpy
import sys
import wave
from pathlib import Path

import peft
import pytest
import torch
import transformers as tf

import hf_specsample

from .. import toys
from ..clocks import priced
from ..tools.hub import saved

EXAMPLES = Path(__file__).parents[2] / "examples"
TOKENS = 20


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    return saved.chat_pair(tmp_path_factory.mktemp("models"))


@pytest.fixture
def run(names, monkeypatch):
    """Runs a script and returns its variables."""

    def run(script, *args):
        flags = ["--target", names[0], "--draft", names[1], "--max-new-tokens", TOKENS, *args]
        monkeypatch.setattr(sys, "argv", [script, *map(str, flags)])
        return runpy.run_path(str(EXAMPLES / script), run_name="__main__")

    with torch.random.fork_rng(devices=[]), priced():
        yield run


@pytest.fixture
def plain(names):
    return tf.AutoModelForCausalLM.from_pretrained(names[0])


def reply(model, messages):
    tokenizer = toys.tokenizer(chat=True)
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=TOKENS)
    return tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def assert_speculated(variables):
    stats = hf_specsample.last_stats(variables["model"])
    assert stats.fallback is None and stats.accepted > 0


def test_quick_start(run, plain, capsys):
    variables = run("quick_start.py")
    assert capsys.readouterr().out.startswith(reply(plain, variables["messages"]) + "\n")
    assert_speculated(variables)


def test_streaming_chat_reuses_its_cache(run, plain, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\nGo on\nWhy?\n"))
    variables = run("streaming_chat.py")
    replies = [reply(plain, variables["messages"][:turn]) for turn in (1, 3, 5)]
    assert capsys.readouterr().out == "".join(f"{text}\n" for text in replies)
    assert variables["reused"] > len(variables["prompt"]) / 2
    assert_speculated(variables)


def test_batch(run, plain):
    variables = run("batch.py")
    torch.manual_seed(0)
    expected = plain.generate(**variables["inputs"], do_sample=True, temperature=0.7, max_new_tokens=TOKENS)
    assert torch.equal(variables["ids"], expected)
    assert_speculated(variables)


def test_json_grammar(run, capsys):
    variables = run("json_grammar.py", "--max-new-tokens", 200)
    assert json.loads(capsys.readouterr().out.splitlines()[0]).keys() == {"city", "is_capital"}
    assert_speculated(variables)


def test_lora(run, plain, capsys, tmp_path):
    variables = run("lora.py")
    unadapted = reply(plain, variables["messages"])
    assert capsys.readouterr().out.startswith(unadapted + "\n")

    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    adapted = toys.seeded(lambda: peft.get_peft_model(plain, config))
    adapted.save_pretrained(tmp_path, save_embedding_layers=False)
    assert_speculated(run("lora.py", "--adapter", tmp_path))
    expected = reply(adapted, variables["messages"])
    assert expected != unadapted and capsys.readouterr().out.startswith(expected + "\n")


def test_offload(run, plain, capsys):
    variables = run("offload.py", "--memory", "290KB")
    assert capsys.readouterr().out.startswith(reply(plain, variables["messages"]) + "\n")
    assert variables["on_disk"]
    assert_speculated(variables)


def test_own_loop(run, plain, capsys):
    variables = run("own_loop.py", "--temperature", 0)
    greedy = reply(plain, variables["messages"]) + "\n"
    assert capsys.readouterr().out.startswith(greedy)
    assert TOKENS / 5 < variables["rounds"] < TOKENS  # some draft tokens were rejected, and some accepted
    run("own_loop.py", "--temperature", 2)
    assert not capsys.readouterr().out.startswith(greedy)


def write_noise(path, rate):
    samples = torch.randint(-9000, 9000, (8000,), dtype=torch.int16, generator=torch.Generator().manual_seed(0))
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes(samples.numpy().tobytes())
    return path


def test_transcribe(run, tmp_path):
    target, draft = saved.whisper_pair()
    target.save_pretrained(tmp_path / "target")
    draft.save_pretrained(tmp_path / "draft")
    tf.WhisperProcessor(tf.WhisperFeatureExtractor(chunk_length=1), toys.tokenizer()).save_pretrained(
        tmp_path / "target"
    )
    audio = write_noise(tmp_path / "noise.wav", 16000)
    variables = run("transcribe.py", audio, "--target", tmp_path / "target", "--draft", tmp_path / "draft")
    assert torch.equal(variables["ids"], target.generate(**variables["inputs"], max_new_tokens=TOKENS))
    assert_speculated(variables)


def test_transcribe_refuses_another_sample_rate(run, tmp_path, capsys):
    with pytest.raises(SystemExit):
        run("transcribe.py", write_noise(tmp_path / "noise.wav", 8000))
    assert "must be 16 kHz" in capsys.readouterr().err


def test_gradio_demo(names, monkeypatch):
    monkeypatch.setenv("GRADIO_ANALYTICS_ENABLED", "False")
    gradio, launched = pytest.importorskip("gradio"), []
    monkeypatch.setattr(gradio.Blocks, "launch", lambda app, **options: launched.append(options))
    monkeypatch.setattr(sys, "argv", ["demo", "--target", names[0], "--draft", names[1], "--port", "7999"])
    with torch.random.fork_rng(devices=[]):
        runpy.run_path(str(EXAMPLES / "gradio_demo.py"))
    assert [options["server_port"] for options in launched] == [7999]
