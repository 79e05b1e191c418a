import runpy
from pathlib import Path

import peft
import pytest
import torch
import transformers as tf

from hf_specsample.distill import DraftTrainer
from hf_specsample.prompts import read_examples
from tests import toys
from tests.distill import helpers


def script(path):
    return runpy.run_path(str(Path(__file__).parents[2] / path))["main"]


def test_the_example_distils_and_pushes_only_when_asked(tmp_path, monkeypatch):
    pushed, main = [], script("examples/distil_and_publish.py")
    monkeypatch.setattr(DraftTrainer, "push_to_hub", lambda self: pushed.append(self.args.hub_model_id))
    inputs = [*helpers.saved_pair(tmp_path), "--max-new-tokens", "8"]
    main([*inputs, str(tmp_path / "private")])
    main([*inputs, str(tmp_path / "public"), "--push", "someone/draft"])
    assert pushed == ["someone/draft"]
    trained, original = (tf.AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("public", "draft"))
    assert not torch.equal(helpers.weights(trained), helpers.weights(original))
    assert str(tmp_path) not in (tmp_path / "public/README.md").read_text()
    with pytest.raises(SystemExit):
        main([*inputs, inputs[1]])


def test_the_example_saves_no_draft_that_got_worse(tmp_path):
    target, _, prompts = helpers.saved_pair(tmp_path)
    script("examples/distil_and_publish.py")([target, target, prompts, str(tmp_path / "out"), "--max-new-tokens", "8"])
    assert not (tmp_path / "out/model.safetensors").exists()


def test_the_narrow_task_writes_an_adapter_and_prompts(tmp_path):
    toys.causal_lm().save_pretrained(tmp_path / "base")
    toys.tokenizer(chat=True).save_pretrained(tmp_path / "base")
    options = ["--model", str(tmp_path / "base"), "--steps", "3", "--prompts", "5"]
    script("benchmarks/narrow_task.py")([str(tmp_path / "task"), *options])
    assert len({str(example.messages) for example in read_examples(str(tmp_path / "task/prompts.jsonl"))}) == 5
    tuned = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "task/adapter").merge_and_unload()
    assert not torch.equal(helpers.weights(tuned), helpers.weights(toys.causal_lm()))
