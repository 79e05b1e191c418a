"""The trainer: transformers' own, with a target in place of labels."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers as tf
from torch import Tensor

from .. import atomic
from ..drafters.heads import eagle3_layouts
from ..drafters.heads.eagle3_network import Eagle3Head
from ..runners import compat
from . import data
from .arguments import DraftTrainingArguments, HeadTrainingArguments
from .cache import AnswerCache
from .card import model_card
from .dates import StoppedClock
from .evaluation import HeldOut, mean
from .hashing import seed_from
from .head.start import new_head, set_first_weights
from .head.student import HeadScorer, after_first_token
from .losses import LOSSES
from .resuming import checkpoint_fault, last_checkpoint
from .samples import Sample, SimilarLengths
from .scoring import Scorer, cached_reference, compare, decoder_start, frozen, live_reference
from .writing import generation_settings, write


class DraftTrainer(tf.Trainer):
    """Trains `model`, in place, to predict what `target` predicts.

    Args:
        model: The draft. It shares the target's tokenizer. 16-bit weights are widened to float32 for training.
            With `HeadTrainingArguments`, leave it out: a new EAGLE-3 head is trained, and is `trainer.head`.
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
        model: tf.PreTrainedModel | None = None,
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
        _check(model, target, args, peft_config, kwargs)
        start = decoder_start(target)
        self.target = target
        self._target = Scorer(target, start)
        self._clock = StoppedClock(Path(args.output_dir), processing_class, args.chat_template_kwargs or {})
        self._encoder = data.Encoder(
            self._clock.tokenizer,
            self._clock.template_kwargs,
            prompt_limit=data.prompt_limit(args, [target] if model is None else [model, target]),
            answer_limit=args.max_new_tokens,
            encoder_decoder=start is not None,
        )
        training, held_out = data.split(train_dataset, eval_dataset, self._encoder, args)

        self.head: Eagle3Head | None = None
        self._draft: Any
        given = dict(args=args, train_dataset=training, eval_dataset=held_out, processing_class=processing_class)
        if model is None:
            self.head = new_head(self._target, args)
            self._draft = HeadScorer(self.head, self._target)
            super().__init__(model=self._draft.model, **given, **kwargs)
        else:
            model = _trainable(model, peft_config, args)
            use_cache = getattr(model.config, "use_cache", True)
            super().__init__(model=model, **given, **kwargs)
            model.config.use_cache = use_cache  # Trainer switches it off, and the saved draft would stay so
            self._draft = Scorer(model, start)
        self.model_accepts_loss_kwargs = True  # `compute_loss` divides by the tokens of the whole step itself
        self._cached_taps = self._draft.taps if self.head and args.cache_states else ()
        self._cache = AnswerCache(self._target, args, self.accelerator, self._cached_taps)
        self._head_samples: list[Sample] = []
        self.answers_per_prompt = args.answers_to_each(len(training))

    def train(self, resume_from_checkpoint: str | bool | None = None, **kwargs: Any) -> Any:
        """As `Trainer.train`, but True resumes from the last whole checkpoint, or from the start if there is none."""
        if resume_from_checkpoint is True:
            folder = Path(self.args.output_dir)
            resume_from_checkpoint = last_checkpoint(folder, with_optimiser=not self.args.save_only_model)
        elif resume_from_checkpoint and (fault := checkpoint_fault(Path(resume_from_checkpoint))):
            raise ValueError(f"cannot resume from {resume_from_checkpoint}: {fault}")
        if self.args.should_save:
            self._clock.save()
        self._start_head()
        return super().train(resume_from_checkpoint, **kwargs)

    def get_train_dataloader(self) -> torch.utils.data.DataLoader:
        self._start_head()
        samples: Any = self._head_samples or self._training_samples()  # a list serves as a data set
        args = self.args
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
        if self.head:
            values = self._draft.losses(inputs["samples"], model, self.args, self.accelerator.autocast)
        else:
            values = self._losses(inputs["samples"], model)
        loss: Tensor = values.mean() if num_items_in_batch is None else values.sum() / num_items_in_batch
        return (loss, values) if return_outputs else loss

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: list[str] | None = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """`eval_overlap` and `eval_loss`, per token of the target's answers and over the whole vocabulary."""
        self._start_head()
        if eval_dataset is None or eval_dataset is self.eval_dataset:
            held_out = self._held_out
        else:
            held_out = self._answered(self._encoder.encode(data.as_examples(eval_dataset, "eval_dataset")))
        totals = held_out.measure(self._draft)
        metrics = {f"{metric_key_prefix}_{name}": mean(totals, name) for name in ("overlap", "loss")}
        self.log(metrics)
        self.control: Any = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("DraftTrainer has no predict: measure the draft with evaluate, and use it in generate")

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """A head is saved in the speculators layout, as is each of its checkpoints."""
        if not self.head:
            return super().save_model(output_dir, *args, **kwargs)
        if not self._head_samples:
            raise ValueError("the head has no weights to save yet: call train()")
        if self.args.should_save:
            base = compat.base_model(self.target)  # speculators reads it too, so a local one is named by its path
            files = eagle3_layouts.files(self.head, base.name_or_path or None, [type(base).__name__])
            atomic.make_folder(folder := Path(output_dir or self.args.output_dir))
            atomic.write({folder / name: content for name, content in files.items()})
            if output_dir is None:
                self.create_model_card()

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        if self.is_world_process_zero():
            results = f"Overlap, the chance that a drafted token is accepted: {self._overlap()}."
            card = model_card(self, results, adapter=compat.base_model(self.model) is not self.model)
            atomic.write({Path(self.args.output_dir, "README.md"): card.encode()})

    def _start_head(self) -> None:
        """A head's vocabulary and first weights come from the answers, so they wait until it is first used."""
        if self.head and not self._head_samples:
            samples = after_first_token(self._training_samples())
            set_first_weights(self.head, self._target, samples, self.args.seed)
            self._head_samples = samples

    def _losses(self, samples: list[Sample], wrapper: Any) -> Tensor:
        temperature, vocab_size = self.args.temperature, self._target.vocab_size
        if samples[0].top_tokens is not None:
            reference = cached_reference(samples)
        else:
            with frozen(self.target):
                reference = live_reference(self._target, self._target.hidden(samples), temperature)
        with self.accelerator.autocast():
            measures, hidden = [LOSSES[self.args.loss]], self._draft.hidden(samples, wrapper)
            logits = self._draft.logits
            return compare(measures, logits, hidden, reference, vocab_size=vocab_size, temperature=temperature)[0]

    def _training_samples(self) -> list[Sample]:
        args, prompts, count = self.args, self.train_dataset, self.answers_per_prompt
        if args.answers == "draft" or (args.answers == "given" and not args.top_k):
            return prompts
        label = "Target, training prompts"
        if args.temperature or count == 1:
            return self._cache.complete(prompts * count, args.top_k, label)
        greedy = self._cache.complete(prompts, args.top_k, label)  # a prompt has only one such answer
        return greedy + self._cache.complete(prompts * (count - 1), args.top_k, f"{label}, sampled", sampled=True)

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
        top_k = self.args.top_k if self._cached_taps else 0  # states are cached along with probabilities
        answered = self._cache.complete(samples, top_k, "Target, held-out prompts")
        if self.head:
            answered = after_first_token(answered)
        return HeldOut(answered, self._target, self.args, self.accelerator)


