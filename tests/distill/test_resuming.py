"""A stopped run ends as an unbroken one does, on another day or with a damaged checkpoint."""

import datetime
import os
import shutil
from pathlib import Path

import peft
import pytest
import torch
from transformers.utils import chat_template_utils

from hf_specsample.distill import DraftTrainer, job
from hf_specsample.distill.dates import StoppedClock
from hf_specsample.distill.resuming import last_checkpoint
from hf_specsample.tools.cli.main import main
from tests import toys
from tests.distill import helpers

FILES = ["*model.safetensors", "*config.json", "optimizer.pt", "scheduler.pt", "rng_state.pth", "trainer_state.json"]


def train(kind, folder, *callbacks, resume=True, **settings):
    target, draft = helpers.pair()
    extra = dict(callbacks=list(callbacks))
    if kind == "lora":
        extra["peft_config"] = peft.LoraConfig(r=2, target_modules="all-linear")
    settings = dict(extra=extra, save_strategy="steps", save_steps=1, per_device_train_batch_size=8) | settings
    if kind == "head":
        trainer = helpers.head_trainer(folder, target, **settings)
    else:
        trainer = helpers.trainer(folder, target, draft, **settings)
    trainer.train(resume_from_checkpoint=resume)
    return helpers.weights(trainer.model)


def cut(folder, pattern):
    for path in folder.glob(pattern):
        os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize("kind", ["draft", "lora", "head"])
def test_a_checkpoint_with_any_file_cut_short_is_passed_over(kind, tmp_path):
    stopped = tmp_path / "stopped"
    with pytest.raises(helpers.Killed):
        train(kind, stopped, helpers.KillAt(3), save_total_limit=None)
    shutil.copytree(last := stopped / "checkpoint-2", tmp_path / "spare")
    for pattern in FILES:
        shutil.copytree(tmp_path / "spare", last, dirs_exist_ok=True)
        assert last_checkpoint(stopped) == str(last)
        cut(last, pattern)
        with pytest.warns(UserWarning, match="checkpoint-2 is passed over"):
            assert last_checkpoint(stopped) == str(stopped / "checkpoint-1")
    with pytest.raises(ValueError, match=r"trainer_state\.json is missing or cut short"):
        train(kind, stopped, resume=str(last))
    with pytest.warns(UserWarning, match="passed over"):
        assert torch.equal(train(kind, stopped, helpers.KillAt(1)), train(kind, tmp_path / "whole"))


def test_a_damaged_best_checkpoint_is_trained_again(tmp_path):
    settings = dict(greater_is_better=False)  # so that the first is the best
    with pytest.raises(helpers.Killed):
        train("draft", tmp_path / "stopped", helpers.KillAt(4), **settings)
    best, last = sorted((tmp_path / "stopped").glob("checkpoint-*"))
    cut(best, "optimizer.pt")
    assert last_checkpoint(tmp_path / "stopped") == str(last)
    cut(best, "model.safetensors")
    with pytest.warns(UserWarning, match="passed over"):
        resumed = train("draft", tmp_path / "stopped", **settings)
    assert torch.equal(resumed, train("draft", tmp_path / "whole", **settings))


@pytest.mark.parametrize(("student", "noted"), [("--draft draft", True), ("--head", True), ("--draft draft", False)])
def test_a_run_keeps_the_date_that_it_began_on(student, noted, tmp_path, monkeypatch):
    began = datetime.datetime(2030, 1, 31, 23, 59)

    def distill(output, now, killed_at=None):
        class Clock(datetime.datetime):
            @classmethod
            def now(cls):
                return now

        callbacks = [helpers.KillAt(killed_at)]
        monkeypatch.setattr(chat_template_utils, "datetime", Clock)
        monkeypatch.setattr(
            job, "DraftTrainer", lambda *args, **named: DraftTrainer(*args, **named, callbacks=callbacks)
        )
        flags = "--max-new-tokens 4 --answers-per-prompt 1 --timed-prompts 0 --save-steps 1 --mixed-precision no"
        assert main(f"distill --target target {student} --prompts prompts.jsonl {flags} --output {output}".split()) == 0
        return Path(output, "model.safetensors").read_bytes()

    monkeypatch.chdir(tmp_path)
    helpers.saved_pair(tmp_path, count=8)
    tokenizer = toys.tokenizer()
    tokenizer.chat_template = "{{ strftime_now('%d %b %H:%M') }} {{ messages[0].content }}"
    tokenizer.save_pretrained("target")
    with pytest.raises(helpers.Killed):
        distill("out", began, killed_at=3)
    if not noted:  # as 0.1.0 left it
        Path("out/_training/_began.txt").unlink()
        os.utime("out/_training/run.json", (began.timestamp(),) * 2)
    assert distill("out", began + datetime.timedelta(hours=9), killed_at=1) == distill("whole", began)


@pytest.mark.parametrize("named", [False, True])
def test_a_stopped_clock_changes_nothing_else_in_a_template(named, tmp_path):
    template = "\n  {% set form = '%A %-d %B %Y' %}\n"
    template += "{%if strftime_now is defined %}{{ strftime_now(form) + '!' }}{% endif %}"
    tokenizer = toys.tokenizer()
    tokenizer.chat_template = given = {"default": template} if named else template
    (tmp_path / "_began.txt").write_text("2030-01-05T10:00:00")
    stopped = StoppedClock(tmp_path, tokenizer, {}).tokenizer
    assert stopped.apply_chat_template([{"role": "user"}], tokenize=False) == "\nSaturday 5 January 2030!"
    assert tokenizer.chat_template == given
