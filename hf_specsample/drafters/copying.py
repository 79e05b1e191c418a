"""What the drafters that copy from some text share."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from ..runners.texts import Text
from .base import Drafter
from .draft import Draft

Guess = tuple[int, float]  # a token, and the confidence in it


class CopyingDrafter(Drafter):
    """It works a row at a time, on the host. A subclass writes `_guesses`."""

    is_free = True

    def propose(self, draft: Draft) -> None:
        wanted = draft.wanted[:, draft.length :]
        tokens, confidence = np.zeros(wanted.shape, np.int64), np.zeros(wanted.shape, np.float32)
        drafted = draft.tokens.tolist() if draft.length else [[]] * len(wanted)
        for row, text in enumerate(draft.texts):
            guesses = self._guesses(text, drafted[row][len(text.tokens) - draft.starts[row] :])
            for column, (token, sureness) in zip(np.flatnonzero(wanted[row]), guesses, strict=False):
                if not 0 <= token < draft.vocab:  # such as an image's placeholder, which the target cannot write
                    break
                tokens[row, column], confidence[row, column] = token, sureness
        if confidence.any():
            length = np.flatnonzero(confidence.any(0))[-1] + 1
            draft.add(torch.from_numpy(tokens[:, :length]), torch.from_numpy(confidence[:, :length]))

    def continues(self) -> bool:
        return True

    def _guesses(self, text: Text, drafted: Sequence[int]) -> Iterator[Guess]:
        """What may follow `text` and the tokens `drafted` after it."""
        raise NotImplementedError
