"""From logits to tokens: the draft's draw, and the verdict on a draft."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..config import Rule
from ..drafters.draft import UNDECIDED, Draft, overrule
from ..lazy import lazy
from ..runners.ranks import Ranks
from ..sampling import rules
from ..sampling.choice import Choice, choose, distribution
from ..sampling.noise import Randomness
from ..sampling.vocabulary import align
from . import processors
from .parts import Part, parts_of
from .processors import Processor

_MOST_GRAPHED = 1 << 23  # scores; more keep the device busy without a graph


class Verdict(NamedTuple):
    """On some columns of a part's draft. The lists have an entry for each row."""

    is_spoilt: bool  # a draft token put NaN into the pass, so none of this holds
    drafted: list[list[int]]  # the whole draft
    tokens: list[list[int]]  # those that are decided
    invalid: list[list[int]]  # for each column, whether its scores are no distribution
    logits: Tensor  # [rows, n, vocab]
    scores: Tensor  # the same, after the processors


class Sampler:
    """One way of sampling. It keeps nothing of any row, so requests with equal settings can share it."""

    def __init__(self, chain: Iterable[Processor], do_sample: bool, rule: Rule, ranks: Ranks | None = None) -> None:
        self.processors = list(chain)
        self._for_draft = list(filter(processors.is_stateless, self.processors))
        self.is_stateful = len(self._for_draft) < len(self.processors)
        self.do_sample = do_sample
        # The block rule needs every column's scores before it settles the first.
        self.rule: Rule = "rejection" if rule == "block" and self.is_stateful else rule
        self.shares_noise = do_sample and self.rule == "coupled"
        # Whether each token is the target's own choice, which no way of drafting can then bias.
        self.ignores_draft = not do_sample or self.rule == "coupled"
        self._ranks = ranks or Ranks()

    def draw(self, part: Part, logits: Tensor, graphs: Any = None) -> Choice:
        """The draft's next token, from `logits` of [rows, vocab], which are left as they are."""
        noise = []
        if self.shares_noise:
            noise = [part.noise(range(part.length, part.length + 1), logits)[:, 0]]
        elif self.do_sample:
            noise = [part.fresh(Randomness.exponential, logits.shape[1], logits.device)]

        def step(process: Callable[[Tensor], Tensor], logits: Tensor, noise: Tensor | None = None) -> Choice:
            return choose(lambda scores: process(scores[:, None])[:, 0], self.ignores_draft, logits, noise)

        return Choice(*self._run(step, self._for_draft, part, part.length, graphs, logits, *noise))

    def verify(self, part: Part, logits: Tensor, columns: range, highest: Tensor | None, graphs: Any = None) -> Verdict:
        """Judge those `columns` of the draft by their `logits`, [rows, n, vocab], with one transfer from the device.

        `highest` is as for `walk`.
        """
        decided = part.decided
        decided = None if decided is None else decided[:, columns.start : columns.stop + 1]
        chances = []
        if self.shares_noise:
            chances = [part.noise(columns, logits)] if not self.is_stateful else []
        elif self.do_sample:
            guesses = part.tokens[:, columns.start : columns.stop]
            chances = [_stacked(part.probs(columns.start, columns.stop), guesses, logits)]
            chances += [part.fresh(Randomness.uniform, guesses.shape[1], logits.device)]
            chances += [part.fresh(Randomness.exponential, logits.shape[2], logits.device)]

        def step(
            process: Callable[[Tensor], Tensor], logits: Tensor, tokens: Tensor, highest: Tensor, *chances: Tensor
        ) -> Any:
            scores = process(logits := logits.to(torch.float32, copy=True))
            if self.shares_noise and self.is_stateful:  # a processor that draws random numbers draws them first
                chances = (part.noise(columns, logits),)
            verdict = self._judge(tokens[:, columns.start : columns.stop], decided, scores, *chances)
            table = [highest.isnan().expand(len(tokens), 1), tokens, *verdict]
            return torch.cat([column.long() for column in table], 1), logits, scores

        highest = logits.new_zeros(()) if highest is None else highest.to(logits.device)
        inputs, graphs = (logits, part.tokens, highest, *chances), graphs if decided is None else None
        table, logits, scores = self._run(step, self.processors, part, columns.stop - 1, graphs, *inputs)
        rows = self._ranks.agree(table).tolist()
        first, invalid = 2 + part.length, len(columns)
        tokens = [row[first : first + row[first - 1]] for row in rows]
        drafted = [row[1 : first - 1] for row in rows]
        return Verdict(bool(rows[0][0]), drafted, tokens, [row[-invalid:] for row in rows], logits, scores)

    def _run(self, step: Any, chain: Sequence[Processor], part: Part, column: int, graphs: Any, *inputs: Tensor) -> Any:
        """`step(process, *inputs)`, where `process` applies `chain` to scores that end at the draft's `column`."""
        if graphs is None or inputs[0].numel() > _MOST_GRAPHED or not all(map(processors.is_warper, chain)):
            texts = functools.cache(functools.partial(part.texts, column))
            return step(functools.partial(processors.apply_to_columns, chain, texts), *inputs)

        def with_settings(settings: Tensor, *inputs: Tensor) -> Any:
            return tuple(step(functools.partial(processors.warp, chain, settings), *inputs))

        signature, settings = self._warpers
        return graphs.run((step.__qualname__, signature, self.rule), with_settings, settings, *inputs)

    @lazy
    def _warpers(self) -> tuple[Any, Tensor]:
        settings = torch.nn.Parameter(processors.settings_of(self._for_draft), requires_grad=False)
        return processors.signature_of(self._for_draft), settings

    def _judge(self, tokens: Tensor, decided: Tensor | None, scores: Tensor, *chances: Tensor) -> tuple[Tensor, ...]:
        """For n columns of `scores`: how many tokens each row decides, those tokens, and where it can decide none.

        They are [rows, 1], [rows, n or more] and [rows, n].
        """
        count = scores.shape[1]
        if not self.do_sample:
            chosen = scores.argmax(-1)
            invalid = torch.zeros_like(chosen, dtype=torch.bool)
        else:
            target, invalid = distribution(scores)
        if self.ignores_draft:
            chosen = rules.race(target, *chances) if self.do_sample else chosen
            chosen = chosen if decided is None else overrule(chosen, decided[:, :count])
            kept = rules.coupled(tokens[:, : count - 1], chosen)
        else:
            probs, uniforms, noise = chances
            if tokens.shape[1] == count:  # the bonus token's scores are missing, and what stands in is not used
                target = torch.cat([target, target[:, -1:]], 1)
            if decided is not None:
                decided = decided[:, : target.shape[1]]
                target, probs = _certain(target, decided), _certain(probs, decided[:, :-1])
            kept, weights = (rules.block if self.rule == "block" else rules.rejection)(tokens, probs, target, uniforms)
            last = rules.race(weights, noise)
            chosen = torch.nn.functional.pad(tokens, (0, 1)).scatter(1, kept[:, None], last[:, None])
        return torch.minimum(kept + 1, rules.leading(~invalid))[:, None], chosen, invalid


