"""The command's work from end to end, for a draft or a head: train, save, reload, measure.

`given` holds the arguments of `DraftTrainer` that both have, and `flags` are the command's.
"""

import copy
import math
import sys
from argparse import Namespace
from typing import Any

import torch

from .. import atomic
from ..drafters.heads import eagle3_layouts
from ..drafters.heads.files import Saved
from ..plugin.checkpoints.checkpoint import Checkpoint
from ..runners import compat
from ..tools.text.escaping import one_line
from . import report
from .card import model_card
from .evaluation import Totals, mean
from .folder import OutputFolder
from .hashing import digest, fingerprint
from .head.student import HeadScorer
from .layers import copy_layers
from .scoring import Scorer, decoder_start
from .timing import race
from .trainer import DraftTrainer
from .writing import generation_settings

# What a run must repeat to resume another's checkpoints, beside its models and prompts.
_SHAPING = [
    "loss",
    "temperature",
    "answers",
    "answers_per_prompt",
    "top_k",
    "max_new_tokens",
    "max_prompt_length",
    "generation_batch_size",
    "seed",
    "learning_rate",
    "num_train_epochs",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "world_size",
    "bf16",
    "fp16",
]


def train_draft(draft: Any, given: dict[str, Any], output: OutputFolder, flags: Namespace) -> None:
    """Neither the draft nor the target is changed."""
    target, tokenizer = given["target"], given["processing_class"]
    before, student = _starting_points(target if draft is None else draft, flags)
    trainer = DraftTrainer(student, peft_config=_lora(flags.lora_rank), **given)
    _claim(trainer, output, fingerprint(before), flags.lora_rank)
    _train(trainer)
    if main := trainer.is_world_process_zero():
        output.stage(_trained(trainer, before.dtype, flags), tokenizer)
    trainer.accelerator.wait_for_everyone()

    # What is measured is what was saved, in the type it will be served in.
    saved = Checkpoint.find(output.staging, flags.trust_remote_code)
    after = saved.load(device_map={"": before.device}, dtype=before.dtype)
    old, new = (trainer._held_out.measure(Scorer(model, decoder_start(target))) for model in (before, after))
    if not main:
        return

    totals = dict(before=old, after=new)
    is_no_worse = mean(new) >= mean(old)  # not so for the NaN of a run that diverged
    if is_no_worse or flags.keep_worse:
        _publish(trainer, output, flags, _compared(trainer, totals, [before, after], flags), report.verdict(old, new))
        output.discard_training()
        return
    del after  # its weights may be mapped from the files that are about to go
    output.stage(_untrained(before, flags), tokenizer)
    _publish(trainer, output, flags, report.figures(totals), report.verdict(old, new, kept_start=True))
    # The checkpoints stay, as they are the only copy of the training.
    print("To save the trained draft instead, repeat the command with --keep-worse. It will not train again.")


def train_head(given: dict[str, Any], output: OutputFolder, flags: Namespace) -> None:
    trainer = DraftTrainer(None, **given)
    head, dtype = trainer.head, compat.base_model(trainer.target).dtype
    assert head is not None
    _claim(trainer, output, digest(head.settings), trainer.args.unroll_steps)
    if trainer.args.cache_states:
        _say_disk_use(trainer, head.fc.in_features * dtype.itemsize)
    _train(trainer)
    if main := trainer.is_world_process_zero():
        _narrowed(head, dtype)
        output.stage()
        trainer.save_model(str(output.staging))
    trainer.accelerator.wait_for_everyone()

    saved = eagle3_layouts.load(Saved(str(output.staging))).to(head.device)
    totals = trainer._held_out.measure(HeadScorer(saved, trainer._target))
    if math.isnan(mean(totals)):
        raise ValueError("the training diverged, so no head is saved: lower --learning-rate, and add --overwrite")
    if main:
        curve = report.curve(trainer.state.log_history, sum(len(sample.answer) for sample in trainer._head_samples))
        _publish(trainer, output, flags, curve, "", _compared(trainer, dict(head=totals), [saved], flags))
        output.discard_training()


