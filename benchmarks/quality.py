"""The paper's check that quality is unchanged: plain sampling against the rejection rule, with 95% intervals.

It takes the problems with the shortest prompts, one sample of each in each mode. A small subset can only show a gross
fault; the evidence for exactness is in the tests of the rules.

python -m benchmarks.quality --target HuggingFaceTB/SmolLM2-360M-Instruct --draft HuggingFaceTB/SmolLM2-135M-Instruct \\
    --dtype float32 --summaries question.jsonl --humaneval HumanEval.jsonl --run-code \\
    --summary-tokens 48 --code-tokens 80 --count 24

--run-code runs what the model wrote in a subprocess with a time limit, which is not a sandbox.
"""

import argparse
import itertools
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import hf_specsample
from hf_specsample.plugin.loading.pair import Models
from hf_specsample.tools.bench import files, workload
from hf_specsample.tools.bench.timing import up_to_end
from hf_specsample.tools.cli import loading, values
from hf_specsample.tools.text.escaping import one_line
from hf_specsample.tools.text.tables import aligned

from .tasks import HumanEval, Row, Summaries

MODES = ("plain", "rejection")
Task = Summaries | HumanEval


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    deadline = time.perf_counter() + 60 * args.minutes
    try:
        tasks = _tasks(args)
        if args.json:
            files.require_writable(args.json)
        models = loading.load(args)
    except (ValueError, OSError) as error:
        parser.error(one_line(str(error)))
    hf_specsample.disable(models.target)
    samples: dict[Task, list[Row]] = {task: [] for task in tasks}
    try:
        _sample_in_turn(samples, models, args, deadline)
    finally:  # what has finished is reported after an interruption too
        if results := [_result(task, rows) for task, rows in samples.items() if rows]:
            print(_table(results))
            if args.json:
                setup = {name: str(value) for name, value in vars(args).items()}
                files.save_json(args.json, {"version": 1, "setup": setup, "results": results})


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    loading.add_model_arguments(parser, any_draft=False)
    parser.add_argument("--summaries", type=Path, metavar="FILE", help="JSON Lines in Spec-Bench's form")
    parser.add_argument("--humaneval", type=Path, metavar="FILE", help="JSON Lines in HumanEval's form")
    parser.add_argument("--run-code", action="store_true", help="run what the model writes, which is not sandboxed")
    parser.add_argument("--code-seconds", type=values.positive_float, default=3, help="the limit for each program")
    parser.add_argument("--count", type=values.positive_int, default=32, help="the most problems of each task")
    parser.add_argument(
        "--minutes", type=values.positive_float, default=float("inf"), help="start no batch likely to end after this"
    )
    parser.add_argument("--batch-size", type=values.positive_int, default=8)
    parser.add_argument("--summary-tokens", type=values.positive_int, default=64)
    parser.add_argument("--code-tokens", type=values.positive_int, default=128)
    parser.add_argument("--draft-length", type=values.positive_int, default=4, metavar="K")
    parser.add_argument("--seed", type=values.count, default=0)
    parser.add_argument("--json", type=Path, metavar="FILE", help="the results, with every text and its score")
    return parser


def _tasks(args: argparse.Namespace) -> list[Task]:
    if not args.draft:
        raise ValueError("name the draft with --draft")
    if not (args.summaries or args.humaneval):
        raise ValueError("give --summaries, --humaneval or both")
    if args.humaneval and not args.run_code:
        raise ValueError("--humaneval runs code that the model writes, with your permissions; allow it with --run-code")
    tasks: list[Task] = [Summaries(args.summaries, args.summary_tokens)] if args.summaries else []
    return tasks + ([HumanEval(args.humaneval, args.code_tokens, args.code_seconds)] if args.humaneval else [])


def _sample_in_turn(samples: dict[Task, list[Row]], models: Models, args: argparse.Namespace, deadline: float) -> None:
    """The tasks take turns, so that a time limit is shared between them. Each gets at least one batch."""
    latest: dict[Task, float] = {}
    for start, task in itertools.product(range(0, args.count, args.batch_size), samples):
        rows = task.rows[start : min(start + args.batch_size, args.count)]
        began = time.perf_counter()
        if not rows or (task in latest and began + latest[task] > deadline):
            continue
        torch.manual_seed(args.seed + start)
        samples[task] += _sample(task, rows, models, args.draft_length)
        latest[task] = time.perf_counter() - began
        print(f"{task.name}: {len(samples[task])} problems, the last batch in {latest[task]:.0f} s", file=sys.stderr)


def _sample(task: Task, rows: list[Row], models: Models, draft_length: int) -> list[Row]:
    """The second mode goes on with the first one's generator, so that their samples are independent."""
    target, tokenizer = models.target, models.tokenizer
    padding = workload.padding_id(tokenizer)
    inputs = workload.padded([task.encode(row, tokenizer) for row in rows], target, padding)
    arguments = inputs | task.settings(tokenizer) | dict(do_sample=True, top_k=0, num_beams=1, pad_token_id=padding)
    config = dict(draft_length=draft_length, verification="rejection")
    outputs = [
        target.generate(**arguments),
        hf_specsample.generate(target, **arguments, assistant_model=models.drafts[0].model, speculative_config=config),
    ]
    stats = hf_specsample.last_stats(target)
    if stats is None or stats.fallback:
        raise RuntimeError(f"the call did not speculate, so it proves nothing: {stats}")
    print(stats, file=sys.stderr)
    start = 1 if target.config.is_encoder_decoder else inputs["input_ids"].shape[1]
    samples: list[Row] = [{"source": row["source"]} for row in rows]
    for mode, output in zip(MODES, outputs, strict=True):
        for row, sample, ids in zip(rows, samples, output[:, start:].tolist(), strict=True):
            ids = up_to_end(ids, target.generation_config.eos_token_id)
            text = tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            sample[mode] = {"text": text, "score": task.score(row, text)}
    return samples


def _result(task: Task, samples: list[Row]) -> dict[str, Any]:
    estimates = task.compare(*([sample[mode]["score"] for sample in samples] for mode in MODES))
    named = {name: estimate._asdict() for name, estimate in zip((*MODES, "difference"), estimates, strict=True)}
    return {"measure": task.name, "problems": len(samples), **named, "samples": samples}


def _table(results: list[dict[str, Any]]) -> str:
    columns = (*MODES, "difference")
    rows = [["measure [95% interval]", "problems", *columns]]
    for result in results:
        estimates = ["{value:.3f} [{low:.3f}, {high:.3f}]".format(**result[name]) for name in columns]
        rows.append([result["measure"], str(result["problems"]), *estimates])
    return aligned(rows)


if __name__ == "__main__":
    main()
