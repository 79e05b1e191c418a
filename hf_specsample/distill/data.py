"""From a user's rows to samples: which are kept, and which are held out."""

import random
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from .. import notices
from ..prompts import Example
from ..prompts.example import require_whole_characters, templates_of
from ..prompts.messages import without_gaps
from ..prompts.records import to_example
from ..prompts.templated import mark_templated
from ..runners import compat
from .arguments import DraftTrainingArguments
from .samples import Sample

_HELD_OUT_ONE_IN = 10
_MOST_HELD_OUT = 64


@dataclass(frozen=True)
class Encoder:
    """Turns examples into samples, with the prompts as they are served."""

    tokenizer: Any
    template_kwargs: dict[str, Any]
    prompt_limit: int
    answer_limit: int
    encoder_decoder: bool

    def encode(self, examples: list[Example], *, with_answers: bool = False) -> list[Sample]:
        """Prompts over the limit are left out, never cut: a cut prompt is not one that will be served."""
        samples, too_long = [], []
        for example in mark_templated(examples, self.tokenizer, self.template_kwargs):
            prompt = example.encode(self.tokenizer, self.template_kwargs)
            if len(prompt) > self.prompt_limit:
                too_long.append(example.origin)
            else:
                answer = self._answer(example)[: self.answer_limit] if with_answers else ()
                samples.append(Sample(tuple(prompt), tuple(answer)))
        if too_long:
            share = f"{len(too_long)} of {len(examples)} prompts"
            report = f"{share} are longer than {self.prompt_limit} tokens (the first: {too_long[0]})"
            if not samples:
                raise ValueError(f"{report}. Raise max_prompt_length, or lower max_new_tokens if the context is full")
            notices.warn(f"{report} and are left out")
        return samples

    def _answer(self, example: Example) -> list[int]:
        text = example.answer_text(self.tokenizer, self.template_kwargs)
        if self.encoder_decoder:
            return list(self.tokenizer(text_target=text, verbose=False)["input_ids"])
        tokens = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        # The last token adds the position where the answer should end. It is never read, so any id would do.
        return [*tokens, self.tokenizer.eos_token_id or 0]


def split(
    train_rows: Any, eval_rows: Any, encoder: Encoder, args: DraftTrainingArguments
) -> tuple[list[Sample], list[Sample] | None]:
    """The samples to train on, and those held out."""
    _warn_of_unread_kwargs(encoder.tokenizer, args.chat_template_kwargs or {})
    examples = as_examples(train_rows, "train_dataset")
    if args.answers == "given":
        require_answers(examples)
    training = encoder.encode(examples, with_answers=args.answers == "given")
    if eval_rows is not None:
        held_out = encoder.encode(as_examples(eval_rows, "eval_dataset"))
    elif args.eval_strategy != "no":
        held_out = _hold_out(training, args.seed)
    else:
        return training, None
    return _without(training, held_out), held_out


def as_examples(rows: Iterable[Any], name: str) -> list[Example]:
    # A data frame would give the names of its columns as the prompts.
    if isinstance(rows, str | Mapping) or hasattr(rows, "columns") or not hasattr(rows, "__len__"):
        raise TypeError(f"{name} must be a list or a Dataset of prompts (one split), not {type(rows).__name__}")
    if hasattr(rows, "features"):  # a `Dataset`
        rows = map(without_gaps, rows)
    examples = [row if isinstance(row, Example) else to_example(row, f"{name}[{i}]") for i, row in enumerate(rows)]
    if not examples:
        raise ValueError(f"{name} is empty")
    return examples


def require_answers(examples: list[Example]) -> None:
    for example in examples:
        if example.answer is None:
            raise ValueError(
                f"{example.origin}: no token to supervise, as no answer is given. Add an assistant turn or an "
                "'answer' column, or let the target write the answers"
            )
        require_whole_characters(example.answer, example.origin)


def prompt_limit(args: DraftTrainingArguments, models: Iterable[Any]) -> int:
    """The longest prompt that leaves every model room for a whole answer."""
    limit = args.max_prompt_length
    for model in map(compat.base_model, models):
        if (context := compat.context_size(model)) is not None:
            if args.max_new_tokens >= context:
                raise ValueError(f"max_new_tokens={args.max_new_tokens} does not fit a context of {context} tokens")
            limit = min(limit, context - (0 if model.config.is_encoder_decoder else args.max_new_tokens))
    return limit


def _warn_of_unread_kwargs(tokenizer: Any, template_kwargs: Mapping[str, Any]) -> None:
    """A template ignores a misspelt argument, and the draft would learn from other prompts than those served."""
    template = templates_of(tokenizer, template_kwargs)
    if unread := [name for name in template_kwargs if name not in template and name != "chat_template"]:
        notices.warn(f"the target has no chat template that reads {', '.join(unread)}: check chat_template_kwargs")


def _hold_out(samples: list[Sample], seed: int) -> list[Sample]:
    prompts = sorted({sample.prompt for sample in samples})
    if len(prompts) < 2:
        raise ValueError("at least two different prompts are needed: one to train on and one to hold out")
    count = min(max(len(prompts) // _HELD_OUT_ONE_IN, 1), _MOST_HELD_OUT)
    return [Sample(prompt) for prompt in random.Random(seed).sample(prompts, count)]


def _without(samples: list[Sample], held_out: list[Sample]) -> list[Sample]:
    prompts = {sample.prompt for sample in held_out}
    if not (kept := [sample for sample in samples if sample.prompt not in prompts]):
        raise ValueError("every training prompt is also a held-out prompt, so none is left to train on")
    return kept
