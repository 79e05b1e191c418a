"""The flags that several commands share, and their way to `generate`'s keyword arguments."""

import argparse
import dataclasses
from typing import Any

from ...config import RULES, SpeculativeConfig
from ...plugin.loading.pair import LoadedDraft
from . import values

_SHAPING = ("temperature", "top_k", "top_p", "min_p")


def add_template_argument(group: Any) -> None:
    group.add_argument(
        "--chat-template-kwargs",
        type=values.json_object,
        metavar="JSON",
        help="""for the chat template, such as '{"enable_thinking": false}'""",
    )


def add_sampling_arguments(parser: argparse.ArgumentParser, *, max_new_tokens: int = 256) -> None:
    """The flags that `sampling_kwargs` reads, and `--seed`."""
    group = parser.add_argument_group("sampling", "Greedy, unless --sample or a flag that shapes sampling is given.")
    group.add_argument(
        "--max-new-tokens", type=values.positive_int, default=max_new_tokens, metavar="N", help="default: %(default)s"
    )
    group.add_argument("--sample", action="store_true", help="sample, with the model's own settings")
    group.add_argument("--temperature", type=values.non_negative_float, metavar="T", help="0 is greedy")
    group.add_argument("--top-k", type=values.count, metavar="K", help="0 is no limit")
    group.add_argument("--top-p", type=values.fraction, metavar="P")
    group.add_argument("--min-p", type=values.fraction, metavar="P")
    group.add_argument("--repetition-penalty", type=values.positive_float, metavar="R")
    group.add_argument("--seed", type=values.seed, metavar="N")


def add_speculative_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags that `speculative_config` reads."""
    group = parser.add_argument_group("speculation", "None of these changes the distribution of the output.")
    group.add_argument(
        "--draft-length", type=values.draft_length, default="auto", metavar="K", help="tokens a round (default: auto)"
    )
    group.add_argument("--verification", choices=RULES, help="default: coupled, or rejection at a fixed length")
    group.add_argument("--lookup", action=argparse.BooleanOptionalAction, help="also copy drafts from the context")
    group.add_argument(
        "--no-fast-kernels", dest="fast_kernels", action="store_false", help="leave every matrix product to PyTorch"
    )


def sampling_kwargs(args: argparse.Namespace) -> dict[str, Any]:
    """For plain and speculative `generate` alike. `--seed` is the caller's to give to `torch.manual_seed`."""
    shaping = {name: value for name in _SHAPING if (value := getattr(args, name)) is not None}
    do_sample = bool(args.sample or shaping) and args.temperature != 0
    kwargs: dict[str, Any] = {"max_new_tokens": args.max_new_tokens, "do_sample": do_sample}
    if do_sample:
        kwargs |= shaping
    if args.repetition_penalty is not None:
        kwargs["repetition_penalty"] = args.repetition_penalty
    return kwargs


def speculative_config(args: argparse.Namespace) -> SpeculativeConfig:
    return SpeculativeConfig(args.draft_length, args.verification, args.lookup, args.fast_kernels)


def drafting_kwargs(
    config: SpeculativeConfig, tokenizer: Any, draft: LoadedDraft | None = None, early_exit: int | None = None
) -> dict[str, Any]:
    """The keyword arguments that make `generate` draft with `draft`, or else by early exit."""
    if draft is not None and draft.model is None:  # it comes from the target
        return {"speculative_config": dataclasses.replace(config, draft=draft.name)}
    if draft is not None:
        tokenizers = {} if draft.tokenizer is None else {"tokenizer": tokenizer, "assistant_tokenizer": draft.tokenizer}
        return {"speculative_config": config, "assistant_model": draft.model, **tokenizers}
    return {"speculative_config": config, "assistant_early_exit": early_exit}
