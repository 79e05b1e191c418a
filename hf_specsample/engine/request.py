"""One speculative call's own arguments and results, which stock `generate` does not carry."""

from dataclasses import dataclass, field
from typing import Any

import torch

from ..config import SpeculativeConfig
from ..notices import warn_once
from ..stats import SpeculativeStats


@dataclass
class Request:
    target: torch.nn.Module
    config: SpeculativeConfig
    draft: torch.nn.Module | None = None
    early_exit: int | None = None
    tokenizers: tuple[Any, Any] | None = None  # the target's and the draft's, if they differ
    predicted: list[list[int]] | None = None  # for each prompt
    prompt: Any = None  # the main input and the other arguments, as the caller gave them
    arguments: dict[str, Any] = field(default_factory=dict)
    main_input: torch.Tensor | None = None  # as `generate` has prepared it, with a row for each prompt
    stats: SpeculativeStats = field(default_factory=SpeculativeStats)
    _generator: torch.Generator | None = None

    @property
    def streamer(self) -> Any:
        return self.arguments.get("streamer")

    def generator(self, device: torch.device) -> torch.Generator | None:
        """One for the whole call, which for Whisper decodes many times."""
        if self._generator is None and self.config.seed is not None:
            self._generator = torch.Generator(device).manual_seed(self.config.seed)
        return self._generator

    def predictions(self, prompts: int, copies: int = 1) -> list[list[int]] | None:
        """For each row, where each of so many `prompts` has as many `copies`."""
        if self.predicted is None:
            return None
        if len(self.predicted) == prompts:
            return [predicted for predicted in self.predicted for _ in range(copies)]
        if len(self.predicted) == prompts * copies:
            return self.predicted
        if self.stats.rounds:  # Whisper goes on with those rows that have audio left
            return None
        raise ValueError(f"predicted_ids needs a sequence for each of the {prompts} prompts, not {len(self.predicted)}")

    def leave_out(self, drafter: str, reason: str) -> None:
        """For a drafter that nobody asked for."""
        self.stats.unused[drafter] = reason

    def fall_back(self, reason: str) -> None:
        self.stats.fallback = self.stats.fallback or reason
        warn_once(self.target, f"hf_specsample is not speculating as asked: {reason}.")
