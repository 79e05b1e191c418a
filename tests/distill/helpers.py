"""Tiny pairs, prompts and trainers for the distillation tests."""

import json
import random

import torch
import transformers as tf

from hf_specsample.distill import DraftTrainer, DraftTrainingArguments, HeadTrainingArguments
from tests import toys


def texts(count=24, seed=0):
    chance = random.Random(seed)
    return ["".join(chance.choices("abcdefgh", k=chance.randint(4, 9))) for _ in range(count)]


def pair(kind="llama", **settings):
    """A target that stops now and then, and a draft that has drifted from it."""
    target = t5() if kind == "t5" else toys.causal_lm(kind, **dict(eos_token_id=2) | settings)
    return target, toys.perturbed(target, 0.25)


def t5():
    sizes = dict(vocab_size=toys.VOCAB, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4)
    config = tf.T5Config(**sizes, decoder_start_token_id=0, pad_token_id=0, eos_token_id=2)
    return toys.seeded(lambda: tf.T5ForConditionalGeneration(config))


def trainer(folder, target, draft, data=None, *, chat=False, held_out=None, extra=None, **settings):
    defaults = dict(max_new_tokens=8, num_train_epochs=2, learning_rate=3e-3, top_k=16, disable_tqdm=True)
    kind = HeadTrainingArguments if draft is None else DraftTrainingArguments
    return DraftTrainer(
        model=draft,
        target=target,
        args=kind(output_dir=str(folder), use_cpu=True, **defaults | settings),
        train_dataset=texts() if data is None else data,
        eval_dataset=held_out,
        processing_class=toys.tokenizer(chat),
        **extra or {},
    )


def head_trainer(folder, target, data=None, **settings):
    defaults = dict(answers_per_prompt=1, draft_vocab_size=80, bf16=False, save_strategy="epoch")
    return trainer(folder, target, None, data, **defaults | settings)


def saved_pair(folder, kind="llama", dtype=torch.float32, count=48):
    """The paths of a target, a draft and a file of prompts."""
    for name, model in zip(("target", "draft"), pair(kind), strict=True):
        model.to(dtype).save_pretrained(folder / name)
        toys.tokenizer().save_pretrained(folder / name)
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts(count)))
    return [str(folder / name) for name in ("target", "draft", "prompts.jsonl")]


def weights(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


class Killed(BaseException):
    pass


class KillAt(tf.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            raise Killed
