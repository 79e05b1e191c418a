"""One distillation from end to end: train, save, reload, measure."""

import copy
import sys
from dataclasses import dataclass
from typing import Any

import torch

from .. import atomic
from ..plugin.checkpoints.checkpoint import Checkpoint
from ..prompts import Example
from ..runners import compat
from .arguments import DraftTrainingArguments
from .card import model_card
from .evaluation import mean
from .folder import OutputFolder
from .hashing import digest, fingerprint
from .layers import copy_layers
from .report import Report
from .scoring import Scorer, decoder_start
from .timing import Speed, race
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


@dataclass
class Job:
    """What training a draft and training a head have in common. Only the main process gets a report from `run`."""

    args: DraftTrainingArguments
    output: OutputFolder
    examples: list[Example]
    held_out: list[Example] | None
    timed_prompts: int
    draft_length: int

    def _trainer(self, student: Any, target: Any, tokenizer: Any, **options: Any) -> DraftTrainer:
        data = dict(train_dataset=self.examples, eval_dataset=self.held_out)
        return DraftTrainer(student, target=target, args=self.args, processing_class=tokenizer, **data, **options)

    def _claim(self, trainer: DraftTrainer, student: tuple[str, Any]) -> None:
        """`student` names what training begins with, and the form that it takes."""
        if self.args.answers_per_prompt is None:
            self._settle_answers(trainer, student)
        trainer.accelerator.wait_for_everyone()
        if trainer.is_world_process_zero():
            count = trainer.answers_per_prompt
            self.output.claim(self._key(trainer, student, count), count)
        trainer.accelerator.wait_for_everyone()

    def _settle_answers(self, trainer: DraftTrainer, student: tuple[str, Any]) -> None:
        """A stopped run keeps the number that it began with, whatever the budget would give today."""
        key, count = self.output.unfinished()
        if count != trainer.answers_per_prompt and key == self._key(trainer, student, count):
            trainer.answers_per_prompt = count
            self._say(trainer, f"Resuming with --answers-per-prompt {count}, as this run began.")
        elif trainer.answers_per_prompt > 1:
            self._say(trainer, _announcement(len(trainer.train_dataset), trainer.answers_per_prompt, self.args))

    def _key(self, trainer: DraftTrainer, student: tuple[str, Any], answers_per_prompt: int) -> str:
        start, form = student
        prompts = [[(s.prompt, s.answer) for s in part] for part in (trainer.train_dataset, trainer.eval_dataset)]
        settings = {name: getattr(self.args, name) for name in _SHAPING} | dict(answers_per_prompt=answers_per_prompt)
        return digest(trainer._cache.target_key, start, prompts, list(settings.values()), form)

    def _train(self, trainer: DraftTrainer) -> None:
        try:
            trainer.train(resume_from_checkpoint=True)
        except Exception as error:
            # `Trainer` evaluates and then saves, and clears each flag as it finishes.
            if trainer.control.should_save and not trainer.control.should_evaluate:
                raise atomic.failure(self.output.training, error) from error
            raise

    def _race(self, trainer: DraftTrainer, drafts: list[Any]) -> tuple[list[Speed], int]:
        """The speed with each of `drafts`, and the number of prompts that it was taken on."""
        if not (timed := trainer.eval_dataset[: self.timed_prompts]):
            return [], 0
        settings = generation_settings(trainer.target, self.args)
        return race(trainer.target, drafts, timed, settings, self.draft_length), len(timed)

    @staticmethod
    def _say(trainer: DraftTrainer, text: str) -> None:
        if trainer.is_world_process_zero():
            print(text, file=sys.stderr)


@dataclass
class DraftJob(Job):
    layers: int | None
    lora_rank: int | None
    keep_adapter: bool
    keep_worse: bool
    trust_remote_code: bool

    def run(self, target: Any, draft: Any, tokenizer: Any) -> Report | None:
        """Neither model is changed."""
        before, student = self._starting_points(target, draft)
        trainer = self._trainer(student, target, tokenizer, peft_config=self._lora())
        self._claim(trainer, (fingerprint(before), self.lora_rank))
        self._train(trainer)
        if main := trainer.is_world_process_zero():
            self.output.stage(self._trained(trainer, before.dtype), tokenizer)
        trainer.accelerator.wait_for_everyone()

        # What is measured is what was saved, in the type it will be served in.
        saved = Checkpoint.find(self.output.staging, self.trust_remote_code)
        after = saved.load(device_map={"": before.device}, dtype=before.dtype)
        old, new = (trainer._held_out.measure(Scorer(model, decoder_start(target))) for model in (before, after))
        if not main:
            return None

        report = Report(old, new, speeds=[], timed_prompts=0, draft_length=self.draft_length)
        is_no_worse = mean(new) >= mean(old)  # not so for the NaN of a run that diverged
        if is_no_worse or self.keep_worse:
            report.speeds, report.timed_prompts = self._race(trainer, [None, before, after])
        else:
            del after  # its weights may be mapped from the files that are about to go
            self.output.stage(self._untrained(before), tokenizer)
            report.kept_start = True
        self.output.publish(model_card(before, target, self.args, str(report), adapter=self.keep_adapter))
        if not report.kept_start:  # else the checkpoints are the only copy of the training
            self.output.discard_training()
        return report

    def _starting_points(self, target: Any, draft: Any) -> tuple[Any, Any]:
        """The draft as it would be served today, and a copy to train."""
        original = target if draft is None else draft
        base = compat.base_model(original)
        if self.layers is None and base is original:
            return draft, copy.deepcopy(draft)
        if self.keep_adapter:
            raise ValueError("--keep-adapter needs a plain --draft, used whole, for the adapter to be loaded on")
        student = copy_layers(original, self.layers)
        before = narrowed(copy.deepcopy(student), base.dtype)
        return before.to(compat.input_device(base)), student

    def _lora(self) -> Any:
        if self.lora_rank is None:
            return None
        import peft

        return peft.LoraConfig(r=self.lora_rank, lora_alpha=2 * self.lora_rank, target_modules="all-linear")

    def _trained(self, trainer: DraftTrainer, dtype: torch.dtype) -> Any:
        model = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
        if self.keep_adapter:
            return model
        return narrowed(model if self.lora_rank is None else model.merge_and_unload(), dtype)

    def _untrained(self, before: Any) -> Any:
        """`before`, in the form that was asked for. A new LoRA adapter changes nothing."""
        if not self.keep_adapter:
            return before
        import peft

        return peft.get_peft_model(copy.deepcopy(before), self._lora())


def _announcement(prompts: int, answers: int, args: DraftTrainingArguments) -> str:
    how = f"samples {answers} answers" if args.temperature else f"gives 1 greedy and {answers - 1} sampled answers"
    return (
        f"With only {prompts} training prompts, the target {how} to each: at most "
        f"{prompts * answers * args.max_new_tokens:,} tokens, of a budget of {args.ANSWER_BUDGET:,}. "
        "Set --answers-per-prompt to change that."
    )


def narrowed(model: Any, dtype: torch.dtype) -> Any:
    """Unlike `model.to`, this leaves buffers such as rotary frequencies in float32, as loading does."""
    for weight in model.parameters():
        if weight.is_floating_point():
            weight.data = weight.data.to(dtype)
    return model
