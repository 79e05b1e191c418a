"""Trains the same tiny pair, alone or under `accelerate launch`, on steps that each hold all the data."""

import os
import sys
from pathlib import Path

import torch

from tests.distill import helpers


def train(folder, processes):
    """For a draft and for a head: the weights, and the held-out overlap."""
    target, draft = helpers.pair(eos_token_id=list(range(2, 20)))
    options = dict(optim="sgd", max_grad_norm=0, learning_rate=0.05, warmup_steps=0, generation_batch_size=3)
    batching = dict(per_device_train_batch_size=4 // processes, gradient_accumulation_steps=2)
    settings = dict(held_out=helpers.texts(11, 1), **options, **batching)
    subjects = [
        helpers.trainer(Path(folder, "draft"), target, draft, helpers.texts(8), **settings),
        helpers.head_trainer(Path(folder, "head"), helpers.pair(eos_token_id=None)[0], helpers.texts(8), **settings),
    ]
    for subject in subjects:
        assert subject.args.world_size == processes
        subject.train()
    return [(helpers.weights(subject.model), subject.evaluate()["eval_overlap"]) for subject in subjects]


if __name__ == "__main__":
    torch.save(train(sys.argv[1], 2), Path(sys.argv[1], f"rank{os.environ['RANK']}.pt"))
    torch.distributed.barrier()
    os._exit(0)  # now and then, gloo's threads abort a process whose interpreter shuts down
