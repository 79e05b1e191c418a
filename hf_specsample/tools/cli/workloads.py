"""What `bench` runs on: text prompts or audio files. Both are read and checked before any weights."""

import argparse
from typing import NamedTuple

import transformers as tf

from ...plugin.checkpoints.checkpoint import Checkpoint
from ...plugin.loading.pair import Models
from ...prompts import read_examples
from ...runners import compat
from ..bench import audio, builtin, workload
from ..bench.workload import Batch
from . import loading, options, values
from .terminal import set_verbosity

_BATCHES = 4


class Workload(NamedTuple):
    models: Models
    batches: list[Batch]
    source: str
    available: int  # prompts to choose from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("prompts")
    group.add_argument("--prompts", metavar="SOURCE", help="a file or a data set (default: eight built-in prompts)")
    group.add_argument("--column", help="the column with the prompts")
    group.add_argument("--split", help="the split of a data set")
    options.add_template_argument(group)
    group.add_argument("--audio", nargs="+", action="extend", metavar="FILE", help="for Whisper: files or folders")
    group.add_argument(
        "--limit",
        type=values.positive_int,
        metavar="N",
        help=f"use at most N prompts, from each category in turn (default: {_BATCHES} batches)",
    )
    group.add_argument("--batch-size", type=values.positive_int, default=1, metavar="N", help="default: 1")


def load(args: argparse.Namespace) -> Workload:
    if (args.column or args.split) and args.prompts is None:
        raise ValueError("--column and --split need --prompts")
    set_verbosity(args.verbose)
    return _text(args) if args.audio is None else _audio(args)


def _text(args: argparse.Namespace) -> Workload:
    examples = builtin.EXAMPLES
    if args.prompts is not None:
        examples = read_examples(args.prompts, column=args.column, split=args.split)
    chosen = workload.select(examples, _count(args, len(examples), "--prompts"))
    if compat.is_whisper(Checkpoint.find(args.target, args.trust_remote_code).config):
        raise ValueError(f"{args.target!r} reads audio, not text: give it files with --audio")
    loading.require_encodable(chosen, args, args.chat_template_kwargs)
    models = loading.load(args)
    batches = workload.make_batches(
        chosen, args.batch_size, models.target, models.tokenizer, args.max_new_tokens, args.chat_template_kwargs
    )
    return Workload(models, batches, args.prompts or "built-in", len(examples))


def _audio(args: argparse.Namespace) -> Workload:
    if args.prompts is not None or args.chat_template_kwargs:
        raise ValueError("--audio replaces text, so it goes with neither --prompts nor --chat-template-kwargs")
    if options.sampling_kwargs(args)["do_sample"] and args.temperature is None:
        raise ValueError("Whisper samples only at a temperature that is given: add --temperature")
    files = audio.find_files(args.audio)
    chosen = files[: _count(args, len(files), "--audio")]
    checkpoint = Checkpoint.find(args.target, args.trust_remote_code)
    if not compat.is_whisper(checkpoint.config):
        raise ValueError(f"--audio is for Whisper, and {args.target!r} is a {checkpoint.config.model_type} model")
    extractor = checkpoint.weights.load(tf.AutoFeatureExtractor)
    clips = [audio.read_clip(path, extractor) for path in chosen]
    models = loading.load(args)
    batches = audio.make_batches(clips, args.batch_size, models.target, extractor)
    return Workload(models, batches, " ".join(args.audio), len(files))


def _count(args: argparse.Namespace, available: int, flag: str) -> int:
    count = min(available, args.limit or _BATCHES * args.batch_size)
    if count < args.batch_size:
        advice = "raise --limit" if available >= args.batch_size else f"give more with {flag}"
        raise ValueError(f"--batch-size {args.batch_size} needs as many prompts, not {count}: {advice}")
    return count
