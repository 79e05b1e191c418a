import datasets
import peft
import pytest
import torch
from safetensors.torch import load_file

import hf_specsample

from .. import toys
from ..oracle import COUPLED

trl = pytest.importorskip("trl", reason="run by make test-callers")

PROMPTS = ["Count from one to twenty in words.", "Write a Python function that adds two numbers, with a docstring."]


def train(model, tokenizer, folder, lora=None, **settings):
    """Two steps, so that the second samples from changed weights. Returns each one's texts and stats."""
    texts, stats = [], []

    def reward(completions, **_):
        texts.append([completion[0]["content"] for completion in completions])
        stats.append(hf_specsample.last_stats(model))
        return [float(len(set(text))) for text in texts[-1]]

    sizes = dict(max_steps=2, per_device_train_batch_size=4, num_generations=2, max_completion_length=16)
    args = trl.GRPOConfig(folder, use_cpu=True, report_to="none", save_strategy="no", **sizes, **settings)
    chats = [[dict(role="system", content="Be brief."), dict(role="user", content=text)] for text in PROMPTS]
    prompts = datasets.Dataset.from_dict({"prompt": chats})
    trainer = trl.GRPOTrainer(model, reward, args, prompts, processing_class=tokenizer, peft_config=lora)
    trainer.train()
    trainer.save_model()
    return texts, stats


def assert_speculated(stats):
    assert len(stats) == 2 and stats[0] is not stats[1]
    assert all(step.fallback is None and step.accepted for step in stats), stats


@pytest.mark.hub
def test_grpo_steps_with_lora_speculate_and_sample_plains_text(load_target, tokenizer, draft, tmp_path):
    def run(model, name):
        lora = peft.LoraConfig(task_type="CAUSAL_LM")
        torch.manual_seed(0)  # for the adapter's start
        return train(model, tokenizer, tmp_path / name, lora, bf16=False, learning_rate=1e-3, temperature=0.7)

    expected, _ = run(load_target(), "plain")
    texts, stats = run(hf_specsample.enable(load_target(), draft, **COUPLED), "ours")
    assert texts == expected
    assert_speculated(stats)


@pytest.mark.parametrize("bf16", [False, True], ids=["float32", "autocast"])
def test_training_every_weight_saves_the_same_model_and_no_draft(bf16, tmp_path):
    def run(model, name):
        texts, stats = train(model, toys.tokenizer(chat=True), tmp_path / name, bf16=bf16, learning_rate=1e-4)
        return texts, stats, load_file(tmp_path / name / "model.safetensors")

    expected, _, weights = run(toys.causal_lm(), "plain")
    texts, stats, saved = run(hf_specsample.enable(*toys.pair(), **COUPLED), "ours")
    assert texts == expected
    assert_speculated(stats)
    assert saved.keys() == weights.keys() and all(torch.equal(saved[name], weights[name]) for name in saved)
    assert not torch.equal(saved["lm_head.weight"], toys.causal_lm().lm_head.weight)