def draw(draft: Draft, logits: Tensor, graphs: Any = None) -> None:
    """Add a column to `draft`, drawn from `logits`, [rows, vocab], each row by its own sampler."""
    graphs = graphs if logits.device == draft.tokens.device else None
    logits = align(logits.to(draft.tokens.device), draft.vocab)
    token = confidence = probs = None
    for part in parts_of(draft, range(len(logits))):
        choice = part.sampler.draw(part, part.of(logits), graphs)
        token, confidence = part.put(token, choice.token), part.put(confidence, choice.confidence)
        draft.broken = choice.broken.clone() if draft.broken is None else draft.broken | choice.broken
        if not part.sampler.ignores_draft:
            probs = part.put(probs, choice.probs if graphs is None else choice.probs.clone())
    assert token is not None and confidence is not None
    draft.add_drawn(token, confidence, probs)


def _stacked(draft_probs: Sequence[Tensor | None], tokens: Tensor, logits: Tensor) -> Tensor:
    """The draft's distributions as [rows, K, vocab]."""
    if draft_probs and all(probs is not None for probs in draft_probs):
        return torch.stack(draft_probs, 1)  # type: ignore[arg-type]
    draft = torch.zeros((*tokens.shape, logits.shape[2]), device=logits.device).scatter_(2, tokens[..., None], 1.0)
    for column, probs in enumerate(draft_probs):
        if probs is not None:
            draft[:, column] = probs
    return draft


def _certain(probs: Tensor, decided: Tensor) -> Tensor:
    """`probs`, but one-hot at the decided tokens: every rule keeps a token that both models are sure of."""
    one_hot = torch.zeros_like(probs).scatter_(2, decided.clamp(min=0)[..., None], 1.0)
    return torch.where((decided == UNDECIDED)[..., None], probs, one_hot)
