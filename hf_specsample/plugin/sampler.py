"""The sampler for people who write their own loop."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..config import RULES, Rule
from ..drafters.draft import Draft
from ..engine.parts import Part
from ..engine.processors import Processor
from ..engine.rows import Rows
from ..engine.sampler import Sampler
from ..engine.walk import walk
from ..runners.base import Scored
from ..runners.ranks import Ranks
from ..sampling.noise import Randomness, SharedNoise
from ..stats import SpeculativeStats


class SpeculativeSampler:
    """The draft's draw and the target's verification, as `generate` runs them.

    Args:
        processors: Applied to the target's logits. transformers' stateless ones shape the draft's too; any other is
            called once for each token kept, in order.
        do_sample: False decodes greedily.
        verification: "rejection", "block" or "coupled".
        generator: The source of randomness; None is torch's global one.
    """

    def __init__(
        self,
        processors: Iterable[Processor] | None = None,
        do_sample: bool = True,
        verification: Rule = "rejection",
        generator: torch.Generator | None = None,
    ) -> None:
        if verification not in RULES:
            raise ValueError(f"verification must be one of {', '.join(RULES)}, not {verification!r}")
        self._sampler = Sampler(processors or (), do_sample, verification)
        self._noise = SharedNoise(Randomness(generator))

    @torch.no_grad()
    def draw(self, input_ids: Tensor, draft_logits: Tensor) -> tuple[Tensor, Tensor]:
        """The token after `input_ids`, [batch], and the distribution that it was drawn from, [batch, vocab].

        `draft_logits` is [batch, vocab], and `input_ids` includes the tokens drafted before this one.
        """
        if draft_logits.ndim != 2 or len(draft_logits) != len(input_ids):
            raise ValueError(f"draft_logits must be [batch, vocab], not {list(draft_logits.shape)}")
        part = self._part(input_ids, input_ids[:, :0], draft_logits, [])
        token, _, probs, _ = self._sampler.draw(part, draft_logits.to(input_ids.device))
        return token[:, 0], probs if self._sampler.do_sample else torch.zeros_like(probs).scatter_(1, token, 1.0)

    @torch.no_grad()
    def verify(
        self, input_ids: Tensor, draft_tokens: Tensor, draft_probs: Tensor, target_logits: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`(tokens, counts)`, [batch, K + 1] and [batch]: row i continues with `tokens[i, :counts[i]]`.

        `input_ids` ends before the draft. `draft_tokens` is [batch, K], `draft_probs` [batch, K, vocab], and
        `target_logits` [batch, K + 1, vocab]: those after `input_ids` and after each draft token. Under the coupled
        rule or with a stateful processor all rows get the same count, and must keep all those tokens.
        """
        _check_shapes(draft_tokens, draft_probs, target_logits)
        part = self._part(input_ids, draft_tokens, target_logits[:, 0], list(draft_probs.float().unbind(1)))
        try:
            columns = list(walk(part, Scored(target_logits), "", None, Ranks(), in_step=True))
        finally:
            self._noise.give_back()
        # Noise is shared by column, so under the coupled rule rows may not run ahead.
        end = input_ids.shape[1] + len(columns) if self._sampler.shares_noise else None
        texts = [reply.tokens[input_ids.shape[1] : end].tolist() for reply in part.replies]
        tokens = [text + [0] * (part.length + 1 - len(text)) for text in texts]
        device = input_ids.device
        return torch.tensor(tokens, device=device), torch.tensor(list(map(len, texts)), device=device)

    def _verify_one(self, ids: Tensor, guess: Tensor, probs: Tensor, logits: Tensor) -> Tensor:
        """[batch], the token after `ids`, from a `guess` at it. No token follows."""
        part = self._part(ids, guess[:, None], logits, [probs])
        column = next(walk(part, Scored(logits[:, None]), "", None, Ranks(), in_step=True))
        return torch.tensor(column.tokens, device=ids.device)

    def _part(self, ids: Tensor, tokens: Tensor, logits: Tensor, probs: list[Any]) -> Part:
        """All rows of a draft of `tokens` after `ids`."""
        self._noise.resume(ids.shape[1], logits)
        stats = SpeculativeStats(accepted_by_position=[0] * tokens.shape[1])
        rows = Rows(ids.tolist(), self._sampler, stats, noise=self._noise)
        starts, wanted = np.full(len(ids), ids.shape[1]), np.ones(tokens.shape, bool)
        draft = Draft(rows.replies, starts, tokens.long(), vocab=logits.shape[1], wanted=wanted, probs=probs)
        return Part(draft, range(len(ids)))


def _check_shapes(tokens: Tensor, probs: Tensor, logits: Tensor) -> None:
    expected = (len(tokens), tokens.shape[-1] + 1)
    if tokens.ndim != 2 or logits.ndim != 3 or logits.shape[:2] != expected:
        raise ValueError(
            f"draft_tokens must be [batch, K] and target_logits [batch, K + 1, vocab], "
            f"not {list(tokens.shape)} and {list(logits.shape)}"
        )
    if probs.shape != (*tokens.shape, logits.shape[2]):
        raise ValueError(
            f"draft_probs must be {[*tokens.shape, logits.shape[2]]}, not {list(probs.shape)}; "
            "cut the draft's logits to the target's width, or pad them with -inf, before drawing"
        )
