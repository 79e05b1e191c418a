"""Time per round on a GPU, against plain, compiled plain and stock assisted generation. Downloads nothing.

The weights are random, in the shapes of Llama 3.1 8B and Llama 3.2 1B (about 20 GB in 16-bit). Acceptance is
scripted: the times per round carry over to real models, and the speed-ups only to a pair that agrees as often.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers as tf

from hf_specsample.bench import files
from hf_specsample.bench.modes import Guesser, Mode, plan
from hf_specsample.bench.report import build_report
from hf_specsample.bench.runner import Benchmark
from hf_specsample.bench.workload import Batch
from hf_specsample.cli import values
from hf_specsample.text.tables import aligned

from .scripted import counting_prompts, scripted_pair, shape

REAL = shape(4096, 14336, 32, 32, 8, 128256), shape(2048, 8192, 16, 32, 8, 128256)
TINY = shape(96, 128, 2, 4, 2, 500), shape(64, 96, 1, 4, 2, 500)
STATIC = {"cache_implementation": "static"}  # on a GPU, `generate` then compiles its steps


def main(argv: Sequence[str] | None = None) -> None:
    args = _parse(argv)
    tf.logging.set_verbosity_error()
    device, dtype = ("cpu", torch.float32) if args.tiny else ("cuda", getattr(torch, args.dtype))
    shapes = TINY if args.tiny else REAL
    target, draft = scripted_pair(*shapes, args.agreement, device=device, dtype=dtype)
    batch = Batch("counting", counting_prompts(args.batch_size, args.prompt_tokens, target))
    settings = dict(max_new_tokens=args.tokens, do_sample=False)
    benchmark = Benchmark(target, _modes(draft, args.lengths, args.compile), [batch], settings)
    results = benchmark.run(args.repeats, warm_up_tokens=None)

    results.notes.append(
        f"Random weights; acceptance is SCRIPTED: a draft token is right {args.agreement:.0%} of the time."
    )
    if args.tiny:
        results.notes.append(
            "Tiny models on the CPU, where 'compiled' only means a static cache: these are not GPU figures."
        )
    setup = {name: value for name, value in vars(args).items() if name != "json"}
    report = build_report(results, setup | dict(device=device, dtype=str(dtype), shapes=shapes, acceptance="scripted"))
    del report["drafts"]  # a scripted draft earns no verdict
    print(_table(report["modes"]), "", *report["notes"], *report["environment"]["gpus"][:1], sep="\n")
    if args.json:
        files.save_json(args.json, report)


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="check the script itself, with tiny models on the CPU")
    parser.add_argument("--agreement", type=values.fraction, default=0.8, help="the chance that a draft token is right")
    parser.add_argument("--lengths", type=values.positive_int, nargs="+", default=[4], metavar="K")
    parser.add_argument("--tokens", type=values.checked(int, lambda n: n >= 32, "an integer >= 32"), default=200)
    parser.add_argument("--prompt-tokens", type=values.positive_int, default=128)
    parser.add_argument("--batch-size", type=values.positive_int, default=1)
    parser.add_argument("--repeats", type=values.positive_int, default=3)
    parser.add_argument("--dtype", choices=("bfloat16", "float16"), default="bfloat16")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--json", type=Path, metavar="FILE")
    args = parser.parse_args(argv)
    if not args.tiny and not torch.cuda.is_available():
        parser.error("there is no CUDA device; --tiny checks the script on the CPU")
    if args.json:
        try:
            files.require_writable(args.json)
        except ValueError as error:
            parser.error(str(error))
    return args


def _modes(draft: Any, lengths: Sequence[int], compiled: bool) -> list[Mode]:
    arguments = {"assistant_model": draft}
    modes = plan([Guesser("eager", arguments)], ("plain", "assisted", "auto"), lengths, do_sample=False)
    if compiled:
        modes.append(Mode("compiled plain", arguments=STATIC))
        ours = plan([Guesser("compiled", arguments | STATIC)], ("auto",), lengths, do_sample=False)
        modes += [mode for mode in ours if mode.draft]
    return modes


def _table(modes: list[dict[str, Any]]) -> str:
    baselines = [mode for mode in modes if mode["stock"]]
    headings = ["mode", "ms/round", "tokens/round", "tokens/s", *(f"x {mode['kind']}" for mode in baselines)]
    rows = [
        [
            mode["name"],
            f"{1000 * mode['round_seconds']:.2f}",
            f"{mode['tokens_per_round']:.2f}",
            f"{mode['tokens_per_second']:.1f}",
            *(f"{mode['tokens_per_second'] / baseline['tokens_per_second']:.2f}" for baseline in baselines),
            "NO" if mode["differences"] else "yes",
        ]
        for mode in modes
    ]
    return aligned([[*headings, "same text"], *rows])


if __name__ == "__main__":
    main()
