"""The time to the first token, the decoding speed and the whole call, for each way of decoding, in one run.

python -m benchmarks.speed --prompts question.jsonl --ids 88,415,124,275
"""

import argparse
import mmap
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import torch
import transformers as tf

from hf_specsample.drafters.offered_copy import make_now
from hf_specsample.memory import memory_of
from hf_specsample.prompts import Example
from hf_specsample.tools.bench import workload
from hf_specsample.tools.bench.modes import Mode
from hf_specsample.tools.bench.timing import take_turns, time_call
from hf_specsample.tools.cli import values
from hf_specsample.tools.text.escaping import one_line
from hf_specsample.tools.text.tables import markdown

from .offload import read_prompts
from .peers import ENGINES, Job, Timing

CONFIGS = {"off": {"draft_length": 0}, "auto": {}, "no-lookup": {"lookup": False}, "paper": {"draft_length": 4}}
CONFIGS["coupled"] = CONFIGS["paper"] | {"verification": "coupled"}  # it has the text of "auto"
WAYS = ("plain", "assisted", *CONFIGS, *ENGINES)
WARM_UP = Example.asking("Describe how a lighthouse works.")
WARM_UP_TOKENS = 12

Timings = dict[str, dict[str, Timing]]  # by way, and then by prompt


def mode_of(way: str, draft: Any) -> Mode:
    arguments = {} if way == "plain" else {"assistant_model": draft}
    return Mode(way, arguments=arguments | ({"speculative_config": CONFIGS[way]} if way in CONFIGS else {}))


