"""Decode speed and peak memory with a target that is partly on disk.

python benchmarks/offload.py --prompts spec_bench.jsonl humaneval.jsonl --ids 81,401,HumanEval/3,277
"""

import argparse
import logging
import statistics
import threading
from collections import defaultdict
from pathlib import Path

import psutil
import torch
import transformers as tf

import hf_specsample
from hf_specsample.prompts import Example
from hf_specsample.prompts.json_files import json_records
from hf_specsample.prompts.records import to_example
from hf_specsample.prompts.text_files import file_records
from hf_specsample.tools.bench import workload
from hf_specsample.tools.bench.modes import Mode
from hf_specsample.tools.bench.timing import take_turns, time_call
from hf_specsample.tools.text.escaping import one_line
from hf_specsample.tools.text.tables import markdown

WAYS = ("plain", "assisted", "undrafted", "speculative")
GIGABYTE = 1e9
SAMPLING_SECONDS = 0.02
WARM_UP_TOKENS = 16


class PeakMemory(threading.Thread):
    """Samples the resident size, which includes the pages of a checkpoint while they are mapped."""

    def __init__(self):
        super().__init__()
        self.bytes = 0
        self._over = threading.Event()

    def run(self):
        process = psutil.Process()
        while not self._over.wait(SAMPLING_SECONDS):
            self.bytes = max(self.bytes, process.memory_info().rss)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._over.set()
        self.join()


def read_prompts(paths):
    """By id, from JSON lines in the format of Spec-Bench or of HumanEval."""
    prompts = {}
    for path in paths:
        for origin, record in file_records(str(path), json_records):
            example = to_example(record, origin)
            if not isinstance(record, dict) or not record.keys() & {"task_id", "question_id"}:
                raise ValueError(f"{origin}: there is no task_id or question_id")
            if "task_id" in record:
                request = f"Complete this Python function.\n\n{example.messages[-1]['content']}"
                prompts[record["task_id"]] = Example.asking(request, origin)
            else:
                prompts[str(record["question_id"])] = example
    return prompts


def mode_of(way, draft):
    arguments = {} if way == "plain" else {"assistant_model": draft}
    if way in ("undrafted", "speculative"):
        arguments["speculative_config"] = {"draft_length": 0 if way == "undrafted" else "auto"}
    return Mode(way, arguments=arguments)


def measure(mode, target, prompt, tokens):
    """The timed run, and its peak bytes."""
    arguments = workload.padded([prompt], target, padding=0) | dict(max_new_tokens=tokens, do_sample=False)
    with PeakMemory() as peak:
        run = time_call(target, mode, arguments, seed=0)
    return run, peak.bytes


def report(speeds, peaks):
    means = {way: statistics.geometric_mean(map(statistics.median, runs.values())) for way, runs in speeds.items()}
    rows = [[way, f"{mean:.2f}", f"{peaks[way] / GIGABYTE:.2f} GB"] for way, mean in means.items()]
    print(f"\n{markdown([['Way', 'Tokens/s', 'Peak memory'], *rows])}")
    if (ours := means.pop("speculative", None)) and means:
        print("\nspeculative is", ", ".join(f"{ours / mean:.2f}x {way}" for way, mean in means.items()))


def parse_arguments(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prompts", type=Path, nargs="+", required=True, help="Spec-Bench or HumanEval files")
    parser.add_argument("--ids", required=True, help="the prompts to pick, separated by commas")
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-memory", default="1.5GB", help="for both models and their caches")
    parser.add_argument("--cache-tokens", type=int, default=1024)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=1, help="the median of this many runs is reported")
    parser.add_argument("--run", nargs="+", choices=WAYS, default=list(WAYS), help="one alone gives its own memory")
    args = parser.parse_args(argv)
    try:
        prompts = read_prompts(args.prompts)
    except ValueError as error:
        parser.error(one_line(str(error)))
    if unknown := set(args.ids.split(",")) - prompts.keys():
        parser.error(f"no prompt has the id {unknown.pop()!r}")
    return args, {key: prompts[key] for key in args.ids.split(",")}


def main(argv=None):
    args, prompts = parse_arguments(argv)
    tf.logging.set_verbosity_error()
    tf.logging.disable_progress_bar()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("hf_specsample").setLevel(logging.INFO)
    placement = dict(max_memory={"cpu": args.max_memory}, cache_tokens=args.cache_tokens)
    target, draft, tokenizer = hf_specsample.load_pair(args.target, args.draft, **placement)
    hf_specsample.disable(target)  # so that `assistant_model` means stock assisted generation
    print(f"torch {torch.__version__}, transformers {tf.__version__}, {torch.get_num_threads()} threads")

    modes = {way: mode_of(way, draft) for way in args.run}
    keys, jobs = list(prompts), [(example.encode(tokenizer), args.tokens) for example in prompts.values()]
    warm_up = tokenizer.encode("The first time that"), WARM_UP_TOKENS
    speeds = {way: defaultdict(list) for way in modes}
    peaks = dict.fromkeys(modes, 0)

    def measure_way(way, job):
        return measure(modes[way], target, *job)

    for trial in take_turns(measure_way, list(modes), jobs, repeats=args.repeats, warm_up=warm_up):
        key = keys[trial.job]
        for way, (run, peak) in trial.runs.items():
            if not run.decode_tokens:
                raise SystemExit("A reply ended in its first round, which leaves nothing to time.")
            speeds[way][key].append(run.tokens_per_second)
            peaks[way] = max(peaks[way], peak)
            figures = f"{run.tokens_per_second:.2f} tokens/s, {run.seconds:.1f} s in all, {peak / GIGABYTE:.2f} GB"
            print(one_line(f"{key}, {way}: {figures}"), flush=True)
            if way == "speculative":
                print(f"  {run.stats}")
    report(speeds, peaks)


if __name__ == "__main__":
    main()