def _claim(trainer: DraftTrainer, output: OutputFolder, start: str, form: int | None) -> None:
    """`start` names what training begins with, and `form` is an adapter's rank or a head's steps."""
    prompts = [[(s.prompt, s.answer) for s in part] for part in (trainer.train_dataset, trainer.eval_dataset)]

    def key(count: int) -> str:
        settings = {name: getattr(trainer.args, name) for name in _SHAPING} | dict(answers_per_prompt=count)
        return digest(trainer._cache.target_key, start, prompts, list(settings.values()), form)

    if trainer.args.answers_per_prompt is None:
        # A stopped run keeps the number that it began with, whatever the budget would give today.
        stopped, count = output.unfinished()
        if count != trainer.answers_per_prompt and stopped == key(count):
            trainer.answers_per_prompt = count
            _say(trainer, f"Resuming with --answers-per-prompt {count}, as this run began.")
        elif trainer.answers_per_prompt > 1:
            _say_budget(trainer)
    trainer.accelerator.wait_for_everyone()
    if trainer.is_world_process_zero():
        output.claim(key(trainer.answers_per_prompt), trainer.answers_per_prompt)
    trainer.accelerator.wait_for_everyone()


def _train(trainer: DraftTrainer) -> None:
    try:
        trainer.train(resume_from_checkpoint=True)
    except Exception as error:
        # `Trainer` evaluates and then saves, and clears each flag as it finishes.
        if trainer.control.should_save and not trainer.control.should_evaluate:
            raise atomic.failure(trainer.args.output_dir, error) from error
        raise


def _compared(trainer: DraftTrainer, totals: dict[str, list[Totals]], drafts: list[Any], flags: Namespace) -> str:
    """The overlap and the speed of each of `drafts`."""
    if not (timed := trainer.eval_dataset[: flags.timed_prompts]):
        return report.figures(totals)
    settings = generation_settings(trainer.target, trainer.args)
    speeds = race(trainer.target, [None, *drafts], timed, settings, flags.draft_length)
    return report.figures(totals, speeds, len(timed), flags.draft_length)


def _publish(trainer: DraftTrainer, output: OutputFolder, flags: Namespace, *lines: str) -> None:
    results = "\n".join(lines)
    output.publish(model_card(trainer, results, adapter=flags.keep_adapter))
    print(f"\n{results}\nSaved to {one_line(flags.output)}")


def _starting_points(original: Any, flags: Namespace) -> tuple[Any, Any]:
    """The draft as it would be served today, and a copy to train."""
    base = compat.base_model(original)
    if flags.layers is None and base is original:
        return original, copy.deepcopy(original)
    if flags.keep_adapter:
        raise ValueError("--keep-adapter needs a plain --draft, used whole, for the adapter to be loaded on")
    student = copy_layers(original, flags.layers)
    before = _narrowed(copy.deepcopy(student), base.dtype)
    return before.to(compat.input_device(base)), student


def _lora(rank: int | None) -> Any:
    if rank is None:
        return None
    import peft

    return peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")


def _trained(trainer: DraftTrainer, dtype: torch.dtype, flags: Namespace) -> Any:
    model = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
    if flags.keep_adapter:
        return model
    return _narrowed(model if flags.lora_rank is None else model.merge_and_unload(), dtype)


def _untrained(before: Any, flags: Namespace) -> Any:
    """`before`, in the form that was asked for. A new LoRA adapter changes nothing."""
    if not flags.keep_adapter:
        return before
    import peft

    return peft.get_peft_model(copy.deepcopy(before), _lora(flags.lora_rank))


def _narrowed(model: Any, dtype: torch.dtype) -> Any:
    """Unlike `model.to`, this leaves buffers such as rotary frequencies in float32, as loading does."""
    for weight in model.parameters():
        if weight.is_floating_point():
            weight.data = weight.data.to(dtype)
    return model


def _say_budget(trainer: DraftTrainer) -> None:
    args, prompts, answers = trainer.args, len(trainer.train_dataset), trainer.answers_per_prompt
    how = f"samples {answers} answers" if args.temperature else f"gives 1 greedy and {answers - 1} sampled answers"
    _say(
        trainer,
        f"With only {prompts} training prompts, the target {how} to each: at most "
        f"{prompts * answers * args.max_new_tokens:,} tokens, of a budget of {args.ANSWER_BUDGET:,}. "
        "Set --answers-per-prompt to change that.",
    )


def _say_disk_use(trainer: DraftTrainer, token_bytes: int) -> None:
    answers = trainer.answers_per_prompt * trainer.args.max_new_tokens
    tokens = sum(len(sample.prompt) + answers for sample in trainer.train_dataset)
    _say(
        trainer,
        f"The target's states take {token_bytes:,} bytes a token on disk, about {token_bytes * tokens / 1e9:.2f} GB if "
        "every answer is as long as it may be. --no-cache-states computes them afresh at each step instead.",
    )


def _say(trainer: DraftTrainer, text: str) -> None:
    if trainer.is_world_process_zero():
        print(text, file=sys.stderr)
