"""One rank's share of test_ranks.py: `python -m tests.runners.placement.rank FOLDER` writes what each case returned."""

import dataclasses
import datetime
import json
import os
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import transformers as tf
from transformers.distributed import DistributedConfig

import hf_specsample
from tests import toys
from tests.clocks import priced

TOKENS = 12
SAMPLED = dict(do_sample=True, top_k=20)


class NoRepeats(tf.LogitsProcessor):
    """Stateful: it bans every token that it has ever been shown in last place."""

    def __init__(self):
        self.seen = []

    def __call__(self, ids, scores):
        self.seen.append(ids[:, -1:])
        return scores.scatter(1, torch.cat(self.seen, 1), -torch.inf)


def exact_cases():
    """Those in which the first rank's seed must give plain `generate`'s text."""
    coupled = {"draft_length": 3, "verification": "coupled"}
    return {
        "greedy": (dict(), {"draft_length": 3}),
        "coupled": (SAMPLED, coupled),
        "tuned": (SAMPLED, {}),
        "batch": (dict(SAMPLED, **toys.prompts(7, 4), eos_token_id=list(range(80, 96))), coupled),
        "stateful": (dict(SAMPLED, logits_processor=[NoRepeats()]), coupled),
    }


def run_cases(folder, rank):
    sharding = DistributedConfig(tp_size=2)
    target, draft, _ = hf_specsample.load_pair(folder / "target", folder / "draft", distributed_config=sharding)
    draft = toys.perturbed(draft, 0.05 * rank)

    def run(model=target, **kwargs):
        torch.manual_seed(rank)
        kwargs = dict(toys.prompts(7), max_new_tokens=TOKENS, assistant_model=draft) | kwargs
        output = hf_specsample.generate(model, **kwargs)
        return dict(dataclasses.asdict(hf_specsample.last_stats(model)), tokens=output.tolist())

    # Left to itself, the second rank would draft nothing.
    with priced(step=0.05 + 5 * rank):
        results = {name: run(**kwargs, speculative_config=config) for name, (kwargs, config) in exact_cases().items()}
    for rule in ("rejection", "block"):
        results[rule] = run(**SAMPLED, speculative_config={"draft_length": 3, "verification": rule})
    results["other lengths"] = run(**SAMPLED, num_assistant_tokens=2 + rank)
    for late in range(2):
        results[f"rank {late} is late"] = run(num_assistant_tokens=3, max_time=1e-9 if rank == late else 1e9)
    results["early exit"] = run(assistant_model=None, assistant_early_exit=1)
    results["sharded draft"] = run(assistant_model=target, num_assistant_tokens=3)
    broken = toys.perturbed(draft, 0)
    broken.lm_head = torch.nn.Linear(3, 3)
    results["broken draft"] = run(assistant_model=draft if rank else broken, num_assistant_tokens=3)

    stages, _, _ = hf_specsample.load_pair(folder / "target", distributed_config=DistributedConfig(pp_size=2))
    results["pipeline"] = run(stages, num_assistant_tokens=3)

    whole = tf.AutoModelForCausalLM.from_pretrained(folder / "target")
    results["data parallel"] = run(
        whole, **toys.prompts(5 + rank, seed=rank), **SAMPLED, max_new_tokens=TOKENS * (1 + rank)
    )
    return results


def main(folder):
    rank = int(os.environ["RANK"])
    warnings.simplefilter("ignore")
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=datetime.timedelta(seconds=120))
    (folder / f"{rank}.json").write_text(json.dumps(run_cases(folder, rank)))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
