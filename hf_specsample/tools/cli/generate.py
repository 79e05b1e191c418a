"""`hf-specsample generate`: stream one reply, and optionally race it against plain `generate`; or answer a file."""

import argparse
import sys
import warnings
from typing import Any

import torch
import transformers as tf

from ...config import SpeculativeConfig
from ...prompts import Example
from ...runners import compat
from ..bench import comparison
from ..bench.timing import Run, one_answer, time_call
from ..bench.workload import padded
from ..text.tables import aligned
from . import loading, options, prompt_file
from .streaming import stream

_WARM_UP_PROMPT = 4
_WARM_UP_TOKENS = 12


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", help="the user's message; - reads it from standard input")
    parser.add_argument("--system", metavar="TEXT", help="a system message to put before it")
    options.add_template_argument(parser)
    parser.add_argument("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    parser.add_argument(
        "--compare", action="store_true", help="also time plain generate, and the same loop without drafting"
    )
    parser.add_argument(
        "--color", choices=("auto", "always", "never"), default="auto", help="colour tokens by their origin"
    )
    prompt_file.add_arguments(parser)
    loading.add_model_arguments(parser)
    options.add_sampling_arguments(parser)
    options.add_speculative_arguments(parser)


def run(args: argparse.Namespace) -> None:
    if args.raw and (args.system is not None or args.chat_template_kwargs):
        raise ValueError("--raw uses no chat template, so it takes neither --system nor --chat-template-kwargs")
    prompt_file.check_flags(args)
    if args.prompts is not None:
        prompt_file.run(args)
        return
    example, config = _example(args), options.speculative_config(args)
    target, drafts, tokenizer = loading.load(args)
    model = compat.base_model(target)
    if model.main_input_name != "input_ids" and model.config.is_encoder_decoder:
        raise ValueError(f"{type(model).__name__} reads {model.main_input_name}, not text; use it from Python")
    prompt = example.encode(tokenizer, args.chat_template_kwargs, raw=args.raw)
    room = _room(model, len(prompt), args.max_new_tokens)
    settings = options.sampling_kwargs(args) | one_answer(tokenizer)
    request = padded([prompt], target, padding=0) | settings | {"max_new_tokens": room}
    drafting = options.drafting_kwargs(config, tokenizer, next(iter(drafts), None), args.early_exit)
    plain, undrafted, speculative = modes = comparison.modes(drafting)
    seed = torch.seed() if args.seed is None else args.seed

    warnings.filterwarnings("ignore", "hf_specsample is not speculating")  # the stats say why
    if sys.stderr.isatty():
        tf.logging.enable_progress_bar()  # for the 4-bit copy, now that the loading is over
    if args.compare:
        warm_up = padded([prompt[:_WARM_UP_PROMPT]], target, padding=0) | settings
        for mode in reversed(modes):
            time_call(target, mode, warm_up | {"max_new_tokens": min(_WARM_UP_TOKENS, room)}, seed)
    runs = {speculative: stream(target, speculative, request, seed, tokenizer, args.color)}
    if args.compare:
        print("\nTiming the same request without drafting, then with plain generate...", flush=True)
        runs |= {mode: time_call(target, mode, request, seed) for mode in (undrafted, plain)}
        print(_speeds({mode.name: runs[mode] for mode in modes}, config))
        texts = [runs[mode].tokens[0] for mode in (plain, speculative)]
        print(comparison.on_text(texts, config, sampled=settings["do_sample"]))


def _speeds(runs: dict[str, Run], config: SpeculativeConfig) -> str:
    if not all(run.decode_tokens for run in runs.values()):
        return "Too few tokens to time."
    speeds = {way: run.tokens_per_second for way, run in runs.items()}
    rows = [[way, f"{speed:.1f} tokens/s", comparison.on_gain(way, speeds, config)] for way, speed in speeds.items()]
    return aligned([["", "speed", "gain"], *rows])


def _example(args: argparse.Namespace) -> Example:
    prompt = sys.stdin.read() if args.prompt == "-" else args.prompt
    if not prompt:
        raise ValueError("the prompt is empty")
    system = [] if args.system is None else [{"role": "system", "content": args.system}]
    return Example([*system, {"role": "user", "content": prompt}], origin="the prompt")


def _room(model: Any, prompt_length: int, wanted: int) -> int:
    """How many tokens to ask for. Past its context a model raises, or writes nonsense."""
    context = compat.context_size(model)
    if context is None or model.config.is_encoder_decoder or prompt_length + wanted <= context:
        return wanted
    if prompt_length >= context:
        raise ValueError(f"the prompt's {prompt_length} tokens leave no room in the target's context of {context}")
    print(f"Only {context - prompt_length} new tokens fit in the target's context of {context}.", file=sys.stderr)
    return context - prompt_length
