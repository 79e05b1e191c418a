"""One choice of a request: its prompt and settings, and its tokens as they turn into text."""

import functools
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import transformers as tf
from torch import Tensor

from ...drafters.prediction import repeated
from ...plugin.dispatch import last_stats
from ...stats import Origin
from ..lists import as_list
from ..text.pieces import Pieces
from .errors import ApiError
from .grammars import Constraint, Grammar
from .parsing import CONTENT, REASONING, TOOL_CALLS, Delta, Parser, Syntax
from .plans import Plan
from .scores import Logprob, Logprobs, Penalties
from .stops import Stops
from .tasks import Generate, Task

_LEAD_IN = 8  # tokens of a prompt, which decide whether what continues it begins with a space


class Prompt(NamedTuple):
    ids: list[int]
    media: dict[str, Any] = {}  # with images or sounds, all the inputs of `generate`
    syntax: Syntax | None = None
    grammar: Grammar | None = None
    is_continued: bool = False  # the reply goes on from it, and is no new message


class Reply(Task):
    """A streamer, which sends a `Delta` for each piece of text."""

    def __init__(self, plan: Plan, prompt: Prompt, seed: int) -> None:
        super().__init__()
        served, request = plan.served, plan.request
        self.prompt, self.seed, self.options, self.predicted = prompt, seed, plan.options, plan.predicted
        self._ids: list[int] = []
        self.tokens = Counter(prompt=len(prompt.ids))  # by the names in `usage` and /metrics
        self.finish_reason: str | None = None
        self._model, self._specials, self._ends = served.model, served.specials, plan.ends
        self._pieces = Pieces(served.tokenizer, prompt.ids[-_LEAD_IN:] if prompt.is_continued else ())
        self._stops = Stops(plan.stops)
        self._spelt: set[str] = set()  # special tokens in the text, for the parser or the stop strings to find
        self._clean = functools.partial(_without, self._spelt)
        self._parser = prompt.syntax and Parser(prompt.syntax, self._clean)
        self._kinds: set[str] = set()  # of the deltas so far
        self._waiting: deque[tuple[int, int, Logprob]] = deque()  # each after the start and end of its token's text
        self._written = self._released = 0  # characters

        self._logprobs = None
        if plan.alternatives is not None:
            self._logprobs = Logprobs(plan.alternatives, served.grammars.token_bytes)
        processors: list[Any] = [self._logprobs] if self._logprobs else []
        if plan.penalty != 1:
            processors.append(tf.RepetitionPenaltyLogitsProcessor(plan.penalty))
        if plan.bias or request.presence_penalty or request.frequency_penalty:
            processors.append(Penalties(plan.bias, request.presence_penalty, request.frequency_penalty))
        self.max_length = min(len(prompt.ids) + (plan.max_tokens or served.context), served.context)
        self.settings = plan.settings | dict(max_new_tokens=self.max_length - len(prompt.ids))
        if prompt.grammar is not None:
            self._ends = self.settings["eos_token_id"] = plan.ends or as_list(served.tokenizer.eos_token_id)
            if not self._ends:
                raise ApiError("model", "it has no end-of-sequence token, so its replies cannot be given a format")
            processors.append(Constraint(prompt.grammar, self._ends))
        self.settings["logits_processor"] = tf.LogitsProcessorList(processors)

    @property
    def is_over(self) -> bool:
        return self.is_cancelled or self.finish_reason is not None

    def run_alone(self, generate: Generate) -> None:
        def is_over(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            return torch.full((1,), self.is_over, device=ids.device)

        ids = torch.tensor([self.prompt.ids])
        inputs = self.prompt.media or dict(input_ids=ids, attention_mask=torch.ones_like(ids))
        options = self.options | dict(seed=self.seed)
        settings = self.settings | (dict(predicted_ids=[self.predicted]) if self.predicted else {})
        generate(inputs, options, **settings, streamer=self, stopping_criteria=[is_over])
        self.tokens["cached"] = getattr(last_stats(self._model), "cached_tokens", 0)

    def put_origins(self, origins: Sequence[Origin]) -> None:
        self.tokens["accepted"] += origins[0] == "accepted" and not self.is_over

    def put(self, tokens: Tensor) -> None:
        if tokens.ndim > 1 or self.is_over:  # `generate` first puts the prompt
            return
        token = int(tokens[0])
        self._ids.append(token)
        self.tokens["completion"] += 1
        self.tokens["reasoning"] += self._parser is not None and self._parser.kind == REASONING
        if token in self._ends:
            return self._close("stop")
        piece = self._pieces.add(token)
        if special := self._specials.get(token):  # `Pieces` leaves it out
            if self._parser is not None or self._stops.mentions(special):
                self._spelt.add(special)
                piece += special
        elif self._logprobs is not None:
            self._waiting.append((self._written, self._written + len(piece), self._logprobs.of(token)))
        self._written += len(piece)
        self._release(self._stops.feed(piece))
        if self._stops.is_met or (self._parser is not None and self._parser.is_over):
            self._close("stop")

    def end(self) -> None:
        """`generate` also ends its streamer after an error, so the worker has the last word."""

    def finish(self) -> None:
        if not self.is_over:
            self._close("length")
        if self.predicted:
            self.tokens["accepted_prediction"] = count = repeated(self.predicted, self._ids)
            self.tokens["rejected_prediction"] = len(self.predicted) - count

    def __str__(self) -> str:
        line = "{completion} tokens, {accepted} of them from drafts, for a prompt of {prompt} with {cached} cached"
        return line.format_map(self.tokens)

    def _close(self, reason: str) -> None:
        if not self._stops.is_met:
            self._release(self._stops.feed(self._pieces.rest()) + self._stops.held)
        is_cut = reason == "length" and not self._stops.is_met
        if self._parser is not None:
            self._send(self._parser.end(is_cut=is_cut))
        self.finish_reason = "length" if is_cut else "tool_calls" if TOOL_CALLS in self._kinds else "stop"

    def _release(self, text: str) -> None:
        self._released += len(text)
        if self._parser is not None:
            self._send(self._parser.feed(text))
        elif text := self._clean(text):
            self._send([Delta(CONTENT, text)])

    def _send(self, deltas: list[Delta]) -> None:
        for delta in deltas:
            # Before a parsed content come delimiters, which make no delta.
            first = self._released - len(delta.text) if self._parser and CONTENT not in self._kinds else 0
            logprobs, offsets = [], []
            while self._waiting and self._waiting[0][0] < self._released:
                start, end, logprob = self._waiting.popleft()
                if delta.kind == CONTENT and (start >= first or end > first):
                    logprobs.append(logprob)
                    offsets.append(start)
            self._kinds.add(delta.kind)
            self.send(delta._replace(logprobs=logprobs, offsets=offsets))


def _without(parts: Iterable[str], text: str) -> str:
    for part in parts:
        text = text.replace(part, "")
    return text
