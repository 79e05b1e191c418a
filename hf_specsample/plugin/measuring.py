"""A logits processor that measures how well a draft matches the target."""

import torch
import transformers as tf
from torch import Tensor

from ..drafters.draft_model import DraftModel, DraftOptions
from ..drafters.heads.kinds import is_head
from ..drafters.model import Follower
from ..engine.processors import apply, is_stateless
from ..notices import warn_once
from ..runners import compat
from ..runners.views import in_eval_mode
from ..sampling.vocabulary import align
from ..stats import SpeculativeStats
from .sampler import SpeculativeSampler


class SpeculativeLogitsProcessor(tf.LogitsProcessor):
    """Applies the accept-or-resample step to each token of an ordinary `generate`, and counts the outcomes in `stats`.

    It measures how well `draft` matches the target and cannot speed anything up: the target still runs once a token.
    transformers calls it before temperature, top-k and top-p, so put those in `sampler`. It returns one-hot scores,
    which makes the sampler's choice final whatever `generate` is told. Use it with prompts that are not padded.
    `stats` adds up over calls.
    """

    def __init__(self, draft: torch.nn.Module, sampler: SpeculativeSampler | None = None) -> None:
        if is_head(draft):
            raise ValueError("a trained head reads the target's hidden states, which a logits processor never sees")
        if compat.base_model(draft).config.is_encoder_decoder:
            raise ValueError("the draft must be decoder-only, because a logits processor never sees an encoder's input")
        self._draft = draft
        self._sampler = sampler or SpeculativeSampler()
        self._reader: Follower | None = None
        self._seen: Tensor | None = None
        self.stats = SpeculativeStats(accepted_by_position=[0], verification=self._sampler._sampler.rule)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self._reader is None or self._seen is None or not torch.equal(input_ids[:, :-1], self._seen):
            self._reader = Follower(DraftModel(in_eval_mode(self._draft), DraftOptions(depth=1, height=len(scores))))
        self._seen = input_ids
        with torch.no_grad():
            logits = align(self._reader.logits(input_ids).to(scores.device, torch.float32), scores.shape[1])
        guess, probs = self._sampler.draw(input_ids, self._shaped_as_scores(input_ids, logits))
        token = self._sampler._verify_one(input_ids, guess, probs, scores)
        self._count(int((token == guess).sum()), len(token))
        return torch.full_like(scores, -torch.inf).scatter_(1, token[:, None], 0.0)

    def _count(self, accepted: int, rows: int) -> None:
        stats = self.stats
        stats.rounds, stats.new_tokens, stats.total_tokens = (
            stats.rounds + 1,
            stats.new_tokens + 1,
            stats.total_tokens + rows,
        )
        stats.drafted, stats.accepted = stats.drafted + rows, stats.accepted + accepted
        stats.accepted_by_position = [stats.accepted]

    def _shaped_as_scores(self, ids: Tensor, logits: Tensor) -> Tensor:
        """Penalties and bans, saved with the model or set in the call, have already shaped the target's scores."""
        earlier = compat.earlier_processors(self)
        for processor in earlier:
            if not is_stateless(processor):
                name = type(processor).__name__
                warn_once(self._draft, f"{name} may keep state, so the draft cannot see it, and is rated too low.")
        return apply(filter(is_stateless, earlier), ids, logits)
