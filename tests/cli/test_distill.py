import re

import peft
import pytest
import torch
import transformers as tf
from huggingface_hub import ModelCard

from hf_specsample.cli import loading
from hf_specsample.cli.main import main
from hf_specsample.distill import DraftTrainer, job
from tests import toys
from tests.distill import helpers

QUICK = ["--max-new-tokens", "8", "--epochs", "2", "--learning-rate", "3e-3", "--timed-prompts", "1"]


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def distill(flags="", draft="--draft draft"):
    return main(["distill", *QUICK, *f"--target target {draft} --data prompts.jsonl --output out {flags}".split()])


def load(folder):
    return tf.AutoModelForCausalLM.from_pretrained(folder)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_it_saves_an_ordinary_model_and_reports_the_gain(tmp_path, capsys):
    helpers.saved_pair(tmp_path, dtype=torch.bfloat16, count=200)
    given = contents(tmp_path)
    assert distill() == 0
    printed = capsys.readouterr().out
    assert "Result: overlap gained" in printed
    assert re.search(r"tokens a round +\| +1\.00 \| +\d\.\d\d \| +\d\.\d\d", printed)
    assert (load("out").dtype, load("out").config.use_cache) == (torch.bfloat16, True)
    assert tf.AutoTokenizer.from_pretrained("out").get_vocab() == toys.tokenizer().get_vocab()
    card = ModelCard.load(tmp_path / "out/README.md")
    assert "speculative-decoding" in card.data.tags
    assert re.search("Result: .*", printed)[0] in card.text
    assert given.items() <= contents(tmp_path).items()
    assert not (tmp_path / "out/_training").exists()


def test_a_matched_pair_is_told_no_gain(tmp_path, capsys):
    helpers.saved_pair(tmp_path)
    assert distill("--timed-prompts 0", draft="--draft target") == 0
    assert "Result: no gain" in capsys.readouterr().out


def test_layers_are_cut_from_an_encoder_decoder_target(tmp_path):
    helpers.saved_pair(tmp_path, "t5")
    assert distill("--layers 1", draft="") == 0
    assert len(tf.AutoModelForSeq2SeqLM.from_pretrained("out").decoder.block) == 1


def test_lora_is_merged_unless_asked_and_an_overwrite_leaves_no_stale_model(tmp_path):
    helpers.saved_pair(tmp_path)
    assert distill("--lora-rank 2 --keep-adapter") == 0
    adapted = peft.PeftModel.from_pretrained(load("draft"), "out").merge_and_unload()
    (tmp_path / "out/notes.txt").write_text("mine")
    assert distill("--lora-rank 2 --overwrite") == 0
    assert not list(tmp_path.glob("out/adapter*"))
    assert (tmp_path / "out/notes.txt").read_text() == "mine"
    torch.testing.assert_close(helpers.weights(load("out")), helpers.weights(adapted))
    assert not torch.equal(helpers.weights(adapted), helpers.weights(load("draft")))


def test_the_same_command_resumes_and_another_is_refused(tmp_path, monkeypatch, capsys):
    def killed_at(step):
        return lambda *args, **kwargs: DraftTrainer(*args, **kwargs, callbacks=[helpers.KillAt(step)])

    def kill(*_):
        raise helpers.Killed

    helpers.saved_pair(tmp_path)
    assert distill("--output whole") == 0
    monkeypatch.setattr(job, "DraftTrainer", killed_at(8))
    with pytest.raises(helpers.Killed):
        distill()
    assert distill("--loss reverse_kl") == 1
    assert "unfinished run" in capsys.readouterr().err
    monkeypatch.setattr(job, "DraftTrainer", killed_at(1))  # a run that began again would die
    with monkeypatch.context() as patch, pytest.raises(helpers.Killed):
        patch.setattr(job, "race", kill)
        distill()
    assert distill() == 0
    assert torch.equal(helpers.weights(load("out")), helpers.weights(load("whole")))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--output taken", "taken already holds config.json"),
        ("--output taken --draft taken --overwrite", "holds a model that this run reads"),
        ("--output prompts.jsonl/out", "cannot write to"),
        ("--data broken.jsonl", "broken.jsonl, line 2: invalid JSON"),
        ("--eval-data missing.txt", "missing.txt: no such file"),
        ("--data one.txt", "one.txt: at least two different prompts"),
        ("--answers given", "prompts.jsonl, line 1: no token to supervise"),
        ("--column question", "no column 'question'"),
        ("--keep-adapter", "--keep-adapter needs --lora-rank"),
        ("--epochs 0", "expected an integer > 0"),
    ],
)
def test_bad_input_is_named_before_any_model_loads(flags, message, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(loading, "load", lambda args: pytest.fail("a model was loaded"))
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken/config.json").write_text("{}")
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "a"}\n{"prompt": "b"}\n')
    (tmp_path / "broken.jsonl").write_text('{"prompt": "a"}\n{"prompt": \n')
    (tmp_path / "one.txt").write_text("a\n")
    given = contents(tmp_path)
    assert distill(flags) != 0
    assert message in capsys.readouterr().err
    assert contents(tmp_path) == given


def test_too_many_layers_are_refused(tmp_path, capsys):
    helpers.saved_pair(tmp_path)
    assert distill("--layers 3") == 1
    assert "--layers must be from 1 to 2" in capsys.readouterr().err


def test_the_target_may_be_an_adapter(tmp_path, capsys):
    helpers.saved_pair(tmp_path, count=200)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules="all-linear", init_lora_weights=False)
    toys.seeded(lambda: peft.get_peft_model(load("target"), config)).save_pretrained("tuned")
    assert distill("--target tuned", draft="--draft target") == 0
    assert "Result: overlap gained" in capsys.readouterr().out
