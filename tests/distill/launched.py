"""Trains the same tiny pair, alone or under `accelerate launch`, on steps that each hold all the data."""

import os
import sys
from pathlib import Path

import torch

from tests.distill import helpers


def train(folder, processes):
    target, draft = helpers.pair(eos_token_id=list(range(2, 20)))
    options = dict(optim="sgd", max_grad_norm=0, learning_rate=0.05, warmup_steps=0, generation_batch_size=3)
    batching = dict(per_device_train_batch_size=4 // processes, gradient_accumulation_steps=2)
    subject = helpers.trainer(
        folder, target, draft, helpers.texts(8), held_out=helpers.texts(11, 1), **options, **batching
    )
    assert subject.args.world_size == processes
    subject.train()
    return helpers.weights(draft), subject.evaluate()["eval_overlap"]


if __name__ == "__main__":
    torch.save(train(sys.argv[1], 2), Path(sys.argv[1], f"rank{os.environ['RANK']}.pt"))
    torch.distributed.destroy_process_group()
