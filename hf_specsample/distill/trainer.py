"""The trainer: transformers' own, with a target in place of labels."""

import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers as tf
from torch import Tensor

from .. import atomic, compat
from . import data
from .arguments import DraftTrainingArguments
from .cache import AnswerCache
from .card import model_card
from .evaluation import HeldOut, mean
from .hashing import seed_from
from .losses import LOSSES
from .samples import Sample, SimilarLengths
from .scoring import Scorer, cached_reference, compare, decoder_start, frozen, live_reference
from .writing import generation_settings, write


class DraftTrainer(tf.Trainer):
    """Trains `model`, in place, to predict what `target` predicts.

    Args:
        model: The draft. It shares the target's tokenizer. 16-bit weights are widened to float32 for training.
        target: Left unchanged and where it is. It may be a PEFT model or offloaded.
        args: The settings.
        train_dataset: A list or `Dataset` of prompts: strings, conversations, or rows with a `prompt`, `text`,
            `messages` or `conversations` column.
        eval_dataset: The same, never trained on. None holds out a tenth of the prompts, 64 at most.
        processing_class: The target's tokenizer.
        peft_config: Train this adapter rather than all the weights. `trainer.model` is then the PEFT model.
        **kwargs: Passed to `Trainer`, such as `callbacks` or `optimizers`.
    """

    def __init__(
        self,
        model: tf.PreTrainedModel,
        *,
        target: torch.nn.Module,
        args: DraftTrainingArguments | None = None,
        train_dataset: Any,
        eval_dataset: Any = None,
        processing_class: tf.PreTrainedTokenizerBase,
        peft_config: Any = None,
        **kwargs: Any,
    ) -> None:
        args = DraftTrainingArguments() if args is None else args
        _check(model, target, args, kwargs)
        start = decoder_start(target)
        self.target = target
        self._target = Scorer(target, start)
        self._prompt_limit = data.prompt_limit(args, [model, target])
        training, held_out = data.split(
            train_dataset,
            eval_dataset,
            processing_class,
            args,
            limit=self._prompt_limit,
            encoder_decoder=start is not None,
        )

        model = _trainable(model, peft_config, args)
        use_cache = getattr(model.config, "use_cache", True)
        super().__init__(
            model=model,
            args=args,
            train_dataset=training,
            eval_dataset=held_out,
            processing_class=processing_class,
            **kwargs,
        )
        model.config.use_cache = use_cache  # Trainer switches it off, and the saved draft would stay so
        self.model_accepts_loss_kwargs = True  # `compute_loss` divides by the tokens of the whole step itself
        self._draft = Scorer(model, start)
        self._cache = AnswerCache(self._target, args, self.accelerator)

    def train(self, resume_from_checkpoint: str | bool | None = None, **kwargs: Any) -> Any:
        """As `Trainer.train`, but True resumes from the last whole checkpoint, or from the start if there is none."""
        if resume_from_checkpoint is True:
            resume_from_checkpoint = last_checkpoint(Path(self.args.output_dir))
        return super().train(resume_from_checkpoint, **kwargs)

    def get_train_dataloader(self) -> torch.utils.data.DataLoader:
        args, samples = self.args, self.train_dataset
        if args.answers == "target" or (args.answers == "given" and args.top_k):
            samples = self._cache.complete(samples * args.answers_per_prompt, args.top_k, "Target, training prompts")
        size = args.per_device_train_batch_size
        order = SimilarLengths(samples, size, args.seed, epoch=lambda: int(self.state.epoch or 0))
        loader = torch.utils.data.DataLoader(
            samples, size, sampler=order, collate_fn=_as_batch, drop_last=args.dataloader_drop_last
        )
        return self.accelerator.prepare(loader)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        """One step's batches, and its supervised tokens per process."""
        batches, _ = super().get_batch_samples(epoch_iterator, num_batches, device)
        if self.args.answers == "draft":
            settings = generation_settings(self.target, self.args)
            for index, batch in enumerate(batches):
                seed = seed_from(self.args.seed, self.state.global_step, self.args.process_index, index)
                batch["samples"] = write(
                    self._draft, batch["samples"], settings, seed=seed, vocab_size=self._target.vocab_size
                )
        tokens = sum(len(sample.answer) for batch in batches for sample in batch["samples"])
        return batches, self.accelerator.reduce(torch.tensor(float(tokens), device=device), "mean")

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        samples, temperature = inputs["samples"], self.args.temperature
        if samples[0].top_tokens is not None:
            reference = cached_reference(samples)
        else:
            with frozen(self.target):
                reference = live_reference(self._target, self._target.hidden(samples), temperature)
        with self.accelerator.autocast():
            hidden = self._draft.hidden(samples, model)
            measures = [LOSSES[self.args.loss]]
            values = compare(
                measures, self._draft, hidden, reference, vocab_size=self._target.vocab_size, temperature=temperature
            )
        loss: Tensor = values.mean() if num_items_in_batch is None else values.sum() / num_items_in_batch
        return (loss, values[0]) if return_outputs else loss

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: list[str] | None = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """`eval_overlap` and `eval_loss`, per token of the target's answers and over the whole vocabulary."""
        if eval_dataset is None:
            held_out = self._held_out
        else:
            examples = data.as_examples(eval_dataset, "eval_dataset")
            held_out = self._answered(data.encode(examples, self.processing_class, self.args, self._prompt_limit))
        totals = held_out.measure(self._draft)
        metrics = {f"{metric_key_prefix}_{name}": mean(totals, name) for name in ("overlap", "loss")}
        self.log(metrics)
        self.control: Any = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        if self.is_world_process_zero():
            results = f"Overlap, the chance that a drafted token is accepted: {self._overlap()}."
            adapter = compat.base_model(self.model) is not self.model
            card = model_card(self.model, self.target, self.args, results, adapter=adapter)
            atomic.write({Path(self.args.output_dir, "README.md"): card.encode()})

    def _overlap(self) -> str:
        logged = {entry["step"]: entry["eval_overlap"] for entry in self.state.log_history if "eval_overlap" in entry}
        step = self.state.best_global_step if self.args.load_best_model_at_end else self.state.global_step
        return f"{logged[step]:.3f}" if step in logged else "not measured"

    @functools.cached_property
    def _held_out(self) -> HeldOut:
        if self.eval_dataset is None:
            raise ValueError("there is nothing to evaluate on: pass eval_dataset")
        return self._answered(self.eval_dataset)

    def _answered(self, samples: list[Sample]) -> HeldOut:
        answered = self._cache.complete(samples, 0, "Target, held-out prompts")
        return HeldOut(answered, self._target, self.args, self.accelerator)