def _as_batch(samples: list[Sample]) -> dict[str, list[Sample]]:
    return {"samples": samples}  # each model pads for itself


def _check(model: Any, target: Any, args: Any, peft_config: Any, kwargs: dict[str, Any]) -> None:
    if not isinstance(args, DraftTrainingArguments):
        raise TypeError(f"args must be DraftTrainingArguments, not {type(args).__name__}")
    _require_generator("target", target)
    if unused := kwargs.keys() & {"data_collator", "compute_loss_func", "compute_metrics", "model_init"}:
        raise TypeError(f"DraftTrainer has no use for {', '.join(sorted(unused))}")
    if args.fsdp or args.deepspeed:
        raise ValueError("a draft is trained whole in each process: FSDP and DeepSpeed are not supported")
    if not isinstance(args, HeadTrainingArguments):
        _check_draft(model, target)
    elif model is not None or peft_config is not None:
        raise TypeError("HeadTrainingArguments trains a new head, and all of it: leave out model and peft_config")
    elif target.config.is_encoder_decoder:
        raise ValueError(f"a head needs a decoder-only target, which {type(compat.base_model(target)).__name__} is not")


def _check_draft(model: Any, target: Any) -> None:
    if model is None:
        raise TypeError("pass a draft as model, or HeadTrainingArguments as args to train a new head")
    _require_generator("model", model)
    if model.config.is_encoder_decoder != target.config.is_encoder_decoder:
        raise ValueError("the draft and the target must both be decoder-only, or both encoder-decoder")
    if set(model.parameters()) & set(target.parameters()):
        raise ValueError("the draft shares weights with the target, which training would change: pass a copy")
    if any(weight.is_meta for weight in model.parameters()):
        raise ValueError("the draft is offloaded, and cannot be trained so: load it on one device")


def _require_generator(name: str, value: Any) -> None:
    if not isinstance(compat.base_model(value), tf.GenerationMixin):
        raise TypeError(f"{name} must be a loaded transformers model that can generate, not {type(value).__name__}")


def _trainable(model: Any, peft_config: Any, args: DraftTrainingArguments) -> Any:
    # Small updates round away in 16 bits. Frozen weights under an adapter may stay so, except on a CPU: it is slow.
    if (peft_config is None or args.use_cpu) and not getattr(model, "is_quantized", False):
        model.float()
    if peft_config is not None:
        import peft

        tf.set_seed(args.seed)  # the adapter starts from random weights
        model = peft.get_peft_model(model, peft_config)
    if not any(weight.requires_grad for weight in model.parameters()):
        raise ValueError("the draft has no trainable weights: call draft.requires_grad_(), or pass peft_config")
    return model
