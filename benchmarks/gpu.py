"""Time per round on a GPU, against plain and assisted `generate`, eager and compiled. Downloads nothing.

The weights are random, in the shapes of Llama 3.1 8B and Llama 3.2 1B (about 20 GB in 16-bit), or of the demo's
SmolLM2 pair. Acceptance is scripted: the times per round carry over to real models, and the speed-ups only to a pair
that agrees as often.
"""

import argparse
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers as tf
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import hf_specsample
from hf_specsample.runners.cuda import capture
from hf_specsample.tools.bench import files
from hf_specsample.tools.bench.modes import OFF, PLAIN, Mode, plan, tuned
from hf_specsample.tools.bench.report import build_report
from hf_specsample.tools.bench.runner import Benchmark
from hf_specsample.tools.bench.timing import time_call
from hf_specsample.tools.bench.workload import Batch
from hf_specsample.tools.cli import values
from hf_specsample.tools.text.tables import aligned

from .scripted import counting_prompts, scripted_head, scripted_pair, shape
from .tape import taped

SHAPES = {
    "8b": (shape(4096, 14336, 32, 32, 8, 128256), shape(2048, 8192, 16, 32, 8, 128256)),
    "demo": (shape(2048, 8192, 24, 32, 32, 49152), shape(576, 1536, 30, 9, 3, 49152)),
}
TINY = shape(96, 128, 2, 2, 1, 500), shape(64, 96, 1, 4, 2, 500)
STATIC = {"cache_implementation": "static"}  # on a GPU, `generate` then compiles its steps
HEAD_VOCAB = 32000  # as in the published heads for Llama 3
WAYS = ("compiled-plain", "head", "draft", "compiled-assisted", "eager")
# Our rounds do without cuDNN's attention. The baselines would spend minutes on its plans for each new shape.
_NOT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Switched(Mode):
    """A mode with graphs switched on or off."""

    graphs: bool = False

    def generate(self, target: Any, **kwargs: Any) -> Tensor:
        with mock.patch.dict(os.environ, {capture.SWITCH: str(int(self.graphs))}):
            return super().generate(target, **kwargs)


def main(argv: Sequence[str] | None = None) -> None:
    args = _parse(argv)
    tf.logging.set_verbosity_error()
    device, dtype = ("cpu", torch.float32) if args.tiny else ("cuda", getattr(torch, args.dtype))
    shapes = TINY if args.tiny else SHAPES[args.shapes]
    target, draft = scripted_pair(*shapes, args.agreement, device=device, dtype=dtype)
    batch = Batch("counting", counting_prompts(args.batch_size, args.prompt_tokens, target))
    settings = dict(max_new_tokens=args.tokens, do_sample=False)
    benchmark = Benchmark(target, _modes(target, draft, args), [batch], settings)
    with taped() if args.tiny else sdpa_kernel(_NOT_CUDNN), warnings.catch_warnings(record=True) as caught:
        first_calls = _first_calls(target, benchmark.results.modes, settings | batch.inputs)
        results = benchmark.run(args.repeats, warm_up_tokens=None)
    results.notes += [str(warning.message) for warning in caught if "hf_specsample" in str(warning.message)]

    results.notes.append(
        f"Random weights; acceptance is SCRIPTED: a draft token is right {args.agreement:.0%} of the time."
    )
    if args.tiny:
        results.notes.append(
            "Tiny models on the CPU, where 'compiled' is a static cache and a graph is a tape: not GPU figures."
        )
    setup = {name: value for name, value in vars(args).items() if name != "json"}
    report = build_report(results, setup | dict(device=device, dtype=str(dtype), shapes=shapes, acceptance="scripted"))
    del report["drafts"], report["winner"]  # a scripted draft earns no verdict
    report["first_call_extra_seconds"] = first_calls
    report["notes"] += [f"{name}: the first call took {extra:.1f} s more" for name, extra in first_calls.items()]
    print(_table(report["modes"]), "", *report["notes"], *report["environment"]["gpus"][:1], sep="\n")
    if args.json:
        files.save_json(args.json, report)


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="check the script itself, with tiny models on the CPU")
    parser.add_argument("--shapes", choices=SHAPES, default="8b")
    parser.add_argument("--ways", choices=WAYS, nargs="+", default=WAYS, help="beside plain and undrafted")
    parser.add_argument("--agreement", type=values.fraction, default=0.8, help="the chance that a draft token is right")
    parser.add_argument("--lengths", type=values.positive_int, nargs="+", default=[4], metavar="K")
    parser.add_argument("--tokens", type=values.checked(int, lambda n: n >= 32, "an integer >= 32"), default=200)
    parser.add_argument("--prompt-tokens", type=values.positive_int, default=128)
    parser.add_argument("--batch-size", type=values.positive_int, default=1)
    parser.add_argument("--repeats", type=values.positive_int, default=3)
    parser.add_argument("--dtype", choices=("bfloat16", "float16"), default="bfloat16")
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


def _modes(target: Any, draft: Any, args: argparse.Namespace) -> list[Mode]:
    def ours(name: str, model: Any, *, graphs: bool = True) -> list[Mode]:
        modes = plan([tuned(name, {"assistant_model": model})], ("auto",), args.lengths, do_sample=False)
        return [Switched(**vars(mode), graphs=graphs) for mode in modes if mode.draft]

    modes = [PLAIN, OFF]  # ours with no draft is graphed too
    if "compiled-plain" in args.ways:
        modes.append(Mode("compiled plain", arguments=STATIC))
    if "head" in args.ways:
        modes += ours("head", scripted_head(target, args.agreement, min(HEAD_VOCAB, target.config.vocab_size)))
    if "draft" in args.ways:
        modes += ours("draft", draft)
    if "compiled-assisted" in args.ways:
        modes.append(Mode("assisted", "compiled", arguments={"assistant_model": draft} | STATIC))
    if "eager" in args.ways:
        modes += [Mode("assisted", "eager", arguments={"assistant_model": draft}), *ours("eager", draft, graphs=False)]
    return modes


def _first_calls(target: Any, modes: list[Mode], call: dict[str, Any]) -> dict[str, float]:
    """The seconds that each of our modes takes longer in its first call than in its second, from no graphs."""
    extra = {}
    for mode in (mode for mode in modes if mode.kind in ("off", "auto") and getattr(mode, "graphs", True)):
        hf_specsample.disable(target)
        first, second = (time_call(target, mode, call, 0).seconds for _ in range(2))
        extra[mode.name] = first - second
    return extra


def _table(modes: list[dict[str, Any]]) -> str:
    baselines = [mode for mode in modes if mode["stock"]]
    headings = ["mode", "ms/round", "tokens/round", "tokens/s", *(f"x {mode['name']}" for mode in baselines)]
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
