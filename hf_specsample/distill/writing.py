"""Having a model answer a batch of prompts."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers as tf
from torch import Tensor

from .. import compat
from ..bench.timing import up_to_end
from ..plugin.entry import generate
from .arguments import DraftTrainingArguments
from .losses import likeliest, log_probs
from .samples import Sample
from .scoring import Scorer, decoder_start, frozen, padded

# Overlap is defined on a model's own distribution, so its saved preferences are switched off.
_PLAIN = dict.fromkeys(
    [
        "min_p",
        "top_h",
        "min_new_tokens",
        "max_length",
        "max_time",
        "forced_eos_token_id",
        "stop_strings",
        "guidance_scale",
        "penalty_alpha",
        "watermarking_config",
        "cache_implementation",
        "prompt_lookup_num_tokens",
        "assistant_early_exit",
    ]
) | dict(
    num_beams=1,
    num_return_sequences=1,
    min_length=0,
    repetition_penalty=1.0,
    no_repeat_ngram_size=0,
    use_cache=True,
    return_dict_in_generate=False,
)


def generation_settings(target: Any, args: DraftTrainingArguments) -> dict[str, Any]:
    stops = compat.base_model(target).generation_config.eos_token_id
    settings = _PLAIN | dict(
        max_new_tokens=args.max_new_tokens,
        do_sample=args.temperature > 0,
        eos_token_id=[stops] if isinstance(stops, int) else stops or None,
        pad_token_id=0,
    )
    if (start := decoder_start(target)) is not None:
        settings["decoder_start_token_id"] = start
    if args.temperature:
        settings |= dict(temperature=float(args.temperature), top_k=0, top_p=1.0, typical_p=1.0)
    return settings


def write(
    writer: Scorer, samples: Sequence[Sample], settings: dict[str, Any], *, seed: int, vocab_size: int, top_k: int = 0
) -> list[Sample]:
    """`samples` with answers in the first `vocab_size` tokens, and the writer's `top_k` probabilities along them."""
    encoder_decoder = "decoder_start_token_id" in settings
    ids, mask = padded([sample.prompt for sample in samples], left=not encoder_decoder)
    ids = writer.readable(ids)
    recorder = _Recorder(vocab_size, top_k, settings.get("temperature", 1.0))
    with frozen(writer.model):
        output = generate(
            writer.model,
            input_ids=ids,
            attention_mask=mask.to(ids.device),
            logits_processor=tf.LogitsProcessorList([recorder]),
            speculative_config=dict(draft_length=0, lookup=False, seed=seed),
            **settings,
        )
    rows = output[:, 1 if encoder_decoder else ids.shape[1] :].tolist()
    written = []
    for row, (sample, tokens) in enumerate(zip(samples, rows, strict=True)):
        answer = up_to_end(tokens, settings["eos_token_id"])
        written.append(Sample(sample.prompt, tuple(answer), *recorder.row(row, len(answer))))
    return written


class _Recorder(tf.LogitsProcessor):
    """Keeps the likeliest tokens of each step, which saves a second pass over the answers."""

    def __init__(self, vocab_size: int, top_k: int, temperature: float) -> None:
        self._vocab_size = vocab_size
        self._top_k = top_k
        self._temperature = temperature
        self._steps: list[tuple[Tensor, Tensor]] = []

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if scores.shape[-1] > self._vocab_size:
            beyond = torch.arange(scores.shape[-1], device=scores.device) >= self._vocab_size
            scores = scores.masked_fill(beyond, -torch.inf)
        if self._top_k:
            tokens, values = likeliest(log_probs(scores, self._temperature), self._top_k)
            self._steps.append((tokens.cpu(), values.cpu()))
        return scores

    def row(self, row: int, length: int) -> list[Tensor]:
        return [torch.stack([step[row] for step in part]) for part in zip(*self._steps[:length], strict=True)]
