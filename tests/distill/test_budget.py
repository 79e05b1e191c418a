"""More answers when prompts are few, and a stopped run that keeps the number it began with."""

import json

import pytest
import torch
import transformers as tf

from hf_specsample.distill import DraftTrainer, DraftTrainingArguments, HeadTrainingArguments, job
from hf_specsample.tools.cli.main import main
from tests.distill import helpers


@pytest.fixture
def distill(tmp_path, monkeypatch):
    """The command on 9 training prompts, with a budget that has room for three answers to each."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(DraftTrainingArguments, "ANSWER_BUDGET", 130)
    helpers.saved_pair(tmp_path, count=10)
    common = "distill --target target --draft draft --prompts prompts.jsonl --max-new-tokens 4 --timed-prompts 0"

    def run(flags, killed_at=None):
        callbacks = [helpers.KillAt(killed_at)]
        monkeypatch.setattr(
            job, "DraftTrainer", lambda *args, **named: DraftTrainer(*args, **named, callbacks=callbacks)
        )
        return main(f"{common} --keep-worse {flags}".split())

    return run


def weights(folder):
    return helpers.weights(tf.AutoModelForCausalLM.from_pretrained(folder))


@pytest.mark.parametrize(
    ("kind", "prompts", "settings", "answers"),
    [
        (DraftTrainingArguments, 58, {}, 4),
        (DraftTrainingArguments, 125, {}, 2),
        (DraftTrainingArguments, 126, {}, 1),
        (DraftTrainingArguments, 5000, {}, 1),
        (DraftTrainingArguments, 2, {}, 16),
        (DraftTrainingArguments, 58, dict(answers="given"), 1),
        (DraftTrainingArguments, 58, dict(answers="draft"), 1),
        (HeadTrainingArguments, 72, {}, 13),
    ],
)
def test_the_budget(kind, prompts, settings, answers, tmp_path):
    assert kind(output_dir=str(tmp_path), answers_per_prompt=None, **settings).answers_to_each(prompts) == answers


def test_few_prompts_get_more_answers_unless_told_otherwise(distill, capsys):
    assert distill("--output default") == 0
    assert "samples 3 answers to each: at most 108 tokens, of a budget of 130" in capsys.readouterr().err
    assert distill("--output told --answers-per-prompt 3") == 0
    assert "budget" not in capsys.readouterr().err
    assert torch.equal(weights("default"), weights("told"))


def test_greedy_training_has_one_greedy_answer_and_samples_the_rest(tmp_path):
    def answers(count):
        settings = dict(temperature=0, answers_per_prompt=count, eval_strategy="no")
        return helpers.trainer(tmp_path, *helpers.pair(), ["abc"], **settings).get_train_dataloader().dataset

    several = answers(None)
    assert len(several) == 16 and len(set(several)) > 8
    assert several[:1] == answers(1)
    assert len(answers(3)) == 3 and answers(3)[:1] == answers(1)


def test_a_stopped_run_keeps_its_number_when_the_budget_changes(distill, monkeypatch, capsys):
    assert distill("--output whole") == 0
    with pytest.raises(helpers.Killed):
        distill("--output out", killed_at=6)
    monkeypatch.setattr(DraftTrainingArguments, "ANSWER_BUDGET", 1000)
    assert distill("--output out --answers-per-prompt 2") == 1 and "unfinished run" in capsys.readouterr().err
    assert distill("--output out", killed_at=1) == 0
    assert "Resuming with --answers-per-prompt 3" in capsys.readouterr().err
    assert torch.equal(weights("out"), weights("whole"))


def test_a_run_stopped_by_the_first_release_resumes_with_one_answer(distill, tmp_path, capsys):
    assert distill("--output whole --answers-per-prompt 1") == 0
    with pytest.raises(helpers.Killed):
        distill("--output out --answers-per-prompt 1", killed_at=3)
    path = tmp_path / "out/_training/run.json"
    path.write_text(json.dumps({"version": 1, "key": json.loads(path.read_text())["key"]}))
    answers = set(tmp_path.glob("out/_answers/*"))
    assert distill("--output out", killed_at=1) == 0
    assert "Resuming with --answers-per-prompt 1" in capsys.readouterr().err
    assert torch.equal(weights("out"), weights("whole"))
    assert set(tmp_path.glob("out/_answers/*")) == answers


def test_another_run_in_the_folder_does_not_lend_its_number(distill, capsys):
    with pytest.raises(helpers.Killed):
        distill("--output out --answers-per-prompt 1", killed_at=3)
    assert distill("--output out --seed 1 --overwrite") == 0
    assert "samples 3 answers" in capsys.readouterr().err
