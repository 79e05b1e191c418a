"""The settings of a distillation."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import transformers as tf

from ..config import is_count
from ..runners import compat
from .losses import LOSSES

ANSWERS = ("target", "given", "draft")
_COUNTS = ("max_prompt_length", "generation_batch_size", "per_device_train_batch_size", "gradient_accumulation_steps")
_MOST_ANSWERS = 16  # further ones mostly repeat the earlier
_FIXED_TEMPLATE_KWARGS = {"conversation", "tokenize", "add_generation_prompt", "continue_final_message"}


@dataclass
class DraftTrainingArguments(tf.TrainingArguments):
    """`TrainingArguments` with defaults that suit a draft, and these as well.

    Attributes:
        loss: "forward_kl", "reverse_kl", "total_variation" or "acceptance".
        temperature: The one you will serve at. 0 is greedy: greedy answers, with losses and overlap at 1.
        answers: Who writes the text to train on: the "target" once, the "draft" at each step, or "given" in the data.
        answers_per_prompt: How many answers the target samples for each training prompt. None, as in the command, is
            as many as fit `ANSWER_BUDGET` tokens, from 1 to 16. At temperature 0, all but one are sampled at 1.
        top_k: Target probabilities cached per token. 0 caches none, and runs the target at each step.
        max_new_tokens: The longest answer.
        max_prompt_length: Longer prompts are left out and counted.
        generation_batch_size: Prompts that the target answers at once.
        cache_dir: Where the target's answers are kept. None is `_answers` in `output_dir`.
        chat_template_kwargs: Those you will serve with, such as `{"enable_thinking": False}`. A template that
            writes the date keeps that of the first run; delete `_began.txt` in `output_dir` to take today's.
    """

    ANSWER_BUDGET: ClassVar[int] = 32_000

    loss: str = "forward_kl"
    temperature: float = 1.0
    answers: str = "target"
    answers_per_prompt: int | None = 1
    top_k: int = 64
    max_new_tokens: int = 128
    max_prompt_length: int = 1024
    generation_batch_size: int = 32
    cache_dir: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    learning_rate: float = 3e-4
    warmup_steps: float = 0.05
    logging_steps: float = 10
    save_strategy: str = "epoch"
    save_total_limit: int | None = 1
    eval_strategy: str | None = None  # None: at every checkpoint
    load_best_model_at_end: bool | None = None  # None: whenever checkpoints are evaluated
    metric_for_best_model: str | None = "overlap"
    dataloader_pin_memory: bool = False

    def __post_init__(self) -> None:
        self._check()
        if self.eval_strategy is None:
            self.eval_strategy = "epoch" if self.save_strategy == "best" else self.save_strategy
            if self.eval_strategy == "steps":
                self.eval_steps: float | None = self.eval_steps or self.save_steps
        if self.load_best_model_at_end is None:
            checkpoints_are_scored = self.save_strategy in (self.eval_strategy, "best")
            self.load_best_model_at_end = self.eval_strategy != "no" and checkpoints_are_scored
        if self.eval_strategy == "no":
            self.metric_for_best_model = None
        # Without it, processes launched on a CPU would each train alone.
        self.use_cpu: bool = self.use_cpu or not (torch.accelerator.is_available() or tf.utils.is_torch_xla_available())
        super().__post_init__()

    @property
    def n_gpu(self) -> int:
        """One device a process: `DataParallel` would hide the hidden states that the losses read."""
        return min(super().n_gpu, 1)

    def answers_to_each(self, prompts: int) -> int:
        """`answers_per_prompt`, or else as many as fit the budget even if every one is as long as it may be."""
        fitting = self.ANSWER_BUDGET // (prompts * self.max_new_tokens) if self.answers == "target" else 1
        return self.answers_per_prompt or min(max(fitting, 1), _MOST_ANSWERS)

    def _require_counts(self, **lowest: int) -> None:
        for name, least in lowest.items():
            if not is_count(value := getattr(self, name)) or value < least:
                raise ValueError(f"{name} must be an integer >= {least}, not {value!r}")

    def _check(self) -> None:
        for name, choices in (("loss", tuple(LOSSES)), ("answers", ANSWERS)):
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}")
        self._require_counts(top_k=0, max_new_tokens=1, **dict.fromkeys(_COUNTS, 1))
        if self.answers_per_prompt is not None:
            self._require_counts(answers_per_prompt=1)
        for name in ("temperature", "learning_rate"):
            if not isinstance(value := getattr(self, name), int | float) or not 0 <= value < math.inf:
                raise ValueError(f"{name} must be a number >= 0, not {value!r}")
        if not isinstance(self.chat_template_kwargs, dict | None):
            raise ValueError(f"chat_template_kwargs must be a dict, not {self.chat_template_kwargs!r}")
        if fixed := _FIXED_TEMPLATE_KWARGS.intersection(self.chat_template_kwargs or ()):
            raise ValueError(f"chat_template_kwargs cannot set {', '.join(sorted(fixed))}: a prompt ends as if served")
        if (self.answers_per_prompt or 1) > 1 and self.answers != "target":
            raise ValueError("answers_per_prompt above 1 needs answers that the target writes")


@dataclass
class HeadTrainingArguments(DraftTrainingArguments):
    """Has `DraftTrainer` train a new EAGLE-3 head. Some defaults differ from a draft's, and it has these as well.

    Attributes:
        unroll_steps: Steps trained from each token. All but the first read the head's own states.
        draft_vocab_size: How many of the target's likeliest tokens the head can guess.
        cache_states: Keep the target's hidden states in `cache_dir`. False runs the target at each step.
        bf16: None is True where the device has bfloat16 instructions.
    """

    ANSWER_BUDGET: ClassVar[int] = 128_000

    unroll_steps: int = 3
    draft_vocab_size: int = 4096
    cache_states: bool = True

    loss: str = "acceptance"
    answers_per_prompt: int | None = None
    learning_rate: float = 6e-4  # chosen on a target of width 960, whose head learnt far less at 3e-3
    adam_beta2: float = 0.99
    per_device_train_batch_size: int = 4
    logging_steps: float = 50
    save_strategy: str = "steps"
    save_steps: float = 1 / 8  # of the run
    bf16: bool | None = None
    ddp_find_unused_parameters: bool | None = False

    def __post_init__(self) -> None:
        if self.bf16 is None:
            on_cpu = self.use_cpu or not torch.accelerator.is_available()
            is_fast = compat.cpu_multiplies_bfloat16() if on_cpu else _gpu_multiplies_bfloat16()
            self.bf16 = is_fast and not self.fp16
        super().__post_init__()

    def _check(self) -> None:
        super()._check()
        self._require_counts(top_k=1, max_new_tokens=2, unroll_steps=1, draft_vocab_size=1)
        if self.answers == "draft":
            raise ValueError("a head cannot write answers of its own: answers must be target or given")
        if self.gradient_checkpointing:
            raise ValueError("a head is one layer, and has no gradient_checkpointing")


def _gpu_multiplies_bfloat16() -> bool:
    return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
