"""The target's answers, probabilities and states on disk: files for each batch, named by all that shaped them."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor
from tqdm.auto import tqdm

from .. import atomic
from .arguments import DraftTrainingArguments
from .hashing import file_name, fingerprint, seed_from
from .samples import Sample, batched, cached_top
from .scoring import Scorer, top_probabilities
from .taps import states_of
from .writing import generation_settings, write

VERSION = "1"


class AnswerCache:
    """With `taps`, answers that carry probabilities also have the target's states cached, in a folder of their own."""

    def __init__(
        self, target: Scorer, args: DraftTrainingArguments, accelerator: Any, taps: tuple[int, ...] = ()
    ) -> None:
        self._target = target
        self._args = args
        self._accelerator = accelerator
        self._taps = taps
        self.folder = Path(args.cache_dir or Path(args.output_dir, "_answers")).expanduser()

    @functools.cached_property
    def target_key(self) -> str:
        return fingerprint(self._target.model)

    def complete(self, samples: list[Sample], top_k: int, label: str, *, sampled: bool = False) -> list[Sample]:
        """`samples` by length, with the target's answers where they have none, and its `top_k` probabilities."""
        settings = generation_settings(self._target.model, self._args, sampled=sampled)
        ordered = sorted(samples, key=lambda sample: (sample.length, sample.prompt, sample.answer))
        batches = list(enumerate(batched(ordered, self._args.generation_batch_size)))
        mine = batches[self._accelerator.process_index :: self._accelerator.num_processes]
        quiet = self._args.disable_tqdm or not self._accelerator.is_local_main_process
        with tqdm(mine, label, disable=quiet) as progress:
            done = {index: self._batch(index, batch, settings, top_k) for index, batch in progress}
        self._accelerator.wait_for_everyone()
        completed = []
        for index, batch in batches:
            completed += done.get(index) or self._batch(index, batch, settings, top_k)  # another's, from the disk
        return completed

    def _batch(self, index: int, samples: Sequence[Sample], settings: dict[str, Any], top_k: int) -> list[Sample]:
        # Its own seed makes a batch the same whichever process writes it, before or after an interruption.
        seed = seed_from(self._args.seed, index, [(sample.prompt, sample.answer) for sample in samples])
        path = self.folder / file_name(VERSION, self.target_key, settings, top_k, seed)
        taps = self._taps if top_k else ()
        if _is_whole(path):
            return self._with_states(_load_answers(path, samples), taps)
        if samples[0].answer:
            lengths = [len(sample.answer) for sample in samples]
            tokens, values = top_probabilities(self._target, samples, self._args.temperature, top_k)
            parts = zip(samples, tokens.cpu().split(lengths), values.cpu().split(lengths), strict=True)
            written = [Sample(sample.prompt, sample.answer, *top) for sample, *top in parts]
        else:
            vocab_size = self._target.vocab_size
            written = write(self._target, samples, settings, seed=seed, vocab_size=vocab_size, top_k=top_k, taps=taps)
        # The states go first: after a kill, a second pass would round them differently.
        written = self._with_states(written, taps)
        _save_answers(path, written)
        return written

    def _with_states(self, samples: list[Sample], taps: tuple[int, ...]) -> list[Sample]:
        """`samples`, with states that are read from the disk a sample at a time."""
        if not taps:
            return samples
        texts = [(sample.prompt, sample.answer) for sample in samples]
        path = self.folder / "states" / file_name(VERSION, self.target_key, taps, texts)
        prompts = [sample.prompt for sample in samples]
        # A prompt's states are stored once, under the first row that has it.
        names = [(f"prompt.{prompts.index(prompt)}", f"answer.{row}") for row, prompt in enumerate(prompts)]
        if not _is_whole(path):
            self._save_states(path, samples, names)
        readers = (functools.partial(_load_states, path, pair) for pair in names)
        return [dataclasses.replace(sample, states=reader) for sample, reader in zip(samples, readers, strict=True)]

    def _save_states(self, path: Path, samples: list[Sample], names: list[tuple[str, str]]) -> None:
        batches = batched(samples, self._args.per_device_train_batch_size)
        states = [row for batch in batches for row in states_of(batch, self._target, self._taps)]
        tensors = {}
        for sample, row, (prompt, answer) in zip(samples, states, names, strict=True):
            tensors[prompt], tensors[answer] = row[: len(sample.prompt)].clone(), row[len(sample.prompt) :].clone()
        _save(path, tensors)


def _load_states(path: Path, names: Sequence[str]) -> Tensor:
    with safetensors.safe_open(path, "pt") as file:
        return torch.cat([file.get_tensor(name) for name in names])


def _save_answers(path: Path, samples: list[Sample]) -> None:
    tensors = dict(
        lengths=torch.tensor([len(sample.answer) for sample in samples]),
        answers=torch.tensor([token for sample in samples for token in sample.answer], dtype=torch.int32),
    )
    if samples[0].top_tokens is not None:
        tokens, values = cached_top(samples)
        tensors |= dict(top_tokens=tokens.int(), top_log_probs=values)
    _save(path, tensors)


def _load_answers(path: Path, samples: Sequence[Sample]) -> list[Sample]:
    tensors = safetensors.torch.load_file(path)
    lengths = tensors["lengths"].tolist()
    columns = [tensors[name].split(lengths) for name in ("answers", "top_tokens", "top_log_probs") if name in tensors]
    rows = zip(samples, *columns, strict=True)
    return [Sample(sample.prompt, tuple(answer.tolist()), *top) for sample, answer, *top in rows]


def _save(path: Path, tensors: dict[str, Tensor]) -> None:
    atomic.make_folder(path.parent)
    atomic.write({path: safetensors.torch.save(tensors, metadata={"version": VERSION})})


def _is_whole(path: Path) -> bool:
    """Not for a file that is missing, damaged or of another version: it is then written afresh."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return (file.metadata() or {}).get("version") == VERSION
    except (OSError, safetensors.SafetensorError):
        return False