class Contest:
    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self.tokenizer = tf.AutoTokenizer.from_pretrained(args.target)
        self._target, self._draft = map(tf.AutoModelForCausalLM.from_pretrained, (args.target, args.draft))
        if args.random_draft:
            torch.manual_seed(0)
            self._draft = tf.AutoModelForCausalLM.from_config(self._draft.config, dtype=self._draft.dtype).eval()
        if args.no_copy:
            memory_of(self._target).has_room_for_copy = False
        if {"auto", "no-lookup"} & set(args.ways):
            make_now(self._target)  # or one of the timed calls would
        sampling = dict(do_sample=True, top_p=args.top_p, top_k=0, temperature=args.temperature)
        self._sampling = sampling if args.top_p else dict(do_sample=False)

    def time(self, way: str, rows: list[list[int]], tokens: int) -> Timing:
        if way in ENGINES:
            text, end_token = self.tokenizer.decode(rows[0]), self.tokenizer.eos_token_id
            return ENGINES[way](Job(self._args.peers, text, rows[0], tokens, end_token, torch.get_num_threads()))
        for weight in (*self._target.parameters(), *self._draft.parameters()):
            weight.detach().view(-1)[:: mmap.PAGESIZE // weight.itemsize].sum()  # another engine may have evicted it
        inputs = workload.padded(rows, self._target, workload.padding_id(self.tokenizer))
        arguments = inputs | self._sampling | dict(max_new_tokens=tokens)
        run = time_call(self._target, mode_of(way, self._draft), arguments, seed=0)
        if not run.decode_tokens:
            raise SystemExit("A reply ended in its first round, which leaves nothing to time.")
        if run.stats:
            print(f"  {run.stats}")
        # Stock assisted generation gives its first round's tokens together. All but one of them count as decoding.
        return Timing(run.first_token_seconds, sum(len(row) - 1 for row in run.tokens) / run.decode_seconds)


def measure(contest: Contest, batches: dict[str, list[list[int]]], args: argparse.Namespace) -> Timings:
    # Rows of several lengths, as the first call with padding pays for a self-check of its own.
    warm_up = [WARM_UP.encode(contest.tokenizer)[row % 2 :] for row in range(args.batch_size)]
    labels, jobs = list(batches), [(rows, args.tokens) for rows in batches.values()]

    def time(way: str, job: tuple[list[list[int]], int]) -> Timing | None:
        starts_afresh = way in ENGINES and job[0] is warm_up  # each of its calls is a new process
        return None if starts_afresh else contest.time(way, *job)

    runs: dict[str, dict[str, list[Timing]]] = {way: {label: [] for label in labels} for way in args.ways}
    for trial in take_turns(time, args.ways, jobs, repeats=args.repeats, warm_up=(warm_up, WARM_UP_TOKENS)):
        label = labels[trial.job]
        size = " + ".join(str(len(row)) for row in batches[label])
        for way, timing in trial.runs.items():
            runs[way][label].append(timing)
            figures = f"first token after {timing.first:.2f} s, then {timing.speed:.2f} a second"
            print(one_line(f"{label} ({size} tokens), {way}: {figures}"), flush=True)
    return {way: {label: _median(repeats) for label, repeats in own.items()} for way, own in runs.items()}


def _median(repeats: list[Timing]) -> Timing:
    return Timing(*map(median, zip(*repeats, strict=True)))


def report(timings: Timings, tokens: int, rows: int) -> str:
    """Replies differ in length, so each whole call is priced at `tokens`. Ratios are against the first way."""

    def whole_call(timing: Timing) -> float:
        return rows * tokens / (timing.first + rows * (tokens - 1) / timing.speed)

    means = {
        way: [
            geometric_mean(map(figure, runs.values())) for figure in (lambda t: t.first, lambda t: t.speed, whole_call)
        ]
        for way, runs in timings.items()
    }
    base = next(iter(timings))
    _, base_speed, base_call = means[base]
    summary = [["Way", "First token, s", "Decoding, tokens/s", f"x {base}", "Whole call, tokens/s", f"x {base}"]]
    for way, (first, speed, call) in means.items():
        figures = first, speed, speed / base_speed, call, call / base_call
        summary.append([way, *(f"{figure:.2f}" for figure in figures)])
    by_prompt = [["Whole call, tokens/s", *timings[base]]]
    by_prompt += [[way, *(f"{whole_call(timing):.2f}" for timing in runs.values())] for way, runs in timings.items()]
    return f"\n{markdown(summary)}\n\n{markdown(by_prompt)}"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prompts", type=Path, nargs="+", required=True, help="Spec-Bench or HumanEval files")
    parser.add_argument("--ids", required=True, help="the prompts to pick, separated by commas")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=["plain", "assisted", "off", "auto"])
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--no-copy", action="store_true", help="leave out the 4-bit copy, and so the cascade")
    parser.add_argument("--random-draft", action="store_true", help="give the draft random weights")
    parser.add_argument("--tokens", type=values.positive_int, default=64)
    parser.add_argument("--batch-size", type=values.positive_int, default=1)
    parser.add_argument("--repeats", type=values.positive_int, default=1, help="the median of these is reported")
    parser.add_argument("--top-p", type=values.positive_float, help="sample from this nucleus; the default is greedy")
    parser.add_argument("--temperature", type=values.positive_float, default=1.0, help="for --top-p")
    parser.add_argument("--peers", type=Path, metavar="FOLDER", help="of other engines' programs and models")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    keys, size = args.ids.split(","), args.batch_size
    try:
        prompts = read_prompts(args.prompts)
    except ValueError as error:
        parser.error(one_line(str(error)))
    if unknown := set(keys) - prompts.keys():
        parser.error(f"no prompt has the id {unknown.pop()!r}")
    if len(keys) % size:
        parser.error(f"{len(keys)} prompts do not fill batches of {size}")
    if ENGINES.keys() & args.ways and (not args.peers or args.top_p or args.random_draft or size > 1):
        parser.error("other engines need --peers, and run one greedy prompt at a time with their own draft")
    if "assisted" in args.ways and size > 1:
        parser.error("stock assisted generation refuses batches: leave it out of --ways")

    tf.logging.set_verbosity_error()
    contest = Contest(args)
    print(f"torch {torch.__version__}, transformers {tf.__version__}, {torch.get_num_threads()} threads")
    groups = [keys[start : start + size] for start in range(0, len(keys), size)]
    batches = {"+".join(group): [prompts[key].encode(contest.tokenizer) for key in group] for group in groups}
    print(report(measure(contest, batches, args), args.tokens, size))


if __name__ == "__main__":
    main()
