"""The one route from a draft's name to a loaded draft."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers as tf

from ...drafters.heads.kinds import require_fit
from ...location import Location
from ...memory import memory_of
from ...notices import log
from ...sampling.private import PrivateDraws
from ..tokenizers import same_tokens
from .checkpoint import Checkpoint
from .heads import HeadCheckpoint, find_head


class TokenizerMismatch(ValueError):
    """Each front end adds its own way to allow the pair."""


@dataclass(frozen=True)
class SavedDraft:
    """A model, an adapter or a head that has been checked against its target."""

    name: str
    checkpoint: Checkpoint | HeadCheckpoint
    tokenizer: Any  # None if it shares the target's
    target_tokenizer: Any

    @classmethod
    def at(
        cls, location: Location, target: tf.PreTrainedConfig, target_tokenizer: Any, *, other_tokenizer: bool
    ) -> "SavedDraft":
        """A draft that is saved without a tokenizer is taken to share the target's, which is None if unknown."""
        if (head := find_head(location)) is not None:
            require_fit(head.skeleton("auto"), target)
            return cls(location.name, head, None, target_tokenizer)
        checkpoint = Checkpoint.at(location)
        tokenizer = checkpoint.tokenizer()
        if tokenizer is not None and target_tokenizer is not None:
            if same_tokens(target_tokenizer, tokenizer):
                tokenizer = None
            elif not other_tokenizer:
                names = f"the draft {location} and the target {target.name_or_path!r}"
                raise TokenizerMismatch(f"{names} have different tokenizers")
        return cls(location.name, checkpoint, tokenizer, target_tokenizer)

    def load(self, target: tf.PreTrainedModel, device: Any, dtype: torch.dtype | str) -> torch.nn.Module:
        """What it returns must not refer to `target`, which would then never be freed."""
        with PrivateDraws(0):  # setting up a model may draw, which would change the text that a seed gives
            draft = self.checkpoint.load(device_map={"": device}, dtype=dtype)
        if self.tokenizer is not None:
            memory_of(target).tokenizers[draft] = self.target_tokenizer, self.tokenizer
        log.info("draft %s: whole on %s", self.name, device)
        return draft
