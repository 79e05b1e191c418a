"""The flags that name and place the models, and loading them."""

import argparse
from collections.abc import Iterable, Mapping
from typing import Any

from ...drafters.early_exit import layer_count
from ...plugin.checkpoints.checkpoint import Checkpoint
from ...plugin.checkpoints.drafts import TokenizerMismatch
from ...plugin.loading.pair import CACHE_TOKENS, STRATEGIES, Models, load_models
from ...prompts import Example
from ...runners import compat
from . import values
from .terminal import set_verbosity


def add_model_arguments(
    parser: argparse.ArgumentParser, *, several_drafts: bool = False, any_draft: bool = True
) -> None:
    """The flags that `load` reads. `any_draft=False` allows only a separate model with the target's tokenizer."""
    group = parser.add_argument_group("models")
    group.add_argument("--target", required=True, help="a Hub id, a folder or a PEFT adapter")
    draft_help = "the same, for the draft"
    if any_draft:
        draft_help += " or a trained head; self for a 4-bit copy of the target; mtp for its own prediction layers"
        draft_help += " (default: auto, the best drafters that need no download)"
    if several_drafts:
        group.add_argument("--draft", nargs="+", action="extend", help=draft_help)
    else:
        group.add_argument("--draft", help=draft_help)
    parser.set_defaults(early_exit=None, other_tokenizer=None, default_drafts=["auto"] if any_draft else [])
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


def require_encodable(
    examples: Iterable[Example], args: argparse.Namespace, template_kwargs: Mapping[str, Any] | None = None
) -> None:
    """Name a prompt that the target's tokenizer or chat template refuses, without waiting for any weights."""
    set_verbosity(args.verbose)
    tokenizer = Checkpoint.find(args.target, args.trust_remote_code).required_tokenizer()
    for example in examples:
        example.encode(tokenizer, template_kwargs)


def load(args: argparse.Namespace) -> Models:
    """The enabled target, a `LoadedDraft` for each `--draft`, and the tokenizer."""
    names = [args.draft] if isinstance(args.draft, str) else args.draft or []
    if not names and args.early_exit is None:
        names = args.default_drafts
    if isinstance(args.draft, str) and args.early_exit is not None:
        raise ValueError("give --draft or --early-exit, not both")
    set_verbosity(args.verbose)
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
        advice = "they must match" if args.other_tokenizer is None else "--other-tokenizer allows that"
        raise ValueError(f"{error}; {advice}") from None
    if args.early_exit is not None and args.early_exit > (layers := layer_count(compat.base_model(models.target))):
        raise ValueError(f"--early-exit must be from 1 to {layers}, the target's layers, not {args.early_exit}")
    return models
