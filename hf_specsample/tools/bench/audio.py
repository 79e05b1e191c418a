"""Audio files as the prompts of a Whisper model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ... import notices
from ...runners import compat
from .workload import Batch

_SUFFIXES = {".wav", ".flac", ".mp3", ".ogg", ".opus", ".aif", ".aiff"}


def find_files(names: Sequence[str]) -> list[Path]:
    """A folder means the audio files in it."""
    files: list[Path] = []
    for path in (Path(name).expanduser() for name in names):
        if not path.exists():
            raise ValueError(f"{path}: no such file")
        found = sorted(filter(_is_audio, path.iterdir())) if path.is_dir() else [path]
        if not found:
            raise ValueError(f"{path}: no file in it ends in {', '.join(sorted(_SUFFIXES))}")
        files += found
    return files


def read_clip(path: Path, extractor: Any) -> np.ndarray:
    """In mono, at the rate of Whisper's feature `extractor`, and no longer than its window."""
    try:
        import soundfile
        import soxr
    except ImportError as error:
        raise ImportError("--audio needs the `audio` extra: pip install soundfile soxr") from error
    try:
        with soundfile.SoundFile(path) as file:
            window = extractor.chunk_length * file.samplerate
            samples = file.read(window, dtype="float32", always_2d=True)  # [frames, channels]
    except soundfile.LibsndfileError as error:
        raise ValueError(f"{path}: cannot read it as WAV, FLAC, MP3, Ogg or AIFF: {error.error_string}") from None
    if not len(samples):
        raise ValueError(f"{path}: there is no sound in it")
    if file.frames > window:
        notices.warn(f"{path}: only its first {extractor.chunk_length} seconds are used")
    return soxr.resample(samples.mean(1), file.samplerate, extractor.sampling_rate)


def make_batches(clips: Sequence[np.ndarray], size: int, target: Any, extractor: Any) -> list[Batch]:
    """Whole batches only, as for text."""
    device = compat.input_device(compat.base_model(target))
    options = dict(sampling_rate=extractor.sampling_rate, return_attention_mask=True, return_tensors="pt")
    batches: list[Batch] = []
    for start in range(0, len(clips) - size + 1, size):
        inputs = extractor(list(clips[start : start + size]), **options).to(device, target.dtype)
        # Whisper then decodes once, and returns its prompt and its end of text as other models do.
        batches.append(Batch(f"{len(batches) + 1} audio", dict(inputs, force_unique_generate_call=True)))
    return batches


def _is_audio(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and not path.name.startswith(".")  # macOS leaves ._ files beside them
