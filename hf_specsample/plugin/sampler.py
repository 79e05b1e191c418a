"""The sampler for people who write their own loop, and a logits processor built on it."""

from collections.abc import Iterable

import torch
import transformers as tf
from torch import Tensor

from .. import compat
from ..config import RULES, Rule
from ..decoding.processors import Processor
from ..decoding.sampler import Sampler, fail_as_plain
from ..models.draft import DraftInputs, evaluating
from ..models.reader import Reader
from ..sampling.vocabulary import align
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
        guess = self._sampler.draw(input_ids, draft_logits)
        assert guess.probs is not None
        if self._sampler.do_sample:
            return guess.token, guess.probs
        return guess.token, torch.zeros_like(guess.probs).scatter_(1, guess.token[:, None], 1.0)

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
        sampler, start = self._sampler, input_ids.shape[1]
        ids, probs = torch.cat([input_ids, draft_tokens], 1), draft_probs.float().unbind(1)
        logits = [column.to(torch.float32, copy=True) for column in target_logits.unbind(1)]
        sampler.noise.resume(start, logits[0])
        try:
            verify = self._verify_lazily if sampler.processors.stateful else self._verify_at_once
            tokens, counts = verify(ids, probs, logits)
            sampler.noise.advance(start + int(counts.min()))
        finally:
            sampler.noise.give_back()
        return tokens, counts

    def _verify_at_once(self, ids: Tensor, probs: tuple[Tensor, ...], logits: list[Tensor]) -> tuple[Tensor, Tensor]:
        tokens, counts, scores, invalid = self._sampler.verify_block(ids, probs, logits)
        if self._sampler.do_sample and self._sampler.rule == "coupled":
            counts = counts.min().repeat(len(counts))  # noise is shared by column, so rows may not run ahead
        for row, place in (invalid & (torch.arange(len(logits), device=ids.device) < counts[:, None])).nonzero():
            fail_as_plain(scores[place][row])
        return tokens, counts

    def _verify_lazily(self, ids: Tensor, probs: tuple[Tensor, ...], logits: list[Tensor]) -> tuple[Tensor, Tensor]:
        start = ids.shape[1] - len(probs)
        tokens = torch.nn.functional.pad(ids[:, start:], (0, 1))
        self._sampler.noise.give_back()
        for place, column in enumerate(logits):
            guess = (ids[:, start + place], probs[place]) if place < len(probs) else ()
            tokens[:, place], _ = self._sampler.verify_column(ids[:, : start + place], column, *guess)
            if not guess or not torch.equal(tokens[:, place], guess[0]):
                break
        return tokens, torch.full_like(tokens[:, 0], place + 1)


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


class SpeculativeLogitsProcessor(tf.LogitsProcessor):
    """Applies the accept-or-resample step to each token of an ordinary `generate`, and counts the outcomes in `stats`.

    It measures how well `draft` matches the target and cannot speed anything up: the target still runs once a token.
    transformers calls it before temperature, top-k and top-p, so put those in `sampler`. It returns one-hot scores,
    which makes the sampler's choice final whatever `generate` is told. Use it with prompts that are not padded.
    """

    def __init__(self, draft: torch.nn.Module, sampler: SpeculativeSampler | None = None) -> None:
        if compat.base_model(draft).config.is_encoder_decoder:
            raise ValueError("the draft must be decoder-only, because a logits processor never sees an encoder's input")
        self._draft, self._sampler = draft, (sampler or SpeculativeSampler())._sampler
        self._reader = Reader(draft)
        self._seen: Tensor | None = None
        self.stats = SpeculativeStats(accepted_by_position=[0], verification=self._sampler.rule)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self._seen is None or not torch.equal(input_ids[:, :-1], self._seen):
            self._reader.begin(DraftInputs(), fuse=False)
        self._seen = input_ids
        with evaluating(self._draft, None):
            logits = self._reader.logits(input_ids)
        self._sampler.noise.advance(input_ids.shape[1])
        guess = self._sampler.draw(input_ids, align(logits.to(scores.device), scores.shape[1]))
        token, _ = self._sampler.verify_column(input_ids, scores.float().clone(), guess.token, guess.probs)
        self._sampler.noise.advance(input_ids.shape[1] + 1)
        self._count(accepted=int((token == guess.token).sum()), drafted=len(token))
        return torch.full_like(scores, -torch.inf).scatter_(1, token[:, None], 0.0)

    def _count(self, *, accepted: int, drafted: int) -> None:
        stats = self.stats
        stats.new_tokens += 1
        stats.rounds += 1
        stats.drafted += drafted
        stats.accepted += accepted
        stats.accepted_by_position[0] += accepted