def last_checkpoint(folder: Path) -> str | None:
    """The state file is written last, so a checkpoint without a whole one was interrupted."""
    whole = []
    for path in folder.glob("checkpoint-*/trainer_state.json"):
        try:
            whole.append((json.loads(path.read_bytes())["global_step"], str(path.parent)))
        except ValueError:
            continue
    return max(whole)[1] if whole else None


def _as_batch(samples: list[Sample]) -> dict[str, list[Sample]]:
    return {"samples": samples}  # each model pads for itself


def _check(model: Any, target: Any, args: Any, kwargs: dict[str, Any]) -> None:
    if not isinstance(args, DraftTrainingArguments):
        raise TypeError(f"args must be DraftTrainingArguments, not {type(args).__name__}")
    for name, value in (("model", model), ("target", target)):
        if not isinstance(compat.base_model(value), tf.GenerationMixin):
            raise TypeError(f"{name} must be a loaded transformers model that can generate, not {type(value).__name__}")
    if unused := kwargs.keys() & {"data_collator", "compute_loss_func", "compute_metrics", "model_init"}:
        raise TypeError(f"DraftTrainer has no use for {', '.join(sorted(unused))}")
    if model.config.is_encoder_decoder != target.config.is_encoder_decoder:
        raise ValueError("the draft and the target must both be decoder-only, or both encoder-decoder")
    if set(model.parameters()) & set(target.parameters()):
        raise ValueError("the draft shares weights with the target, which training would change: pass a copy")
    if any(weight.is_meta for weight in model.parameters()):
        raise ValueError("the draft is offloaded, and cannot be trained so: load it on one device")
    if args.fsdp or args.deepspeed:
        raise ValueError("a draft is trained whole in each process: FSDP and DeepSpeed are not supported")


def _trainable(model: Any, peft_config: Any, args: DraftTrainingArguments) -> Any:
    # Small updates round away in 16 bits. Frozen weights under an adapter may stay so, except on a CPU: it is slow.
    if (peft_config is None or args.use_cpu) and not getattr(model, "is_quantized", False):
        model.float()
    if peft_config is not None:
        try:
            import peft
        except ImportError:
            raise ImportError("LoRA needs the `train` extra: pip install peft") from None
        tf.set_seed(args.seed)  # the adapter starts from random weights
        model = peft.get_peft_model(model, peft_config)
    if not any(weight.requires_grad for weight in model.parameters()):
        raise ValueError("the draft has no trainable weights: call draft.requires_grad_(), or pass peft_config")
    return model
