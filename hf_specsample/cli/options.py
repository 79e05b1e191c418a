"""The flags that the commands share, and their way to loaded models and `generate`'s keyword arguments."""

import argparse
import dataclasses
import logging
from typing import Any

import transformers as tf

from .. import compat
from ..config import RULES, SpeculativeConfig
from ..drafters.early_exit import layer_count
from ..loading.pair import CACHE_TOKENS, STRATEGIES, LoadedDraft, Models, TokenizerMismatch, load_models, logger
from . import values

_SHAPING = ("temperature", "top_k", "top_p", "min_p")


def add_model_arguments(
    parser: argparse.ArgumentParser, *, several_drafts: bool = False, any_draft: bool = True
) -> None:
    """The flags that `load` reads. `any_draft=False` allows only a separate model with the target's tokenizer."""
    group = parser.add_argument_group("models")
    group.add_argument("--target", required=True, help="a Hub id, a folder or a PEFT adapter")
    draft_help = "the same, for the draft" + ("; with none, drafts are copied from the context" if any_draft else "")
    if several_drafts:
        group.add_argument("--draft", nargs="+", action="extend", help=draft_help)
    else:
        group.add_argument("--draft", help=draft_help)
    parser.set_defaults(early_exit=None, other_tokenizer=None)
    if any_draft:
        group.add_argument(
            "--early-exit", type=values.positive_int, metavar="N", help="draft with the target's first N layers"
        )
        group.add_argument(
            "--other-tokenizer", action="store_true", default=False, help="allow a draft with another tokenizer"
        )
    group.add_argument("--trust-remote-code", action="store_true", help="run code that comes with the models")

    group = parser.add_argument_group("placement")
    group.add_argument(
        "--device-map",
        type=lambda text: text if text in STRATEGIES else values.device(text),
        default="auto",
        help=f"a device, or one of {', '.join(STRATEGIES)} (default: auto)",
    )
    group.add_argument(
        "--max-memory",
        type=values.memory,
        metavar="SIZES",
        help="for the models and their caches: 8GB (on the CPU) or 0=20GB,cpu=60GB; the rest stays on disk",
    )
    group.add_argument("--offload-folder", metavar="DIR", help="for offloaded weights that cannot be read in place")
    group.add_argument(
        "--dtype", choices=("auto", "float32", "bfloat16", "float16"), default="auto", help="auto keeps the saved type"
    )
    group.add_argument("--draft-device", type=values.device, metavar="DEVICE", help="default: the fastest with room")
    group.add_argument(
        "--cache-tokens",
        type=values.count,
        default=CACHE_TOKENS,
        metavar="N",
        help="keep cache room for this many tokens (default: %(default)s)",
    )
    group.add_argument("--verbose", action="store_true", help="show the placement plan and transformers' messages")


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


def load(args: argparse.Namespace) -> Models:
    """The enabled target, a `LoadedDraft` for each `--draft`, and the tokenizer."""
    names = [args.draft] if isinstance(args.draft, str) else args.draft or []
    if isinstance(args.draft, str) and args.early_exit is not None:
        raise ValueError("give --draft or --early-exit, not both")
    _set_verbosity(args.verbose)
    try:
        models = load_models(
            args.target,
            names,
            device_map=args.device_map,
            max_memory=args.max_memory,
            offload_folder=args.offload_folder,
            dtype=args.dtype,
            draft_device=args.draft_device,
            cache_tokens=args.cache_tokens,
            other_tokenizer=bool(args.other_tokenizer),
            trust_remote_code=args.trust_remote_code,
        )
    except TokenizerMismatch as error:
        offered = args.other_tokenizer is not None
        raise ValueError(f"{error}; {'--other-tokenizer allows that' if offered else 'they must match'}") from None
    if args.early_exit is not None and args.early_exit > (layers := layer_count(compat.base_model(models.target))):
        raise ValueError(f"--early-exit must be from 1 to {layers}, the target's layers, not {args.early_exit}")
    return models


def sampling_kwargs(args: argparse.Namespace) -> dict[str, Any]:
    """For plain and speculative `generate` alike. `--seed` is the caller's to give to `torch.manual_seed`."""
    shaping = {name: value for name in _SHAPING if (value := getattr(args, name)) is not None}
    do_sample = bool(args.sample or shaping) and args.temperature != 0
    kwargs = {"max_new_tokens": args.max_new_tokens, "do_sample": do_sample, **(shaping if do_sample else {})}
    return kwargs if args.repetition_penalty is None else kwargs | {"repetition_penalty": args.repetition_penalty}


def speculative_config(args: argparse.Namespace) -> SpeculativeConfig:
    return SpeculativeConfig(args.draft_length, args.verification, args.lookup, args.fast_kernels)


def drafting_kwargs(
    config: SpeculativeConfig, tokenizer: Any, draft: LoadedDraft | None = None, early_exit: int | None = None
) -> dict[str, Any]:
    """The keyword arguments that make `generate` draft with `draft`, or else by early exit, or else by lookup."""
    if draft is not None:
        tokenizers = {} if draft.tokenizer is None else {"tokenizer": tokenizer, "assistant_tokenizer": draft.tokenizer}
        return {"speculative_config": config, "assistant_model": draft.model, **tokenizers}
    if early_exit is not None:
        return {"speculative_config": config, "assistant_early_exit": early_exit}
    return {"speculative_config": dataclasses.replace(config, lookup=config.lookup is not False)}


def _set_verbosity(verbose: bool) -> None:
    if verbose:
        logging.basicConfig(format="%(message)s")
        logger.setLevel(logging.INFO)
    else:
        tf.logging.set_verbosity_error()
        tf.logging.disable_progress_bar()
        logging.getLogger("accelerate").setLevel(logging.ERROR)
