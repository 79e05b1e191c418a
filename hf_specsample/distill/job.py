"""One distillation from end to end: train, save, reload, measure."""

import copy
from dataclasses import dataclass
from typing import Any

import torch

from .. import compat
from ..loading.checkpoints import Checkpoint
from ..prompts import Example
from .arguments import DraftTrainingArguments
from .cache import fingerprint
from .card import model_card
from .layers import copy_layers
from .output import Output
from .report import Report, race
from .scoring import Scorer, decoder_start
from .trainer import DraftTrainer
from .writing import digest, generation_settings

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
    args: DraftTrainingArguments
    output: Output
    examples: list[Example]
    held_out: list[Example] | None
    layers: int | None
    lora_rank: int | None
    keep_adapter: bool
    timed_prompts: int
    draft_length: int
    trust_remote_code: bool

    def run(self, target: Any, draft: Any, tokenizer: Any) -> Report | None:
        """Neither model is changed. Only the main process gets the report."""
        before, student = self._starting_points(target, draft)
        trainer = DraftTrainer(
            student,
            target=target,
            args=self.args,
            train_dataset=self.examples,
            eval_dataset=self.held_out,
            processing_class=tokenizer,
            peft_config=self._lora(),
        )
        main = trainer.is_world_process_zero()
        if main:
            self.output.claim(self._key(trainer, before))
        trainer.accelerator.wait_for_everyone()
        trainer.train(resume_from_checkpoint=True)
        if main:
            self._save(trainer, before.dtype)
        trainer.accelerator.wait_for_everyone()

        # What is measured is what was saved, in the type it will be served in.
        saved = Checkpoint.find(self.output.staging, self.trust_remote_code)
        after = saved.load(device_map={"": before.device}, dtype=before.dtype)
        totals = [trainer._held_out.measure(Scorer(model, decoder_start(target))) for model in (before, after)]
        if not main:
            return None
        timed, settings = trainer.eval_dataset[: self.timed_prompts], generation_settings(target, self.args)
        speeds = race(target, [None, before, after], timed, settings, self.draft_length) if timed else []
        report = Report(totals[0], totals[1], speeds, len(timed), self.draft_length)
        card = model_card(before, target, self.args, str(report), adapter=self.keep_adapter)
        (self.output.staging / "README.md").write_text(card, encoding="utf-8")
        self.output.publish()
        return report

    def _starting_points(self, target: Any, draft: Any) -> tuple[Any, Any]:
        """The draft as it would be served today, and a copy to train."""
        source = target if draft is None else draft
        if self.layers is None and compat.base_model(source) is source:
            return draft, copy.deepcopy(draft)
        if self.keep_adapter:
            raise ValueError("--keep-adapter needs a plain --draft, used whole, for the adapter to be loaded on")
        base, student = compat.base_model(source), copy_layers(source, self.layers)
        return _narrowed(copy.deepcopy(student), base.dtype).to(compat.input_device(base)), student

    def _lora(self) -> Any:
        if self.lora_rank is None:
            return None
        import peft

        return peft.LoraConfig(r=self.lora_rank, lora_alpha=2 * self.lora_rank, target_modules="all-linear")

    def _key(self, trainer: DraftTrainer, before: Any) -> str:
        prompts = [[(s.prompt, s.answer) for s in part] for part in (trainer.train_dataset, trainer.eval_dataset)]
        settings = [getattr(self.args, name) for name in _SHAPING]
        return digest(trainer._cache.target_key, fingerprint(before), prompts, settings, self.lora_rank)

    def _save(self, trainer: DraftTrainer, dtype: torch.dtype) -> None:
        model = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
        if not self.keep_adapter:
            model = _narrowed(model if self.lora_rank is None else model.merge_and_unload(), dtype)
        model.save_pretrained(self.output.staging)
        trainer.processing_class.save_pretrained(self.output.staging)


def _narrowed(model: Any, dtype: torch.dtype) -> Any:
    """Unlike `model.to`, this leaves buffers such as rotary frequencies in float32, as loading does."""
    for weight in model.parameters():
        if weight.is_floating_point():
            weight.data = weight.data.to(dtype)
    return model
