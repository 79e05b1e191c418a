"""The target of one call of `generate`: which runner it is on, and the caller's cache."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ..config import SpeculativeConfig
from ..runners import compat, obstacles
from ..runners.base import Prepared, Row, Scored, Taps
from ..runners.caches import StockCache, layers
from ..runners.changes import Watch
from ..runners.check import SelfCheck, windows_within
from ..runners.choice import Choice, choose
from ..runners.cpu.obstacles import torch_reads_faster
from ..runners.prefixes import PrefixCache, prefixes_of
from ..runners.reader import Reader
from ..runners.stock import StockRunner
from ..runners.store import LOOK_BACK, KVStore
from ..runners.texts import Excerpt, Text, extended, host_mask
from .limits import Limits
from .request import Request
from .rows import LONGEST_LEAD, Reply
from .target import Target

_CHANGED = "a processor, criterion or streamer changed the target during the reply"
_LATER = "the call ended with its prompt, which stock reads faster"
_UNDONE = "the call ended with its prompt, and only stock can undo a pass over that in your recurrent cache"


class CallTarget(Target):
    """Stock reads the prompt unless a runner gains by it. Once the first token is out, it moves to the best runner."""

    def __init__(
        self,
        request: Request,
        call: Prepared,
        replies: Sequence[Reply],
        device: torch.device,
        taps: Taps,
        longest: int,
        *,
        meets_users_code: bool,
    ) -> None:
        """`device` is that of the call's ids. `meets_users_code` says that some runs between its passes."""
        self._meets_users_code = meets_users_code
        self._call, self._replies, self._options = call, replies, request.config
        self._prompt = replies[0].prompt
        self._max_length = max(reply.rows.ending.max_length for reply in replies)
        self._cached = compat.cached_columns(*call, self._prompt)
        self._stock = self._stock_runner(compat.cache_in(call.kwargs), self._cached, longest)
        super().__init__(call.model, Reader.holding(self._stock, replies, self._cached), taps, request.stats, longest)
        self.device = device
        self._check = SelfCheck(call)
        self._passed_over = ""
        self._adopted: tuple[np.ndarray, int] | None = None  # on a store: the cache's mask, and its surplus
        self._left: dict[Text, tuple[Row, int]] = {}  # rows that have ended, each with its columns
        self._watch: Watch | None = None
        self._is_prepared = self._has_changed = False

    @property
    def cache(self) -> Any:
        """transformers' own. While the target is on a store, it is empty."""
        return self._stock.store.cache

    @property
    def runner(self) -> str:
        return self.reader.runner.name + self._passed_over

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Afterwards, also after an exception, a cache that the caller sees holds all but the last committed column."""
        is_seen = self._is_seen()
        try:
            self._choose_for_the_prompt()
            self._stats.cached_tokens += sum(reply.count(self._cached) for reply in self._replies)
            yield
        finally:
            if is_seen:
                try:
                    self._give_back()
                except KeyboardInterrupt:
                    self._give_back()  # the cache would be lost
                    raise

    def read(self, prompts: Excerpt) -> Scored:
        scored = super().read(prompts)
        if self._meets_users_code and not (self._watch or self._has_changed):  # a first pass may set attributes
            self._watch = Watch(self._model)
        return scored

    def prepare(self) -> None:
        if self._has_changed:
            self._back_to_stock()
        elif not self._is_prepared:
            self._is_prepared = True
            self._choose_for_the_rounds()

    def keep(self, texts: Sequence[Text]) -> None:
        super().keep([text for text in texts if text in self.reader.rows])

    def leave(self, texts: Sequence[Text]) -> None:
        if self.reader.runner.is_lock_step or not texts:
            return
        self.keep(texts)
        is_last = len(texts) == len(self.reader.rows) and self._replies[0].rows.done
        for text in texts:
            if is_last:
                self.reader.save(text)
                continue
            if self._is_seen() or self._watch is not None:
                self._left[text] = self.reader.runner.store.copy_of(self.reader.rows[text]), self.reader.read[text]
            self.reader.leave(text)

    def has_changed(self) -> bool:
        if self._watch is None or not self.ranks.agree_on(self._watch.has_changed()):
            return False
        self._watch, self._has_changed = None, True
        self.fallback = self.fallback or (_CHANGED if self._longest else None)
        return True

    def _is_seen(self) -> bool:
        return bool(self._call.config.return_dict_in_generate) or compat.is_callers(self.cache)

    def _stock_runner(self, cache: Any, length: int, longest: int, covered: int | None = None) -> StockRunner:
        store = StockCache(cache, len(self._replies), length, is_precious=compat.is_callers(cache))
        return StockRunner(self._call, store, longest + 1, covered=covered)

    def _mask(self, columns: int) -> np.ndarray:
        return extended(host_mask(self._call.kwargs.get("attention_mask"), len(self._replies)), columns)

    def _choose_for_the_prompt(self) -> None:
        model, config, kwargs = self._call
        if not compat.mask_length(*self._call) == self._prompt > self._cached or config.prefill_chunk_size is not None:
            self._passed_over = f"; nothing faster: {_LATER}"
            return
        if self._cached and compat.RECURRENT in compat.cache_windows(self.cache):
            self._passed_over = f"; nothing faster: {_UNDONE}"
            return
        keeps_prefixes = bool(self._options.prefix_cache) and not self._cached
        ruled_out = {} if keeps_prefixes or len(self._replies) > 1 else dict.fromkeys(("cuda", "modules"), _LATER)
        if not keeps_prefixes and len(self._replies) == 1 and torch_reads_faster(model, self._prompt):
            ruled_out["cpu"] = _LATER
        real = self._mask(self._prompt)
        choice = self._choose(lambda: (kwargs, real), ruled_out)
        self._move(choice, real, 0, prefixes_of(model) if keeps_prefixes and choice.runner else None)

    def _choose_for_the_rounds(self) -> None:
        """The first token has not waited for this, nor for the self-check."""
        surplus, length = self._surplus(), self._prompt + 1
        if self._adopted is None:
            real = self._mask(max(length + surplus, 1))
            newest = Excerpt.of(self._replies, [length] * len(self._replies), self.device)
            self._move(self._choose(lambda: (self._stock.step_inputs(newest.ids(), 1), real), {}), real, surplus)
        self._limits = Limits(self._model, self._call.kwargs.get("position_ids"), self.cache, self._prompt, surplus)
        if self._adopted is None and self._longest:
            # The limit goes first: the self-check's short text would reset a dynamic RoPE that is stretched.
            self.fallback = self.ranks.agree_on(self._limits.room(length, surplus)[1] or self._why_stock_cannot_score())

    def _choose(self, inputs: Callable[[], Any], ruled_out: dict[str, str]) -> Choice:
        length = self._max_length + max(self._surplus(), 0)
        return choose_for_a_target(
            self._call, self._check, inputs, self._empty_store, self._options, self._taps, length, ruled_out
        )

    def _empty_store(self) -> KVStore:
        rows = len(self._replies)
        may_return = rows > 1 and (self._is_seen() or self._meets_users_code)  # to the committed columns
        look_back = LOOK_BACK + (LONGEST_LEAD + self._longest if may_return else 0)
        return KVStore(compat.cache_windows(self.cache), rows, look_back)

    def _move(self, choice: Choice, real: np.ndarray, surplus: int, prefixes: PrefixCache | None = None) -> None:
        """From the stock runner to the chosen one. `real` is the mask of the cache and what follows."""
        self._passed_over = choice.passed_over
        if choice.runner is None:
            return
        columns, reader = self.reader.read[self._replies[0]], Reader(choice.runner, prefixes)
        for reply in self._replies if columns + surplus else ():
            reader.join(reply, column=columns)
        self.reader, self._adopted = reader, (real, surplus)
        if reader.rows:
            reader.runner.store.adopt(self.cache, real[:, : columns + surplus])

    def _why_stock_cannot_score(self) -> str | None:
        cache, rows = self.cache, len(self._replies)
        if self._call.config.prefill_chunk_size and self._cached and self._surplus() > 0:  # the mask is then too short
            return "with prefill_chunk_size, this transformers reads a cache's tokens again"
        reason = None if self._options.trust_hooks else obstacles.in_hooks(self._model)
        if reason := reason or obstacles.in_call(self._call, cache) or self._check.of_stock(cache, rows):
            return reason
        for window in windows_within(cache, self._max_length + max(self._surplus(), 0)):
            if reason := self.ranks.agree_on(self._check.of_stock(cache, rows, window)):
                self._limits.end_at(window, f"past its window of {window} tokens {reason}")
        return None

    def _surplus(self) -> int:
        if self._adopted is not None:
            return self._adopted[1]
        return compat.cache_length(self.cache) - self.reader.read[self._replies[0]] if layers(self.cache) else 0

    def _give_back(self) -> int:
        """Returns the columns that the cache then has."""
        reader, replies, length = self.reader, self._replies, self._replies[0].rows.length - 1
        if self._adopted is None:
            if length < self._prompt:  # cut short before its first token, where the runner could only start anew
                self._stock.store.keep(self._stock.store.rows[0], self._cached)
                return self._cached
            reader.keep(dict.fromkeys(replies, length))
            return length
        while self._left:
            reply, (row, columns) = self._left.popitem()
            reader.join(reply, row, row.length, column=columns)
        if any(reader.read.get(reply, 0) < self._prompt for reply in replies) or length < self._prompt:
            length = self._cached  # the call was cut short before its first token
        # An interrupt at the first token comes before the prompt counts as settled.
        reader.keep({reply: min(max(reply.settled, self._prompt), length) for reply in reader.rows})
        if length and (behind := [reply for reply in replies if reader.read[reply] < length]):
            reader.run(Excerpt.of(behind, [length] * len(behind), self.device))  # the padding of rows that had ended
        real, surplus = self._adopted
        if length + surplus:
            reader.runner.store.to_cache(
                self.cache, [reader.rows[reply] for reply in replies], extended(real, length + surplus)
            )
        return length

    def _back_to_stock(self) -> None:
        if self._adopted is not None:
            length = self._give_back()
            self._stock = self._stock_runner(self.cache, length, self._longest, covered=self._prompt)
            self.reader, self._adopted = Reader.holding(self._stock, self._replies, length), None
            self._passed_over = f"; nothing faster: {_CHANGED}"


def choose_for_a_target(
    call: Prepared,
    check: SelfCheck,
    inputs: Callable[[], Any],
    store: Callable[[], KVStore],
    options: SpeculativeConfig,
    taps: Taps,
    length: int,
    ruled_out: dict[str, str],
) -> Choice:
    reasons = {} if options.fast_kernels else {"cpu": "fast_kernels is False"}
    if torch.is_autocast_enabled("cuda") and compat.input_device(call.model).type == "cuda":
        reasons["cuda"] = "autocast is on"
    ruled_out = ruled_out | reasons
    return choose(
        call, check, inputs, store, taps=taps, length=length, trust_hooks=options.trust_hooks, ruled_out=ruled_out
    )
