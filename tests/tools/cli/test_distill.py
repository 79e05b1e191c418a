import json
import re
from pathlib import Path

import peft
import pytest
import torch
import transformers as tf
from huggingface_hub import ModelCard

from hf_specsample.distill import DraftTrainer, job
from hf_specsample.tools.cli import loading
from hf_specsample.tools.cli.main import main
from tests import toys
from tests.disks import full_disk
from tests.distill import helpers

QUICK = ["--max-new-tokens", "8", "--epochs", "2", "--learning-rate", "3e-3", "--timed-prompts", "1"]
QUICK += ["--answers-per-prompt", "1"]


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def distill(flags="", draft="--draft draft"):
    return main(["distill", *QUICK, *f"--target target {draft} --prompts prompts.jsonl --output out {flags}".split()])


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
    assert "hf_specsample.enable(target)" in card.text
    assert given.items() <= contents(tmp_path).items()
    assert not (tmp_path / "out/_training").exists()


def resuming_only(monkeypatch):
    """From here on, a run that takes a first step dies."""
    callbacks = [helpers.KillAt(1)]
    monkeypatch.setattr(job, "DraftTrainer", lambda *args, **kwargs: DraftTrainer(*args, **kwargs, callbacks=callbacks))


def test_a_draft_that_got_worse_is_saved_only_on_request(tmp_path, monkeypatch, capsys):
    helpers.saved_pair(tmp_path)
    assert distill(draft="--draft target") == 0
    assert "so the draft is saved as it was before" in capsys.readouterr().out
    assert "saved as it was before" in (tmp_path / "out/README.md").read_text()
    assert torch.equal(helpers.weights(load("out")), helpers.weights(load("target")))
    resuming_only(monkeypatch)
    assert distill("--keep-worse", draft="--draft target") == 0
    assert "Result: no gain" in capsys.readouterr().out
    assert not torch.equal(helpers.weights(load("out")), helpers.weights(load("target")))
    assert not (tmp_path / "out/_training").exists()


def test_an_adapter_that_made_the_draft_worse_is_saved_empty(tmp_path):
    helpers.saved_pair(tmp_path)
    assert distill("--lora-rank 2 --keep-adapter --learning-rate 1", draft="--draft target") == 0
    adapted = peft.PeftModel.from_pretrained(load("target"), "out").merge_and_unload()
    assert torch.equal(helpers.weights(adapted), helpers.weights(load("target")))


@pytest.mark.parametrize(
    ("size", "place"), [(1000, "out/_answers"), (50_000, "out/_training"), (120_000, "out/_training")]
)
def test_a_full_disk_is_named_and_keeps_the_old_model(size, place, tmp_path, capsys):
    """The sizes stop the answers, a checkpoint's weights and its optimiser's state."""
    helpers.saved_pair(tmp_path)
    load("draft").save_pretrained("out")
    old = contents(tmp_path / "out")
    with full_disk(size):
        status = distill("--overwrite --cache-top-k 1")
    assert status == 1 and f"could not write {place}" in capsys.readouterr().err
    assert old.items() <= contents(tmp_path / "out").items()
    assert distill("--overwrite --cache-top-k 1 --timed-prompts 0") == 0


def test_a_run_killed_while_its_model_moves_in_is_finished_by_the_same_command_only(tmp_path, monkeypatch, capsys):
    replace = Path.replace

    def killed_at_the_config(new, path):
        if path == Path("out/config.json"):
            raise helpers.Killed
        return replace(new, path)

    helpers.saved_pair(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(helpers.Killed):
        patch.setattr(Path, "replace", killed_at_the_config)
        distill()
    assert (tmp_path / "out/model.safetensors").exists()
    assert distill("--seed 1") == 1 and "unfinished run" in capsys.readouterr().err
    resuming_only(monkeypatch)
    assert distill() == 0
    assert not torch.equal(helpers.weights(load("out")), helpers.weights(load("draft")))
    assert distill() == 1 and "already holds" in capsys.readouterr().err


def test_template_arguments_reach_the_prompts_and_the_card(tmp_path, monkeypatch):
    helpers.saved_pair(tmp_path)
    tokenizer, prompts = toys.tokenizer(), []
    tokenizer.chat_template = "{{ messages[0].content }}{{ '?' if enable_thinking is false else '!' }}"
    tokenizer.save_pretrained("target")

    def race(target, drafts, samples, *_):
        prompts.extend(tokenizer.decode(sample.prompt) for sample in samples)
        return []

    monkeypatch.setattr(job, "race", race)
    assert distill('--keep-worse --chat-template-kwargs {"enable_thinking":false}') == 0
    assert [prompt[-1] for prompt in prompts] == ["?"]
    assert json.dumps({"enable_thinking": False}) in (tmp_path / "out/README.md").read_text()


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
    resuming_only(monkeypatch)
    with monkeypatch.context() as patch, pytest.raises(helpers.Killed):
        patch.setattr(job, "race", kill)
        distill()
    assert distill() == 0
    assert torch.equal(helpers.weights(load("out")), helpers.weights(load("whole")))


def test_a_run_resumes_with_its_cache_inside_the_output(tmp_path, monkeypatch):
    helpers.saved_pair(tmp_path, count=8)
    with monkeypatch.context() as patch, pytest.raises(helpers.Killed):
        resuming_only(patch)
        distill("--cache-dir out/cache/answers")
    assert list(tmp_path.glob("out/cache/answers/*.safetensors"))
    assert distill("--cache-dir out/cache/answers --timed-prompts 0") == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--output taken", "taken already holds config.json"),
        ("--output taken --draft taken --overwrite", "holds a model that this run reads"),
        ("--output prompts.jsonl/out", "cannot write to"),
        ("--prompts broken.jsonl", "broken.jsonl, line 2: invalid JSON"),
        ("--eval-prompts missing.txt", "missing.txt: no such file"),
        ("--prompts one.txt", "one.txt: at least two different prompts"),
        ("--answers given", "prompts.jsonl, line 1: no token to supervise"),
        ("--column question", "no column 'question'"),
        ("--draft self", "give a model as --draft"),
        ("--keep-adapter", "--keep-adapter needs --lora-rank"),
        ("--chat-template-kwargs [1]", "expected a JSON object"),
        ('--chat-template-kwargs {"tokenize":true}', "cannot set tokenize"),
        ("--head", "--draft is for drafts, and --head trains a new head"),
        ("--unroll-steps 2", "--unroll-steps needs --head"),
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
