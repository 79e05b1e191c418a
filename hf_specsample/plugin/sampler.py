"""The sampler for people who write their own loop."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from ..config import RULES, Rule
from ..drafters.draft import Draft
from ..drafters.rows import Rows
from ..engine.processors import Processor
from ..engine.sampler import Sampler
from ..runners.base import Scored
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
        self._sampler = Sampler(processors or (), do_sample, verification, generator)

    @torch.no_grad()
    def draw(self, input_ids: Tensor, draft_logits: Tensor) -> tuple[Tensor, Tensor]:
        """The token after `input_ids`, [batch], and the distribution that it was drawn from, [batch, vocab].

        `draft_logits` is [batch, vocab], and `input_ids` includes the tokens drafted before this one.
        """
        if draft_logits.ndim != 2 or len(draft_logits) != len(input_ids):
            raise ValueError(f"draft_logits must be [batch, vocab], not {list(draft_logits.shape)}")
        self._sampler.noise.resume(input_ids.shape[1], draft_logits)
        draft = Draft(input_ids, input_ids.shape[1], draft_logits.shape[1], np.ones((len(input_ids), 1), bool))
        self._sampler.draw(draft, draft_logits)
        token, (probs,) = draft.tokens.long(), draft.probs
        assert probs is not None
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
        start = input_ids.shape[1]
        ids = torch.cat([input_ids, draft_tokens], 1)
        probs: list[Tensor | None] = list(draft_probs.float().unbind(1))
        draft = Draft(ids, start, target_logits.shape[2], np.ones(draft_tokens.shape, bool), probs=probs)
        rows = Rows(input_ids[:, :0], SpeculativeStats())  # only for what is new
        rows.count_round(draft)
        self._sampler.noise.resume(start, target_logits[:, 0])
        try:
            columns = list(self._sampler.verify(rows, draft, Scored(start - 1, ids.shape[1], target_logits)))
        finally:
            self._sampler.noise.give_back()
        # Noise is shared by column, so under the coupled rule rows may not run ahead.
        in_step = self._sampler.do_sample and self._sampler.rule == "coupled"
        texts = [text[: len(columns)] if in_step else text for text in rows.texts]
        tokens = [text + [0] * (draft.length + 1 - len(text)) for text in texts]
        return torch.tensor(tokens, device=ids.device), torch.tensor(list(map(len, texts)), device=ids.device)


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
