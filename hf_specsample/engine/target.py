"""The target of one call: which runner it is on, how long a draft it can score, and the caller's cache."""

from typing import Any

import numpy as np
from torch import Tensor

from ..config import SpeculativeConfig
from ..runners import compat, obstacles
from ..runners.base import Prepared, Scored, Taps
from ..runners.batch import Batch, extended, host_mask
from ..runners.caches import StockCache, layers
from ..runners.changes import Watch
from ..runners.check import SelfCheck, windows_within
from ..runners.choice import Choice, choose
from ..runners.cpu.obstacles import torch_reads_faster
from ..runners.cpu.swap import scoring
from ..runners.ranks import Ranks
from ..runners.stock import StockRunner
from ..runners.store import KVStore
from .limits import Limits

_CHANGED = "a processor, criterion or streamer changed the target during the reply"
_NOT_BEFORE_THE_PROMPT = dict.fromkeys(("cuda", "modules"), "the call ended with the prompt, which stock reads faster")


class Target:
    """It starts on the cpu or the stock runner, and moves to the best one once the first token is out."""

    def __init__(
        self,
        call: Prepared,
        prompt: Tensor,
        options: SpeculativeConfig,
        taps: Taps,
        *,
        longest: int,
        max_length: int,
        meets_users_code: bool,
    ) -> None:
        """`longest` is the most tokens in a draft. `meets_users_code` says that some runs between its passes."""
        self.call = call
        self.fallback: str | None = None  # why no more drafts may be scored
        self._prompt, self._options, self._taps = prompt, options, taps
        self._longest, self._max_length, self._meets_users_code = longest, max_length, meets_users_code
        self._ranks = Ranks(call.model)
        self._check = SelfCheck(call)
        self._stock = self._stock_runner(compat.cache_in(call.kwargs), compat.cached_columns(*call, prompt))
        self.batch = Batch(self._stock, self._stock.store.rows[0].length)
        self._passed_over = ""
        self._adopted: tuple[np.ndarray, int] | None = (
            None  # on a store: the cache's mask, and its columns before the ids
        )
        self._limits: Limits | None = None
        self._watch: Watch | None = None
        self._has_changed = False

    @property
    def cache(self) -> Any:
        """transformers' own. While the target is on a store, it is empty."""
        return self._stock.store.cache

    @property
    def runner(self) -> str:
        return self.batch.runner.name + self._passed_over

    def read(self) -> Scored:
        """The pass over the prompt."""
        mask = self.call.kwargs.get("attention_mask")
        if compat.mask_length(*self.call) == self._prompt.shape[1] > self.batch.length:
            real = extended(host_mask(mask, len(self._prompt)), self._prompt.shape[1])
            self._move(self._choose(lambda: (self.call.kwargs, real), self._before_the_prompt()), real, 0)
        scored = self.batch.run(self._prompt, taps=self._taps)
        self._watch = Watch(self.call.model) if self._meets_users_code else None
        return scored

    def room(self, ids: Tensor) -> int:
        """How many draft tokens may follow `ids`, the committed ones. Ask before each pass."""
        if self._has_changed:
            self._back_to_stock()
            return 0
        if self._limits is None:
            self._limits = self._settle(ids)
        if not self._longest or self.fallback:
            return 0
        room, self.fallback = self._limits.room(ids.shape[1], self._surplus())
        return min(room, self._longest)

    def score(self, ids: Tensor) -> Scored:
        """A pass over the newest committed token and the draft after it."""
        width = ids.shape[1] - self.batch.length
        with scoring():
            scored = self.batch.run(ids, width, self._taps)
        return scored._replace(spoilt=scored.logits.amax().isnan() if width > 1 else None)

    def score_up_to_nan(self, ids: Tensor, spoilt: Scored) -> Scored:
        """Score `ids` again, leaving out draft tokens from the end until the logits are numbers."""
        self.fallback = "the target's logits held NaN"
        scored = spoilt
        while scored.spoilt:
            self.batch.keep(scored.start)
            self.batch.runner.store.scrub()
            scored = self.score(ids[:, : scored.end - 1])
        return scored

    def has_changed(self) -> bool:
        """Whether the user's code has just changed the model. Logits from before then no longer hold."""
        if self._watch is None or not self._ranks.agree_on(self._watch.has_changed()):
            return False
        self._watch, self._has_changed = None, True
        self.fallback = self.fallback or (_CHANGED if self._longest else None)
        return True

    def close(self, length: int) -> None:
        """Leave `length` columns in the cache, if the caller will see it. After an exception too."""
        self.batch.keep(length)
        if self.call.config.return_dict_in_generate or compat.is_callers(self.cache):
            try:
                self._give_back()
            except KeyboardInterrupt:
                self._give_back()  # the cache would be lost
                raise

    def _stock_runner(self, cache: Any, length: int, covered: int | None = None) -> StockRunner:
        store = StockCache(cache, len(self._prompt), length, is_precious=compat.is_callers(cache))
        return StockRunner(self.call, store, self._longest + 1, covered=covered)

    def _before_the_prompt(self) -> dict[str, str]:
        reasons = dict(_NOT_BEFORE_THE_PROMPT)
        if self.call.config.prefill_chunk_size is not None or torch_reads_faster(
            self.call.model, self._prompt.shape[1]
        ):
            reasons["cpu"] = reasons["modules"]
        return reasons

    def _choose(self, inputs: Any, ruled_out: dict[str, str]) -> Choice:
        options = dict(taps=self._taps, trust_hooks=self._options.trust_hooks)
        ruled_out = ruled_out | {"cuda": "only drafts are graphed"}
        if not self._options.fast_kernels:
            ruled_out["cpu"] = "fast_kernels is False"
        length = self._max_length + max(self._surplus(), 0)
        return choose(self.call, self._check, inputs, length=length, ruled_out=ruled_out, **options)  # type: ignore[arg-type]

    def _move(self, choice: Choice, real: np.ndarray, surplus: int) -> None:
        """From the stock runner to the chosen one. `real` is the mask of the cache and what follows."""
        self._passed_over = choice.passed_over
        if choice.back_end is None:
            return
        runner = choice.back_end.open(self.call.model, KVStore(compat.cache_windows(self.cache), len(real)))
        self.batch = Batch(runner, self.batch.length, None if surplus else real)
        self._adopted = real, surplus
        runner.store.adopt(self.cache, real[:, : self.batch.length + surplus])

    def _settle(self, ids: Tensor) -> Limits:
        """The choice of a runner, and the self-check. The first token does not wait for them."""
        surplus = self._surplus()
        if self._adopted is None:
            known = host_mask(self.call.kwargs.get("attention_mask"), len(ids))
            real = extended(known, max(ids.shape[1] + surplus, 1))
            self._move(self._choose(lambda: (self._stock.step_inputs(ids, 1), real), {}), real, surplus)
        limits = Limits(self.call, self.cache, self._prompt.shape[1], surplus)
        if self._adopted is None and self._longest:
            # The limit goes first: the self-check's short text would reset a dynamic RoPE that is stretched.
            reason = limits.room(ids.shape[1], surplus)[1] or self._why_stock_cannot_score(limits)
            self.fallback = self._ranks.agree_on(reason)
        return limits

    def _why_stock_cannot_score(self, limits: Limits) -> str | None:
        model, cache, rows = self.call.model, self.cache, len(self._prompt)
        reason = None if self._options.trust_hooks else obstacles.in_hooks(model)
        if reason := reason or obstacles.in_call(self.call, cache) or self._check.of_stock(cache, rows):
            return reason
        for window in windows_within(cache, self._max_length + max(self._surplus(), 0)):
            if reason := self._ranks.agree_on(self._check.of_stock(cache, 1, window)):
                limits.end_at(window, f"past its window of {window} tokens {reason}")
        return None

    def _surplus(self) -> int:
        """How many more tokens the cache holds than the ids do, as after a prompt of embeddings."""
        if self._adopted is not None:
            return self._adopted[1]
        return compat.cache_length(self.cache) - self.batch.length if layers(self.cache) else 0

    def _give_back(self) -> None:
        if self._adopted is not None:
            real, surplus = self._adopted
            self.batch.runner.store.to_cache(self.cache, extended(real, self.batch.length + surplus))

    def _back_to_stock(self) -> None:
        if self._adopted is not None:
            self._give_back()
            self._stock = self._stock_runner(self.cache, self.batch.length, covered=self._prompt.shape[1])
            self.batch, self._adopted = Batch(self._stock, self.batch.length), None
            self._passed_over = f"; nothing faster: {_CHANGED}"
