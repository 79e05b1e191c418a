"""Whole jobs of many rows, in tokens a second up to each row's end.

python -m benchmarks.many prompts --prompts question.jsonl
"""

import argparse
import copy
import functools
import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers as tf

import hf_specsample
from hf_specsample.tools.bench import workload
from hf_specsample.tools.bench.timing import up_to_end
from hf_specsample.tools.cli import values

from .offload import read_prompts
from .timer import timed

Prompts = list[list[int]]

CONFIGS = {"off": {"draft_length": 0}, "auto": {}}
PADDED_ROWS = 16
_ROLLOUTS = 8
_GROWTH = 100, 1000
_SHORT = 24  # tokens of a prompt, where only the number of prompts counts


class Jobs:
    def __init__(self, args: argparse.Namespace) -> None:
        self.tokenizer = tf.AutoTokenizer.from_pretrained(args.target)
        self.target, self.draft = map(tf.AutoModelForCausalLM.from_pretrained, (args.target, args.draft))
        self.examples = list(read_prompts(args.prompts).values())
        self.tokens = args.tokens

    def spread(self, count: int) -> Prompts:
        """From all over the files."""
        chosen = [self.examples[index * len(self.examples) // count] for index in range(count)]
        return [example.encode(self.tokenizer) for example in chosen]

    def padded(self, way: str, prompts: Prompts, tokens: int) -> int:
        """Returns the tokens written."""
        generate = self.target.generate if way == "plain" else self._ours(hf_specsample.generate, way)
        replies = []
        for start in range(0, len(prompts), PADDED_ROWS):
            rows = prompts[start : start + PADDED_ROWS]
            inputs = workload.padded(rows, self.target, workload.padding_id(self.tokenizer))
            replies += generate(**inputs, do_sample=False, max_new_tokens=tokens)[:, max(map(len, rows)) :].tolist()
        return sum(len(up_to_end(reply, self.target.generation_config.eos_token_id)) for reply in replies)

    def scheduled(self, way: str, prompts: Prompts, tokens: int) -> int:
        config = copy.deepcopy(self.target.generation_config)
        config.update(do_sample=False, max_new_tokens=tokens)
        generate = self.target.generate_batch if way == "plain" else self._ours(hf_specsample.generate_batch, way)
        results = generate(prompts, generation_config=config, progress_bar=False)
        return sum(len(result.generated_tokens) for result in results.values())

    def _ours(self, function: Callable[..., Any], way: str) -> Callable[..., Any]:
        return functools.partial(function, self.target, assistant_model=self.draft, speculative_config=CONFIGS[way])


def prompts(jobs: Jobs, ways: Sequence[str]) -> None:
    """64 prompts of mixed length: `generate_batch`, against `generate` in padded batches."""
    chosen = jobs.spread(64)
    print(f"{sum(map(len, chosen)):,} tokens of prompts, of {min(map(len, chosen))} to {max(map(len, chosen))} each")
    for way in ways:
        for name, run in (("generate_batch", jobs.scheduled), (f"generate, {PADDED_ROWS} at a time", jobs.padded)):
            run(way, [prompt[-8 - index :] for index, prompt in enumerate(chosen[:2])], 8)
            tokens, seconds = timed(run, way, chosen, jobs.tokens)
            print(f"{way}, {name}: {tokens} tokens in {seconds:.1f} s, {tokens / seconds:.1f} a second", flush=True)
            if way != "plain":
                print(f"  {hf_specsample.last_stats(jobs.target)}")


def growth(jobs: Jobs, ways: Sequence[str]) -> None:
    """Time and peak memory of `generate_batch`, by the number of prompts."""
    for way in ways:
        jobs.scheduled(way, [prompt[-_SHORT:] for prompt in jobs.spread(32)], jobs.tokens)
        for count in _GROWTH:
            chosen = [prompt[-_SHORT:] for prompt in jobs.spread(_GROWTH[0])] * (count // _GROWTH[0])
            (_, seconds), peak = _with_peak(functools.partial(timed, jobs.scheduled, way, chosen, jobs.tokens))
            print(f"{way}, {count} prompts: {seconds:.1f} s, and a peak of {peak / 1e6:,.0f} MB", flush=True)


def grpo(jobs: Jobs, ways: Sequence[str]) -> None:
    """Two steps of TRL's GRPO with a LoRA, each on one prompt. It needs trl."""
    import datasets
    import peft
    import trl

    def reward(completions: list[Any], **_: Any) -> list[float]:
        return [float(len(set(str(completion)))) for completion in completions]

    texts = [jobs.tokenizer.decode(example.encode(jobs.tokenizer)) for example in jobs.examples[:2]]
    sizes = dict(per_device_train_batch_size=_ROLLOUTS, num_generations=_ROLLOUTS, max_completion_length=jobs.tokens)
    for way in ways:
        model = copy.deepcopy(jobs.target)
        if way != "plain":
            hf_specsample.enable(model, jobs.draft, **CONFIGS[way])
        with tempfile.TemporaryDirectory() as folder:
            settings = trl.GRPOConfig(folder, max_steps=2, use_cpu=True, report_to="none", save_strategy="no", **sizes)
            data, lora = datasets.Dataset.from_dict({"prompt": texts}), peft.LoraConfig(task_type="CAUSAL_LM")
            trainer = trl.GRPOTrainer(model, reward, settings, data, processing_class=jobs.tokenizer, peft_config=lora)
            print(f"{way}: {timed(trainer.train)[1]:.1f} s; {hf_specsample.last_stats(model)}", flush=True)


def _with_peak(function: Callable[[], Any]) -> tuple[Any, int]:
    """Its result, and the most resident memory meanwhile."""
    process, done, peak = psutil.Process(), threading.Event(), 0

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.05):
            peak = max(peak, process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    try:
        return function(), peak
    finally:
        done.set()


JOBS = {job.__name__: job for job in (prompts, growth, grpo)}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=JOBS, help=" ".join(f"{name}: {job.__doc__}" for name, job in JOBS.items()))
    parser.add_argument("--prompts", type=Path, nargs="+", required=True, help="Spec-Bench or HumanEval files")
    parser.add_argument("--ways", nargs="+", choices=["plain", *CONFIGS], default=["auto", "off", "plain"])
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=values.positive_int, default=64)
    args = parser.parse_args(argv)
    tf.logging.set_verbosity_error()
    torch.manual_seed(0)
    JOBS[args.job](Jobs(args), args.ways)


if __name__ == "__main__":
    main()
