"""`hf-specsample generate`: stream one reply, and optionally race it against plain `generate`."""

import argparse
import dataclasses
import os
import sys
import warnings
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from .. import compat
from ..config import SpeculativeConfig, rule_of
from ..models.limits import context_size
from ..plugin.dispatch import last_stats
from . import options
from .streaming import Printer, Timer, legend

_PLAIN, _UNDRAFTED, _SPECULATIVE = "plain generate", "without drafting", "speculative"
_WARM_UP_PROMPT, _WARM_UP_TOKENS = 4, 12


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", help="the user's message; - reads it from standard input")
    parser.add_argument("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    parser.add_argument(
        "--compare", action="store_true", help="also time plain generate, and the same loop without drafting"
    )
    parser.add_argument(
        "--color", choices=("auto", "always", "never"), default="auto", help="colour tokens by their origin"
    )
    options.add_model_arguments(parser)
    options.add_sampling_arguments(parser)
    options.add_speculative_arguments(parser)


def run(args: argparse.Namespace) -> None:
    prompt = sys.stdin.read() if args.prompt == "-" else args.prompt
    if not prompt:
        raise ValueError("the prompt is empty")
    target, drafts, tokenizer = options.load(args)
    ids = _encode(prompt, tokenizer, compat.base_model(target), raw=args.raw)
    sampling = options.sampling_kwargs(args) | {"num_beams": 1}  # a saved config may ask for beams, which cannot stream
    sampling["max_new_tokens"] = _room(compat.base_model(target), ids.shape[1], args.max_new_tokens)
    config = options.speculative_config(args)
    ways = {_SPECULATIVE: options.drafting_kwargs(config, tokenizer, next(iter(drafts), None), args.early_exit)}
    seed = torch.seed() if args.seed is None else args.seed

    def generate(name: str, ids: Tensor, **settings: Any) -> None:
        torch.manual_seed(seed)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "hf_specsample is not speculating")  # the stats say why
            target.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **ways[name], **sampling | settings)

    if args.compare:
        ways |= {_UNDRAFTED: {"speculative_config": dataclasses.replace(config, draft_length=0)}, _PLAIN: {}}
        for name in ways:
            warm_up = min(_WARM_UP_TOKENS if name == _SPECULATIVE else 2, sampling["max_new_tokens"])
            generate(name, ids[:, :_WARM_UP_PROMPT], max_new_tokens=warm_up)

    colour = args.color == "always" or (args.color == "auto" and sys.stdout.isatty() and not os.getenv("NO_COLOR"))
    printer = Printer(tokenizer, sys.stdout, colour=colour)
    generate(_SPECULATIVE, ids, streamer=printer)
    print(f"\n{legend()}" if colour else "")
    print(f"{printer.speed:.1f} tokens/s; " if printer.speed else "", last_stats(target), sep="", flush=True)

    if args.compare:
        print("\nTiming the same request without drafting, then with plain generate...", flush=True)
        timers = {_PLAIN: Timer(), _UNDRAFTED: Timer(), _SPECULATIVE: printer}
        for name in (_UNDRAFTED, _PLAIN):
            generate(name, ids, streamer=timers[name])
        print(*_speed_lines({name: timer.speed for name, timer in timers.items()}, config), sep="\n")
        print(_verdict(timers[_PLAIN].tokens, printer.tokens, config, sampled=bool(sampling["do_sample"])))


def _encode(prompt: str, tokenizer: Any, model: Any, *, raw: bool) -> Tensor:
    if model.main_input_name != "input_ids" and model.config.is_encoder_decoder:
        raise ValueError(f"{type(model).__name__} reads {model.main_input_name}, not text; use it from Python")
    chat = bool(tokenizer.chat_template) and not raw
    if chat:
        messages = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    if not (ids := tokenizer.encode(prompt, add_special_tokens=not chat)):
        raise ValueError("the target's tokenizer finds no token in the prompt")
    return torch.tensor([ids], device=compat.input_device(model))


def _room(model: Any, prompt_length: int, wanted: int) -> int:
    """How many tokens to ask for. Past its context a model raises, or writes nonsense."""
    context = context_size(model)
    if context is None or model.config.is_encoder_decoder or prompt_length + wanted <= context:
        return wanted
    if prompt_length >= context:
        raise ValueError(f"the prompt's {prompt_length} tokens leave no room in the target's context of {context}")
    print(f"Only {context - prompt_length} new tokens fit in the target's context of {context}.", file=sys.stderr)
    return context - prompt_length


def _speed_lines(speeds: dict[str, float | None], config: SpeculativeConfig) -> list[str]:
    plain, undrafted, speculative = speeds[_PLAIN], speeds[_UNDRAFTED], speeds[_SPECULATIVE]
    if not (plain and undrafted and speculative):
        return ["Too few tokens to time."]
    cause = "the kernels and the loop" if config.fast_kernels else "the loop"
    return [
        f"  {_PLAIN:18}{plain:7.1f} tokens/s",
        f"  {_UNDRAFTED:18}{undrafted:7.1f} tokens/s  {undrafted / plain:.2f}x from {cause}",
        f"  {_SPECULATIVE:18}{speculative:7.1f} tokens/s  {speculative / undrafted:.2f}x from speculation, "
        f"{speculative / plain:.2f}x in all",
    ]


def _verdict(plain: list[int], speculative: list[int], config: SpeculativeConfig, *, sampled: bool) -> str:
    if plain == speculative:
        return "The text is the same as plain generate's."
    shared = next(place for place, (one, other) in enumerate(zip_longest(plain, speculative)) if one != other)
    if sampled and rule_of(config) != "coupled":
        cause = f"the {rule_of(config)} rule draws another sample from the same distribution"
    else:
        cause = "rounding can flip a near tie, most often with 16-bit weights"
    return f"The text differs from plain generate's from token {shared + 1} on: {cause}."
