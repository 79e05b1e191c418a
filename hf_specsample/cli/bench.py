"""`hf-specsample bench`: is this draft worth it on my machine?"""

import argparse
import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..bench import builtin, files, plot, table, workload
from ..bench.modes import KINDS, LOOKUP, Guesser, plan
from ..bench.report import build_report
from ..bench.runner import Benchmark, Results
from ..config import SpeculativeConfig
from ..loading.pair import Models
from ..prompts import Example, read_examples
from ..text.escaping import one_line
from . import loading, options, values

_BATCHES = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_model_arguments(parser, several_drafts=True)
    options.add_sampling_arguments(parser, max_new_tokens=64)

    group = parser.add_argument_group("prompts")
    group.add_argument(
        *options.PROMPTS, metavar="SOURCE", help="a file or a data set (default: eight built-in prompts)"
    )
    group.add_argument("--column", help="the column with the prompts")
    group.add_argument("--split", help="the split of a data set")
    group.add_argument(
        "--limit",
        type=values.positive_int,
        metavar="N",
        help=f"use at most N prompts, from each category in turn (default: {_BATCHES} batches)",
    )
    group.add_argument("--batch-size", type=values.positive_int, default=1, metavar="N", help="default: 1")

    group = parser.add_argument_group("measurement")
    group.add_argument(
        "--modes",
        type=values.checked(_words, lambda words: set(words) <= set(KINDS), f"some of {','.join(KINDS)}"),
        default=list(KINDS),
        metavar="LIST",
        help="plain and assisted: stock generate without and with the draft; off: ours with no drafting, which always "
        f"runs; lookup: ours without the draft; auto: ours at a tuned length (default: {','.join(KINDS)})",
    )
    group.add_argument(
        *options.DRAFT_LENGTHS,
        dest="lengths",
        type=values.checked(_lengths, lambda lengths: all(k > 0 for k in lengths), "lengths such as 1,2,4, or none"),
        default=[2, 4, 8],
        metavar="LIST",
        help="the fixed draft lengths to run, or none (default: 2,4,8)",
    )
    group.add_argument("--repeats", type=values.positive_int, default=3, metavar="N", help="default: 3")
    group.add_argument("--json", type=Path, metavar="FILE", help="also write the report as JSON")
    group.add_argument("--plot", type=Path, metavar="FILE", help="draw the fixed lengths, as .png, .svg or .pdf")


def run(args: argparse.Namespace) -> None:
    _check_outputs(args)
    examples, available = _examples(args)
    loading.require_encodable(examples, args)
    models = loading.load(args)
    settings = options.sampling_kwargs(args)
    modes = plan(_drafts(args, models), args.modes, args.lengths, do_sample=settings["do_sample"])
    batches = workload.make_batches(examples, args.batch_size, models.target, models.tokenizer, args.max_new_tokens)
    setup = {
        "target": args.target,
        "dtype": str(models.target.dtype).removeprefix("torch."),
        "device": str(batches[0].inputs["input_ids"].device),
        "prompts": args.prompts or "built-in",
        "prompt_count": len(batches) * args.batch_size,
        "batch_size": args.batch_size,
        "repeats": args.repeats,
        "seed": args.seed or 0,
        "generation": settings,
    }
    print(
        f"{one_line(args.target)} ({setup['dtype']}, {setup['device']}): "
        f"{setup['prompt_count']} of {available} prompts, "
        f"batch size {args.batch_size}, up to {args.max_new_tokens} tokens, "
        f"{'sampled' if settings['do_sample'] else 'greedy'}, repeats {args.repeats}\n",
        flush=True,
    )
    # A model's saved settings may ask for beams or several answers, which would measure something else.
    fixed = dict(num_beams=1, num_return_sequences=1, pad_token_id=workload.padding_id(models.tokenizer))
    benchmark = Benchmark(models.target, modes, batches, settings | fixed, setup["seed"])
    try:
        benchmark.run(args.repeats)
    except (Exception, KeyboardInterrupt):
        if finished := len(benchmark.results.heats):
            benchmark.results.notes.append(f"stopped early, after {finished} of {args.repeats * len(batches)} batches")
            _publish(benchmark.results, setup, args)
        raise
    _publish(benchmark.results, setup, args)


def _words(text: str) -> list[str]:
    return [word.strip() for word in text.split(",")]


def _lengths(text: str) -> list[int]:
    return [] if text == "none" else [int(word) for word in _words(text)]


def _check_outputs(args: argparse.Namespace) -> None:
    paths = [path for path in (args.json, args.plot) if path is not None]
    for path in paths:
        files.require_writable(path)
    named = [path.resolve() for path in paths] + ([Path(args.prompts).resolve()] if args.prompts else [])
    if len(set(named)) < len(named):
        raise ValueError("--prompts, --json and --plot must name different files")
    if args.plot is not None:
        if not args.lengths:
            raise ValueError("--plot draws against the draft length, so it needs some --lengths")
        if args.plot.suffix.lower() not in plot.FORMATS:
            raise ValueError(f"cannot tell the format of {args.plot}: end it in .png, .svg or .pdf")
        plot.new_figure()


def _examples(args: argparse.Namespace) -> tuple[list[Example], int]:
    """Those to run, and how many there were to choose from."""
    if args.prompts is not None:
        examples = read_examples(args.prompts, column=args.column, split=args.split)
    elif args.column or args.split:
        raise ValueError("--column and --split need --prompts")
    else:
        examples = builtin.EXAMPLES
    chosen = workload.select(examples, args.limit or _BATCHES * args.batch_size)
    if len(chosen) < args.batch_size:
        advice = "raise --limit" if len(examples) >= args.batch_size else "give more with --prompts"
        raise ValueError(f"--batch-size {args.batch_size} needs as many prompts, not {len(chosen)}: {advice}")
    return chosen, len(examples)


def _drafts(args: argparse.Namespace, models: Models) -> list[Guesser]:
    def arguments(**guesser: Any) -> dict[str, Any]:
        given = options.drafting_kwargs(SpeculativeConfig(), models.tokenizer, **guesser)
        return {name: value for name, value in given.items() if name != "speculative_config"}

    by_name = {draft.name: draft for draft in models.drafts}
    names = _short_names(list(by_name))
    drafts = [Guesser(name, arguments(draft=draft)) for name, draft in zip(names, by_name.values(), strict=True)]
    if args.early_exit is not None:
        drafts.append(Guesser(f"early exit {args.early_exit}", arguments(early_exit=args.early_exit)))
    return drafts


def _short_names(names: list[str]) -> list[str]:
    """Without their folders or owners, if they can still be told from each other and from lookup."""
    short = [Path(name).name for name in names]
    if all(short) and len(set(short)) == len(short) and LOOKUP.name not in short:
        return short
    return [f"draft {name}" for name in names]


def _publish(results: Results, setup: dict[str, Any], args: argparse.Namespace) -> None:
    report = build_report(results, setup)
    outputs: list[Callable[[], object]] = [lambda: print(table.render(report), flush=True)]
    if args.json is not None:
        outputs.append(lambda: files.save_json(args.json, report))
    if args.plot is not None:
        outputs.append(lambda: files.save(args.plot, plot.image(report, args.plot.suffix)))
    with contextlib.ExitStack() as stack:  # each is tried, even if an earlier one fails
        for output in reversed(outputs):
            stack.callback(output)
