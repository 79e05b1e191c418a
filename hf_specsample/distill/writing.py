"""Having a model answer a batch of prompts."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
import transformers as tf
from torch import Tensor

from ..plugin.entry import generate
from ..runners import caches, compat
from ..tools.bench.timing import up_to_end
from .arguments import DraftTrainingArguments
from .losses import likeliest, log_probs
from .samples import Sample
from .scoring import Scorer, decoder_start, frozen, padded
from .taps import tapping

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


def generation_settings(target: Any, args: DraftTrainingArguments, *, sampled: bool = False) -> dict[str, Any]:
    """`sampled` turns greedy answers into samples at temperature 1, where their losses are taken."""
    temperature = args.temperature or float(sampled)
    stops = compat.base_model(target).generation_config.eos_token_id
    settings = _PLAIN | dict(
        max_new_tokens=args.max_new_tokens,
        do_sample=temperature > 0,
        eos_token_id=[stops] if isinstance(stops, int) else stops or None,
        pad_token_id=0,
    )
    if (start := decoder_start(target)) is not None:
        settings["decoder_start_token_id"] = start
    if temperature:
        settings |= dict(temperature=float(temperature), top_k=0, top_p=1.0, typical_p=1.0)
    return settings


def write(
    writer: Scorer,
    samples: Sequence[Sample],
    settings: dict[str, Any],
    *,
    seed: int,
    vocab_size: int,
    top_k: int = 0,
    taps: Sequence[int] = (),
) -> list[Sample]:
    """`samples` with answers in the first `vocab_size` tokens, and the writer's `top_k` probabilities along them.

    With `taps` they bring the writer's states too, which saves a second pass over the answers.
    """
    encoder_decoder = "decoder_start_token_id" in settings
    ids, mask = padded([sample.prompt for sample in samples], left=not encoder_decoder)
    ids = writer.readable(ids)
    mask = mask.to(ids.device)
    recorder = _Recorder(vocab_size, top_k, settings.get("temperature", 1.0))
    settings = settings | dict(speculative_config=dict(draft_length=0, lookup=False, seed=seed))
    with frozen(writer.model):
        shared, read = ({}, []) if encoder_decoder else _read_repeats_once(writer.model, ids, mask, settings, taps)
        with tapping(compat.base_model(writer.model), taps) as passes:
            processors = tf.LogitsProcessorList([recorder])
            output = generate(
                writer.model, input_ids=ids, attention_mask=mask, logits_processor=processors, **shared, **settings
            )
    rows = output[:, 1 if encoder_decoder else ids.shape[1] :].tolist()
    written = []
    for row, (sample, tokens) in enumerate(zip(samples, rows, strict=True)):
        answer = up_to_end(tokens, settings["eos_token_id"])
        written.append(Sample(sample.prompt, tuple(answer), *recorder.row(row, len(answer))))
    # A model that keeps no cache, or learnt a prompt, reads other columns than these. Its states are taken later.
    if sum(states.shape[1] for states in read + passes) != output.shape[1] - 1 or not taps:
        return written
    return _with_states(written, torch.cat(read + passes, 1), ids.shape[1])


def _read_repeats_once(
    model: Any, ids: Tensor, mask: Tensor, settings: dict[str, Any], taps: Sequence[int]
) -> tuple[dict[str, Any], list[Tensor]]:
    """Where rows repeat a prompt: a KV cache of all but the last column for `generate`, and those columns' states."""
    distinct, rows = torch.stack([ids, mask], 1).cpu().unique(dim=0, return_inverse=True)
    if len(distinct) == len(ids) or mask.sum(1).min() < 2 or not _has_plain_rows(model):
        return {}, []
    distinct = distinct[..., :-1].to(ids.device)
    settings = settings | dict(max_new_tokens=1, return_dict_in_generate=True)
    with tapping(compat.base_model(model), taps) as passes:
        output = generate(model, input_ids=distinct[:, 0], attention_mask=distinct[:, 1], **settings)
    if not caches.is_plain(cache := output.get(compat.CACHE_KEYWORD)):
        return {}, []
    cache.reorder_cache(rows)
    return {compat.CACHE_KEYWORD: cache}, [states[rows] for states in passes]


def _has_plain_rows(model: Any) -> bool:
    """A multimodal model may keep positions of its own for each row, beside the cache."""
    config = compat.base_model(model).config
    return config.get_text_config() is config and not compat.learns_prompts(model)


def _with_states(samples: list[Sample], states: Tensor, prompt_columns: int) -> list[Sample]:
    spans = (row[prompt_columns - len(sample.prompt) :] for row, sample in zip(states, samples, strict=True))
    return [
        dataclasses.replace(sample, states=span[: sample.length - 1].clone)
        for sample, span in zip(samples, spans, strict=True)
    ]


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

    def row(self, row: int, length: int) -> list[Any]:
        return [torch.stack([step[row] for step in part]) for part in zip(*self._steps[:length], strict=True)]
