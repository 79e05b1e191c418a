"""`hf-specsample distill`."""

import argparse
import importlib.util
from typing import Any

from ...config import OWN_DRAFTS
from ...distill import DraftTrainingArguments, HeadTrainingArguments, job
from ...distill.arguments import ANSWERS
from ...distill.data import require_answers
from ...distill.folder import OutputFolder
from ...distill.losses import LOSSES
from ...prompts import read_examples
from . import loading, options, values

_seed = values.checked(int, lambda value: 0 <= value < 2**32, "an integer from 0 to 2**32 - 1")
# By field of DraftTrainingArguments, which holds the default: the flag, its type and its help.
_SETTINGS: dict[str, tuple[str, Any, str]] = {
    "temperature": ("--temperature", values.non_negative_float, "the one you will serve at; 0 is greedy"),
    "answers": ("--answers", ANSWERS, "who writes the text to train on"),
    "answers_per_prompt": ("--answers-per-prompt", values.positive_int, "answers that the target samples"),
    "max_new_tokens": ("--max-new-tokens", values.positive_int, "the longest answer"),
    "max_prompt_length": ("--max-prompt-length", values.positive_int, "longer prompts are left out, in tokens"),
    "top_k": ("--cache-top-k", values.count, "probabilities cached a token; 0 runs the target at each step"),
    "generation_batch_size": ("--generation-batch-size", values.positive_int, "prompts answered at once"),
    "loss": ("--loss", tuple(LOSSES), "what to minimise"),
    "num_train_epochs": ("--epochs", values.positive_int, "passes over the data"),
    "learning_rate": ("--learning-rate", values.positive_float, "at its peak"),
    "per_device_train_batch_size": ("--batch-size", values.positive_int, "answers a batch, in each process"),
    "gradient_accumulation_steps": ("--accumulation", values.positive_int, "batches a step"),
    "seed": ("--seed", _seed, "for the held-out split, the answers and the training"),
}
_HEAD_SETTINGS: dict[str, tuple[str, Any, str]] = {
    "unroll_steps": ("--unroll-steps", values.positive_int, "steps trained from each token"),
    "draft_vocab_size": ("--draft-vocab-size", values.positive_int, "tokens that the head can guess"),
}
_DRAFT_ONLY = ("draft", "layers", "lora_rank", "keep_adapter", "keep_worse")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_model_arguments(parser, any_draft=False)
    count: dict[str, Any] = dict(type=values.positive_int, metavar="N")

    group = parser.add_argument_group("data")
    group.add_argument(
        "--prompts", "--data", required=True, metavar="SOURCE", help="a file, a folder or a Hub data set"
    )
    group.add_argument("--column", help="the column with the prompts, if it has no usual name")
    group.add_argument("--split", help="of a folder or Hub data set (default: train)")
    group.add_argument("--eval-prompts", metavar="SOURCE", help="held out (default: a tenth of --prompts, 64 at most)")
    options.add_template_argument(group)

    group = parser.add_argument_group("training")
    group.add_argument("--layers", **count, help="start from the first N layers of the draft, or else of the target")
    group.add_argument("--lora-rank", **count, help="train a LoRA adapter of this rank, not all the weights")
    _add_settings(group, _SETTINGS)
    group.add_argument(
        "--mixed-precision", choices=("no", "bf16", "fp16"), help="default: no; with --head, bf16 where it is fast"
    )
    group.add_argument("--save-steps", **count, help="evaluate and checkpoint every N steps (default: every epoch)")

    group = parser.add_argument_group("a head")
    group.add_argument("--head", action="store_true", help="train a new EAGLE-3 head for the target, not a draft")
    _add_settings(group, _HEAD_SETTINGS)
    group.add_argument(
        "--no-cache-states", action="store_true", help="run the target at each step, and keep no states on disk"
    )

    group = parser.add_argument_group("output", "Repeat an interrupted command to resume it.")
    group.add_argument("--output", required=True, metavar="DIR", help="for the draft or head, and its model card")
    group.add_argument("--overwrite", action="store_true", help="replace a model or another run in --output")
    group.add_argument("--keep-adapter", action="store_true", help="save the LoRA adapter, not the merged model")
    group.add_argument("--keep-worse", action="store_true", help="save the trained draft even if its overlap fell")
    group.add_argument("--cache-dir", metavar="DIR", help="for the target's answers (default: _answers in --output)")
    group.add_argument(
        "--timed-prompts", type=values.count, default=8, metavar="N", help="to time the decoder on (default: 8)"
    )
    group.add_argument("--draft-length", **count, default=3, help="tokens a round while timing (default: 3)")


