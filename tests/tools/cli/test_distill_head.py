import json
import re
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard

import hf_specsample
from hf_specsample.distill import DraftTrainer, job
from hf_specsample.tools.cli.main import main
from tests import toys
from tests.disks import full_disk
from tests.distill import helpers
from tests.oracle import GREEDY, assert_same


@pytest.fixture(autouse=True)
def saved_target(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    helpers.saved_pair(tmp_path, count=20)


def distill(flags="", answers="--answers-per-prompt 1 --timed-prompts 0 --save-steps 5"):
    command = "distill --head --target target --prompts prompts.jsonl --max-new-tokens 8 --output out"
    return main(f"{command} {answers} {flags}".split())


def test_it_saves_a_head_that_drafts_and_reports_the_curve(tmp_path, capsys):
    assert distill("--batch-size 32 --learning-rate 1e-2 --timed-prompts 1", answers="") == 0
    printed, said = capsys.readouterr()
    assert "samples 16 answers to each" in said and "256 bytes a token on disk" in said
    curve = re.findall(r"^\| +([\d,]+) +\| +(0\.\d+) \|$", printed, re.MULTILINE)
    assert len(curve) > 1 and float(curve[-1][1]) > float(curve[0][1])
    assert re.search(r"tokens a round +\| +1\.00 \| +[1-4]\.\d\d", printed)
    config = json.loads(Path("out/config.json").read_text())
    assert config["speculators_model_type"] == "eagle3"
    assert config["speculators_config"]["verifier"]["name_or_path"] == "target"
    card = ModelCard.load(tmp_path / "out/README.md")
    assert "eagle3" in card.data.tags and re.search("Speed: .*", printed)[0] in card.text
    assert sorted(path.name for path in Path("out").iterdir()) == [
        "README.md",
        "_answers",
        "config.json",
        "model.safetensors",
    ]
    target, head, _ = hf_specsample.load_pair("target", "out")
    assert assert_same(target, head, gains=False, **toys.prompts(), **GREEDY).drafted


@pytest.mark.parametrize(("dtype", "flags"), [("bfloat16", ""), ("float16", "--mixed-precision bf16")])
def test_a_head_has_its_targets_type(dtype, flags, tmp_path):
    helpers.saved_pair(tmp_path, dtype=getattr(torch, dtype), count=8)
    assert distill(f"--no-cache-states {flags}") == 0
    assert json.loads(Path("out/config.json").read_text())["dtype"] == dtype
    assert not Path("out/_answers/states").exists()


def test_the_same_command_resumes_and_another_is_refused(monkeypatch, capsys):
    def killed_at(step):
        callbacks = [helpers.KillAt(step)]
        monkeypatch.setattr(
            job, "DraftTrainer", lambda *args, **named: DraftTrainer(*args, **named, callbacks=callbacks)
        )

    assert distill("--batch-size 4 --output whole") == 0
    killed_at(8)
    with pytest.raises(helpers.Killed):
        distill("--batch-size 4")
    for flags in ("--unroll-steps 2", "--draft-vocab-size 50"):
        assert distill(f"--batch-size 4 {flags}") == 1 and "unfinished run" in capsys.readouterr().err
    killed_at(1)
    assert distill("--batch-size 4") == 0
    assert Path("out/model.safetensors").read_bytes() == Path("whole/model.safetensors").read_bytes()


def test_a_full_disk_is_named_and_the_run_can_go_on_without_cached_states(capsys):
    with full_disk(20_000):
        status = distill()
    assert status == 1 and "could not write out/_answers/states" in capsys.readouterr().err
    assert distill("--no-cache-states") == 0


def test_a_head_that_diverged_is_not_saved(capsys):
    assert distill("--learning-rate 1e30") == 1
    assert "diverged" in capsys.readouterr().err
    assert not Path("out/config.json").exists()
