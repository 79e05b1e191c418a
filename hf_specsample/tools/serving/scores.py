"""Logits processors for OpenAI's fields. Each is for one reply, and sees each of its columns once."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

_UNLIKELY = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks

Logprob = dict[str, Any]  # a token, its bytes, its `logprob` and its `top_logprobs`


class Penalties:
    """`logit_bias`, and the two penalties, which count the reply's tokens and not the prompt's."""

    def __init__(self, bias: Mapping[int, float], presence: float, frequency: float) -> None:
        self._bias, self._presence, self._frequency = bias, presence, frequency
        self._seen: set[int] = set()
        self._shift: Tensor | None = None  # [vocab]

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        if self._shift is None:
            self._shift = scores.new_zeros(scores.shape[1])
            self._shift[list(self._bias)] = scores.new_tensor(list(self._bias.values()))
        else:
            token = int(ids[0, -1])
            self._shift[token] -= self._frequency + self._presence * (token not in self._seen)
            self._seen.add(token)
        return scores + self._shift


class Logprobs:
    """Keeps the model's distribution for the latest column, from before any penalty or temperature."""

    def __init__(self, alternatives: int, token_bytes: Sequence[bytes]) -> None:
        self._alternatives, self._token_bytes = alternatives, token_bytes
        self._latest = torch.empty(0)

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        self._latest = scores[0].log_softmax(-1).clamp(min=_UNLIKELY)
        return scores

    def of(self, token: int) -> Logprob:
        best = self._latest.topk(min(self._alternatives, len(self._latest)))
        others = list(map(self._entry, best.indices.tolist(), best.values.tolist()))
        return self._entry(token, float(self._latest[token])) | dict(top_logprobs=others)

    def _entry(self, token: int, logprob: float) -> Logprob:
        spelling = self._token_bytes[token] if token < len(self._token_bytes) else b""
        return dict(token=spelling.decode(errors="backslashreplace"), bytes=list(spelling), logprob=logprob)
