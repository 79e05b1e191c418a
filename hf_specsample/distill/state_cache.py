"""The target's hidden states on disk, a file for each batch of answers. They are read a sample at a time."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from .. import atomic
from .hashing import file_name
from .samples import Sample, batched
from .scoring import Scorer
from .taps import read_states

VERSION = "1"


@dataclasses.dataclass(frozen=True)
class StateCache:
    folder: Path
    target: Scorer
    target_key: str
    taps: tuple[int, ...]
    batch_size: int  # of the passes for answers that came without their states

    def complete(self, samples: Sequence[Sample]) -> list[Sample]:
        """`samples`, with states that are read from the disk."""
        texts = [(sample.prompt, sample.answer) for sample in samples]
        path = self.folder / file_name(VERSION, self.target_key, self.taps, texts)
        prompts = [sample.prompt for sample in samples]
        # A prompt's states are stored once, under the first row that has it.
        names = [(f"prompt.{prompts.index(prompt)}", f"answer.{row}") for row, prompt in enumerate(prompts)]
        if not _is_whole(path):
            self._save(path, samples, names)
        readers = (functools.partial(_load, path, pair) for pair in names)
        return [dataclasses.replace(sample, states=reader) for sample, reader in zip(samples, readers, strict=True)]

    def _save(self, path: Path, samples: Sequence[Sample], names: list[tuple[str, str]]) -> None:
        states = [
            row for batch in batched(samples, self.batch_size) for row in states_of(batch, self.target, self.taps)
        ]
        tensors = {}
        for sample, row, (prompt, answer) in zip(samples, states, names, strict=True):
            tensors[prompt], tensors[answer] = row[: len(sample.prompt)].clone(), row[len(sample.prompt) :].clone()
        atomic.make_folder(self.folder)
        atomic.write({path: safetensors.torch.save(tensors, metadata={"version": VERSION})})


def states_of(samples: Sequence[Sample], target: Scorer, taps: Sequence[int]) -> list[Tensor]:
    """Those that the samples bring, or else from a pass of the target."""
    brought = [sample.states() for sample in samples if sample.states is not None]
    return brought if len(brought) == len(samples) else read_states(target, samples, taps)


def _is_whole(path: Path) -> bool:
    """Not for a file that is missing, damaged or of another version: it is then written afresh."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return (file.metadata() or {}).get("version") == VERSION
    except (OSError, safetensors.SafetensorError):
        return False


def _load(path: Path, names: Sequence[str]) -> Tensor:
    with safetensors.safe_open(path, "pt") as file:
        return torch.cat([file.get_tensor(name) for name in names])
