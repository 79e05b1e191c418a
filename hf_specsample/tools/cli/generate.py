"""`hf-specsample generate`: stream one reply, and optionally race it against plain `generate`."""

import argparse
import dataclasses
import os
import sys
import warnings
from typing import Any

import torch
import transformers as tf
from torch import Tensor

from ...plugin.dispatch import last_stats
from ...prompts import Example
from ...runners import compat
from ...runners.compat import context_size
from ..bench.stopwatch import Stopwatch
from ..text.escaping import one_line
from . import comparison, loading, options
from .comparison import PLAIN, SPECULATIVE, UNDRAFTED
from .streaming import Printer, legend

_WARM_UP_PROMPT = 4
_WARM_UP_TOKENS = {SPECULATIVE: 12, UNDRAFTED: 2, PLAIN: 2}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", help="the user's message; - reads it from standard input")
    parser.add_argument("--system", metavar="TEXT", help="a system message to put before it")
    options.add_template_argument(parser)
    parser.add_argument("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    parser.add_argument(
        "--compare", action="store_true", help="also time plain generate, and the same loop without drafting"
    )
    parser.add_argument(
        "--color", choices=("auto", "always", "never"), default="auto", help="colour tokens by their origin"
    )
    loading.add_model_arguments(parser)
    options.add_sampling_arguments(parser)
    options.add_speculative_arguments(parser)


def run(args: argparse.Namespace) -> None:
    example = _example(args)
    target, drafts, tokenizer = loading.load(args)
    ids = _input_ids(example, tokenizer, compat.base_model(target), args)
    sampling = options.sampling_kwargs(args)
    sampling["num_beams"] = 1  # a saved config may ask for beams, which cannot stream
    sampling["max_new_tokens"] = _room(compat.base_model(target), ids.shape[1], args.max_new_tokens)
    config = options.speculative_config(args)
    ways = {SPECULATIVE: options.drafting_kwargs(config, tokenizer, next(iter(drafts), None), args.early_exit)}
    seed = torch.seed() if args.seed is None else args.seed

    def generate(name: str, ids: Tensor, **settings: Any) -> None:
        torch.manual_seed(seed)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "hf_specsample is not speculating")  # the stats say why
            target.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **ways[name], **sampling | settings)

    if sys.stderr.isatty():
        tf.logging.enable_progress_bar()  # for the 4-bit copy, now that the loading is over
    if args.compare:
        ways |= {UNDRAFTED: {"speculative_config": dataclasses.replace(config, draft_length=0)}, PLAIN: {}}
        for name in ways:
            warm_up = min(_WARM_UP_TOKENS[name], sampling["max_new_tokens"])
            generate(name, ids[:, :_WARM_UP_PROMPT], max_new_tokens=warm_up)

    colour = args.color == "always" or (args.color == "auto" and sys.stdout.isatty() and not os.getenv("NO_COLOR"))
    printer = Printer(tokenizer, sys.stdout, colour=colour)
    generate(SPECULATIVE, ids, streamer=printer)
    print(f"\n{legend()}" if colour else "")
    speed = f"{printer.decode_speed:.1f} tokens/s; " if printer.decode_speed else ""
    print(one_line(f"{speed}{last_stats(target)}"), flush=True)

    if args.compare:
        print("\nTiming the same request without drafting, then with plain generate...", flush=True)
        stopwatches: dict[str, Stopwatch] = {SPECULATIVE: printer}
        for name in (UNDRAFTED, PLAIN):
            stopwatches[name] = Stopwatch()
            generate(name, ids, streamer=stopwatches[name])
        print(comparison.on_speed({name: watch.decode_speed for name, watch in stopwatches.items()}, config))
        print(comparison.on_text(stopwatches[PLAIN].tokens, printer.tokens, config, sampled=sampling["do_sample"]))


def _example(args: argparse.Namespace) -> Example:
    prompt = sys.stdin.read() if args.prompt == "-" else args.prompt
    if not prompt:
        raise ValueError("the prompt is empty")
    if args.raw and (args.system is not None or args.chat_template_kwargs):
        raise ValueError("--raw uses no chat template, so it takes neither --system nor --chat-template-kwargs")
    system = [] if args.system is None else [{"role": "system", "content": args.system}]
    return Example([*system, {"role": "user", "content": prompt}], origin="the prompt")


def _input_ids(example: Example, tokenizer: Any, model: Any, args: argparse.Namespace) -> Tensor:
    if model.main_input_name != "input_ids" and model.config.is_encoder_decoder:
        raise ValueError(f"{type(model).__name__} reads {model.main_input_name}, not text; use it from Python")
    tokens = example.encode(tokenizer, args.chat_template_kwargs, raw=args.raw)
    return torch.tensor([tokens], device=compat.input_device(model))


def _room(model: Any, prompt_length: int, wanted: int) -> int:
    """How many tokens to ask for. Past its context a model raises, or writes nonsense."""
    context = context_size(model)
    if context is None or model.config.is_encoder_decoder or prompt_length + wanted <= context:
        return wanted
    if prompt_length >= context:
        raise ValueError(f"the prompt's {prompt_length} tokens leave no room in the target's context of {context}")
    print(f"Only {context - prompt_length} new tokens fit in the target's context of {context}.", file=sys.stderr)
    return context - prompt_length
