"""Decode speed and peak memory with a target that is partly on disk.

python benchmarks/offload.py --prompts spec_bench.jsonl humaneval.jsonl --ids 81,401,HumanEval/3,277
"""

import argparse
import itertools
import json
import logging
import statistics
import threading
import time
from collections import defaultdict
from pathlib import Path

import psutil
import torch
import transformers as tf

import hf_specsample

WAYS = ("plain", "assisted", "undrafted", "speculative")


class Timeline:
    """A streamer and a hook on the target's last layer: it notes how many tokens each pass yields, and when."""

    def __init__(self):
        self.rounds = []

    def passed(self, *_):
        self.rounds.append({"tokens": 0})

    def put(self, ids):
        if self.rounds:  # the prompt comes before any pass
            self.rounds[-1].update(tokens=self.rounds[-1]["tokens"] + ids.numel(), at=time.perf_counter())

    def end(self):
        pass

    def speed(self):
        """The first round also reads the prompt, so neither its time nor its tokens count."""
        first, *later = (each for each in self.rounds if each["tokens"])
        if not later:
            raise SystemExit("A reply ended in its first round, which leaves nothing to time.")
        return sum(each["tokens"] for each in later) / (later[-1]["at"] - first["at"])


class PeakMemory(threading.Thread):
    """Samples the resident size, which includes the pages of a checkpoint while they are mapped."""

    def __init__(self):
        super().__init__()
        self.bytes, self._over = 0, threading.Event()

    def run(self):
        process = psutil.Process()
        while not self._over.wait(0.02):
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
    for line in itertools.chain.from_iterable(path.read_text().splitlines() for path in paths):
        record = json.loads(line)
        if "task_id" in record:
            prompts[record["task_id"]] = f"Complete this Python function.\n\n{record['prompt']}"
        else:
            prompts[str(record["question_id"])] = record["turns"][0]
    return prompts


def encode(tokenizer, text):
    if not tokenizer.chat_template:
        return tokenizer(text, return_tensors="pt")
    chat = [{"role": "user", "content": text}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)


def measure(way, target, draft, inputs, tokens):
    """Tokens a second, seconds for the whole call, and peak bytes."""
    timeline = Timeline()
    call = dict(inputs, max_new_tokens=tokens, do_sample=False, streamer=timeline)
    with target.get_output_embeddings().register_forward_hook(timeline.passed), PeakMemory() as peak:
        began = time.perf_counter()
        if way in ("plain", "assisted"):
            target.generate(**call, assistant_model=draft if way == "assisted" else None)
        else:
            config = {"draft_length": 0 if way == "undrafted" else "auto"}
            hf_specsample.generate(target, **call, assistant_model=draft, speculative_config=config)
        seconds = time.perf_counter() - began
    return timeline.speed(), seconds, peak.bytes


def report(speeds, peaks):
    means = {way: statistics.geometric_mean(map(statistics.median, runs.values())) for way, runs in speeds.items()}
    print("\n| | Tokens/s | Peak memory |\n|---|---|---|")
    for way, mean in means.items():
        print(f"| {way} | {mean:.2f} | {peaks[way] / 1e9:.2f} GB |")
    if (ours := means.pop("speculative", None)) and means:
        print("\nspeculative is", ", ".join(f"{ours / mean:.2f}x {way}" for way, mean in means.items()))


def parse_arguments():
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
    args = parser.parse_args()
    prompts = read_prompts(args.prompts)
    if unknown := set(args.ids.split(",")) - prompts.keys():
        parser.error(f"no prompt has the id {unknown.pop()!r}")
    return args, {key: prompts[key] for key in args.ids.split(",")}


def main():
    args, prompts = parse_arguments()
    tf.logging.set_verbosity_error()
    tf.logging.disable_progress_bar()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("hf_specsample").setLevel(logging.INFO)
    placement = dict(max_memory={"cpu": args.max_memory}, cache_tokens=args.cache_tokens)
    target, draft, tokenizer = hf_specsample.load_pair(args.target, args.draft, **placement)
    hf_specsample.disable(target)  # so that `assistant_model` means stock assisted generation
    print(f"torch {torch.__version__}, transformers {tf.__version__}, {torch.get_num_threads()} threads")

    for way in args.run:
        measure(way, target, draft, tokenizer("The first time that", return_tensors="pt"), 16)
    speeds, peaks = {way: defaultdict(list) for way in args.run}, dict.fromkeys(args.run, 0)
    for (key, text), repeat in itertools.product(prompts.items(), range(args.repeats)):
        for place in range(len(args.run)):
            way = args.run[(repeat + place) % len(args.run)]  # each repeat starts with another, against drift
            speed, seconds, peak = measure(way, target, draft, encode(tokenizer, text), args.tokens)
            speeds[way][key].append(speed)
            peaks[way] = max(peaks[way], peak)
            print(f"{key:14}{way:12}{speed:6.2f} tokens/s, {seconds:.1f} s in all, {peak / 1e9:.2f} GB", flush=True)
            if way == "speculative":
                print(f"{'':14}{hf_specsample.last_stats(target)}")
    report(speeds, peaks)


if __name__ == "__main__":
    main()
