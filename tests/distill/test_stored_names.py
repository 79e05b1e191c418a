"""Answers cached and runs stopped by release 0.1.0 are found under the names that it gave them."""

import json

import pytest

from hf_specsample.distill import DraftTrainer, cache, job
from hf_specsample.tools.cli.main import main
from tests.distill import helpers


def test_the_names_are_those_of_the_first_release(tmp_path, monkeypatch):
    target, draft, prompts = helpers.saved_pair(tmp_path, count=8)
    for module in (cache, job):  # random weights differ between versions of torch
        monkeypatch.setattr(module, "fingerprint", lambda model: "a model")
    callbacks = [helpers.KillAt(1)]
    monkeypatch.setattr(job, "DraftTrainer", lambda *args, **kwargs: DraftTrainer(*args, **kwargs, callbacks=callbacks))
    flags = ["--target", target, "--draft", draft, "--prompts", prompts, "--max-new-tokens", "4"]
    flags += ["--answers-per-prompt", "1"]  # its default
    with pytest.raises(helpers.Killed):
        main(["distill", *flags, "--output", str(tmp_path / "out")])
    run = json.loads((tmp_path / "out/_training/run.json").read_text())
    answers = [path.name for path in (tmp_path / "out/_answers").iterdir()]
    assert (run["version"], run["key"]) == (1, "2d881627a2c4d758deb3b0316e5e7c4fcff5da198943d0cd6fc1fb341c83ad3f")
    assert answers == ["534b47588cae28f07abdb098584b281d.safetensors"]