def _add_settings(group: Any, settings: dict[str, tuple[str, Any, str]]) -> None:
    """A flag that is left out is None, as its default depends on --head."""
    for name, (flag, kind, text) in settings.items():
        parsing: dict[str, Any] = dict(choices=kind) if isinstance(kind, tuple) else dict(type=kind, metavar="N")
        group.add_argument(flag, dest=name, help=f"{text} (default: {_default(name)})", **parsing)


def _default(name: str) -> str:
    kinds = (DraftTrainingArguments, HeadTrainingArguments)
    found: list[Any]
    if name == "answers_per_prompt":
        text, found = "as many as fit {:,} tokens", [kind.ANSWER_BUDGET for kind in kinds]
    else:
        found = [kind.__dataclass_fields__[name].default for kind in kinds if name in kind.__dataclass_fields__]
        text = "{:g}" if isinstance(found[0], float) else "{}"
    return "; with --head, ".join(dict.fromkeys(map(text.format, found)))


def run(args: argparse.Namespace) -> None:
    _check(args)
    models = [name for name in (args.target, args.draft) if name]
    output = OutputFolder(args.output, overwrite=args.overwrite, inputs=models, cache_dir=args.cache_dir)
    examples = read_examples(args.prompts, column=args.column, split=args.split)
    if args.answers == "given":
        require_answers(examples)
    prompts = [(example.messages, example.template_kwargs) for example in examples]
    if args.eval_prompts is None and all(prompt == prompts[0] for prompt in prompts):
        raise ValueError(
            f"{args.prompts}: at least two different prompts are needed: one to train on and one to hold out"
        )
    held_out = None if args.eval_prompts is None else read_examples(args.eval_prompts, column=args.column)
    settings = _training_arguments(args, output)
    loading.require_encodable([*examples, *(held_out or ())], args, args.chat_template_kwargs)
    if settings.world_size > 1 and args.device_map == "auto" and settings.device.type != "cpu":
        args.device_map = settings.device  # or every process would fill the first GPU
    target, drafts, tokenizer = loading.load(args)
    given = dict(
        target=target, args=settings, train_dataset=examples, eval_dataset=held_out, processing_class=tokenizer
    )
    if args.head:
        job.train_head(given, output, args)
    else:
        job.train_draft(drafts[0].model if drafts else None, given, output, args)


def _check(args: argparse.Namespace) -> None:
    unsuited = _DRAFT_ONLY if args.head else (*_HEAD_SETTINGS, "no_cache_states")
    if given := [f"--{name.replace('_', '-')}" for name in unsuited if getattr(args, name)]:
        problem = "is for drafts, and --head trains a new head" if args.head else "needs --head"
        raise ValueError(f"{given[0]} {problem}")
    if args.draft in OWN_DRAFTS or not (args.draft or args.layers or args.head):
        raise ValueError("give a model as --draft to start from, --layers N to cut one from the target, or --head")
    if args.keep_adapter and (args.lora_rank is None or args.layers is not None):
        raise ValueError("--keep-adapter needs --lora-rank, and a whole --draft (no --layers) to load the adapter on")
    if args.lora_rank is not None and importlib.util.find_spec("peft") is None:
        raise ImportError("--lora-rank needs the `train` extra: pip install peft")


def _training_arguments(args: argparse.Namespace, output: OutputFolder) -> DraftTrainingArguments:
    settings = {name: value for name in (*_SETTINGS, *_HEAD_SETTINGS) if (value := getattr(args, name)) is not None}
    kind = HeadTrainingArguments if args.head else DraftTrainingArguments
    settings |= dict(
        answers_per_prompt=args.answers_per_prompt,
        output_dir=str(output.training),
        cache_dir=str(output.answers),
        per_device_eval_batch_size=args.per_device_train_batch_size or kind.per_device_train_batch_size,
        chat_template_kwargs=args.chat_template_kwargs,
        use_cpu=str(args.draft_device or args.device_map) == "cpu",
        disable_tqdm=False,
    )
    if args.mixed_precision:
        settings |= dict(bf16=args.mixed_precision == "bf16", fp16=args.mixed_precision == "fp16")
    if args.no_cache_states:
        settings["cache_states"] = False
    if args.save_steps:
        settings |= dict(save_strategy="steps", save_steps=args.save_steps)
    return kind(**settings)
