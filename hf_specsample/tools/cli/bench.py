"""`hf-specsample bench`: is this draft worth it on my machine?"""

import argparse
import contextlib
from pathlib import Path
from typing import Any

from ...config import SpeculativeConfig
from ...plugin.loading.pair import LoadedDraft, Models
from ..bench import files, plot, table, workload
from ..bench.modes import KINDS, LOOKUP_AS_DRAFT, Mode, plan, tuned
from ..bench.report import build_report
from ..bench.runner import Benchmark, Results
from ..bench.timing import one_answer
from ..text.escaping import one_line
from . import loading, options, values, workloads


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_model_arguments(parser, several_drafts=True)
    options.add_sampling_arguments(parser, max_new_tokens=64)
    workloads.add_arguments(parser)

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
        "--draft-length",
        "--lengths",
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
    models, batches, source, available = workloads.load(args)
    is_unnamed = args.draft is None and args.early_exit is None
    settings = options.sampling_kwargs(args)
    drafts = [LOOKUP_AS_DRAFT, *_drafts(args, models)] if is_unnamed else _drafts(args, models)
    modes = plan(drafts, args.modes, args.lengths, do_sample=settings["do_sample"])
    setup = {
        "target": args.target,
        "dtype": str(models.target.dtype).removeprefix("torch."),
        "device": str(batches[0].main_input.device),
        "prompts": source,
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
        f"{'sampled' if settings['do_sample'] else 'greedy'}, repeats {args.repeats}",
        flush=True,
    )
    fixed = one_answer(models.tokenizer) | {"pad_token_id": workload.padding_id(models.tokenizer)}
    benchmark = Benchmark(models.target, modes, batches, settings | fixed, setup["seed"])
    try:
        benchmark.run(args.repeats, announce=_announce)
    except (Exception, KeyboardInterrupt):
        if finished := len(benchmark.results.trials):
            benchmark.results.notes.append(f"stopped early, after {finished} of {args.repeats * len(batches)} batches")
            _publish(benchmark.results, setup, args)
        raise
    _publish(benchmark.results, setup, args)


def _announce(seconds: float) -> None:
    wait = f"{max(seconds, 1):.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"
    print(f"Expect about {wait}, or less if drafts pay or answers end early.\n", flush=True)


def _words(text: str) -> list[str]:
    return [word.strip() for word in text.split(",")]


def _lengths(text: str) -> list[int]:
    return [] if text == "none" else [int(word) for word in _words(text)]


def _check_outputs(args: argparse.Namespace) -> None:
    paths = [path for path in (args.json, args.plot) if path is not None]
    for path in paths:
        files.require_writable(path)
    inputs = {Path(name).resolve() for name in (args.prompts, *(args.audio or ())) if name}
    named = [*inputs, *(path.resolve() for path in paths)]
    if len(set(named)) < len(named):
        raise ValueError("--prompts, --audio, --json and --plot must name different files")
    if args.plot is not None:
        if not args.lengths:
            raise ValueError("--plot draws against the draft length, so it needs some in --draft-length")
        if args.plot.suffix.lower() not in plot.FORMATS:
            raise ValueError(f"cannot tell the format of {args.plot}: end it in .png, .svg or .pdf")
        plot.new_figure()


def _drafts(args: argparse.Namespace, models: Models) -> list[Mode]:
    unique = list({(draft.name, draft.model is None): draft for draft in models.drafts}.values())
    drafts = [
        tuned(name, options.drafting_kwargs(SpeculativeConfig(), models.tokenizer, draft), source=draft.name)
        for name, draft in zip(_short_names(unique), unique, strict=True)
    ]
    if args.early_exit is not None:
        drafts.append(tuned(f"early exit {args.early_exit}", {"assistant_early_exit": args.early_exit}))
    return drafts


def _short_names(drafts: list[LoadedDraft]) -> list[str]:
    """Without their folders or owners, if they can still be told from each other and from lookup."""
    short = [Path(draft.name).name for draft in drafts]
    if all(short) and len(set(short)) == len(short) and LOOKUP_AS_DRAFT.draft not in short:
        return short
    return [draft.name if draft.model is None else f"draft {draft.name}" for draft in drafts]


def _publish(results: Results, setup: dict[str, Any], args: argparse.Namespace) -> None:
    report = build_report(results, setup)
    with contextlib.ExitStack() as later:  # each output is tried, even if another fails
        if args.plot is not None:
            later.callback(lambda: files.save(args.plot, plot.image(report, args.plot.suffix)))
        if args.json is not None:
            later.callback(files.save_json, args.json, report)
        print(table.render(report), flush=True)
