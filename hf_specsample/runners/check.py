"""The self-check: whether a runner's pass over a draft, and its rewind, give what stock's single steps give."""

import contextlib
import copy
import math
from collections.abc import Iterator
from typing import Any

import torch
import transformers as tf
from torch import Tensor

from .. import notices
from ..lazy import lazy
from ..memory import lock, memory_of
from ..sampling.distance import distance
from . import caches, compat, obstacles
from .base import Prepared
from .changes import fingerprint, users_modules
from .probe import JUNK, PROMPT, STEPS, Open, Probe, options_of
from .switches import Switch

# Relative distances between logits.
_SAME_SUMS = 1e-4  # between two passes of one shape
_FINE = 3e-3  # what any precision is allowed
_COARSE = 0.15  # and the most that rounding is ever taken to explain
_ALLOWANCE = 2  # times the distance that the model's own rounding gives

_MOST_FINDINGS = 64

_uncompiled = Switch(lambda: torch.compiler.set_stance("force_eager")).on


class SelfCheck:
    """Of one call. A finding is remembered for as long as the model is what was checked. When in doubt, it fails."""

    def __init__(self, call: Prepared) -> None:
        self._call = call
        self._model = compat.base_model(call.model)

    def of_stock(self, cache: Any, rows: int, window: int = 0) -> str | None:
        """Why the stock runner cannot score a draft with a `cache` like this one; with a `window`, past that."""
        mask = self._call.kwargs.get(compat.mask_name(self._model))
        padding = not mask.all() if isinstance(mask, Tensor) else None
        if not any(map(compat.hooks, self._model.modules())):  # PEFT's may hold something for each row
            rows = min(rows, 1 if window else 2)
        kind = rows, padding, type(caches.decoder_side(cache)), caches.kinds(cache)
        return self._finding(kind, (cache, rows, False if window else padding, window), None)

    def of_back_end(self, back_end: Open, length: int) -> str | None:
        """Why `back_end` cannot stand in for stock, on a text that may reach `length`."""
        cache = tf.DynamicCache(config=self._model.config)
        if reason := self._finding((), (cache, 2, True, 0), back_end):
            return reason
        for window in windows_within(cache, length):
            # A mask that ignores the window is stock's own way, which ours would not follow.
            for runner in (None, back_end):
                if reason := self._finding((), (cache, 1, False, window), runner):
                    return f"past {window} tokens {reason}"
        return None

    @lazy
    def _state(self) -> tuple[Any, ...]:
        rounds = compat.rounds_float32(compat.input_device(self._model))
        adapter = type(compat.adapter_config(self._model))
        return fingerprint(self._model), frozenset(options_of(self._call).items()), adapter, rounds

    def _finding(self, kind: tuple[Any, ...], probe: tuple[Any, ...], back_end: Open | None) -> str | None:
        model, key = self._model, (kind, probe[-1], back_end)
        known = memory_of(model).findings
        with lock():
            if self._state not in known and len(known) >= _MOST_FINDINGS:
                del known[next(iter(known))]
            findings = known.setdefault(self._state, {})
        if key in findings:
            return findings[key]
        is_compiled = any(map(compat.is_compiled, model.modules()))
        try:
            with _uncompiled() if is_compiled else contextlib.nullcontext(), _module_state_kept(model) as has_moved:
                findings[key] = obstacles.in_model(model) or _compare(model, Probe(self._call, *probe), back_end)
                if not findings[key] and has_moved():
                    findings[key] = "a module of the target keeps state between passes"
        except Exception as error:
            may_pass = isinstance(error, notices.Unfit) or notices.is_out_of_memory(error)
            if back_end is None or may_pass:  # so it is not remembered
                return notices.reason_of("scoring several tokens in one pass of the target", error)
            notices.log.debug("a runner failed its self-check", exc_info=error)
            findings[key] = f"it does not run over our KV store ({type(error).__name__})"
        return findings[key]


def windows_within(cache: Any, length: int) -> list[int]:
    """The sliding windows that a text of `length` outgrows, and the ordinary check's does not."""
    return sorted({window for window in compat.cache_windows(cache) if PROMPT + 1 < window < length})


def _compare(model: tf.PreTrainedModel, probe: Probe, back_end: Open | None) -> str | None:
    if reason := probe.why_not_like_the_call():
        return reason
    ids, prompt = probe.ids, probe.prompt
    text, junk = ids.split([prompt + STEPS, JUNK], 1)
    steps = _steps(probe)
    trial = probe.after_prompt(back_end)
    wide = trial.run(ids, STEPS + JUNK)[:, :STEPS]
    trial.keep(prompt)
    other_tail = trial.run(torch.cat([text, (junk + probe.vocab // 2) % probe.vocab], 1), STEPS + JUNK)[:, :STEPS]
    trial.keep(text.shape[1] - 1)
    rewound = trial.run(text)

    pairs = (wide, steps), (rewound, steps[:, -1:]), (other_tail, wide)
    in_one_pass, after_rewind, by_later = (distance(actual.float(), expected.float()) for actual, expected in pairs)
    if math.isnan(in_one_pass + after_rewind + by_later):
        return "the target's logits held NaN"
    allowed = _FINE if max(in_one_pass, after_rewind, by_later) <= _FINE else _allowed(model, probe, steps)
    if in_one_pass > allowed:
        return "the target gives other logits for several tokens in one pass than for one at a time"
    if after_rewind > allowed:
        return "the target gives other logits after its cache is rewound"
    # The tokens that an expert gets are summed together, so there a later token can change the rounding.
    if by_later > (allowed if compat.routes_to_experts(model) else _SAME_SUMS):
        return "later tokens in a pass of the target change the logits of earlier ones"
    return None


def _steps(probe: Probe) -> Tensor:
    trial = probe.after_prompt()
    return torch.cat([trial.run(probe.ids[:, : probe.prompt + step + 1]) for step in range(STEPS)], 1)


def _allowed(model: tf.PreTrainedModel, probe: Probe, steps: Tensor) -> float:
    """The model's own rounding shows when its embeddings move by their last bit: every later sum then rounds anew."""
    # A `forward` under autocast may hand its logits on as float32.
    used = [dtype for dtype in (torch.bfloat16, torch.float16) if torch.equal(steps.to(dtype).to(steps.dtype), steps)]
    used += [torch.bfloat16] if compat.rounds_float32(steps.device) else []
    with _Nudging(max(torch.finfo(dtype).eps for dtype in (model.dtype, *used))):
        rounding = distance(_steps(probe).float(), steps.float())
    return min(max(_ALLOWANCE * rounding, _FINE), _COARSE)


class _Nudging(torch.overrides.TorchFunctionMode):
    """Unlike a hook, it acts in this thread alone."""

    def __init__(self, epsilon: float) -> None:
        super().__init__()
        self._epsilon = epsilon

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function is not torch.nn.functional.embedding:
            return result
        wobble = torch.arange(result.shape[-1], device=result.device).mul(2.4).sin()  # no random numbers are used up
        return (result * (1 + self._epsilon / 2 * wobble)).to(result.dtype)


@contextlib.contextmanager
def _module_state_kept(model: tf.PreTrainedModel) -> Iterator[Any]:
    """Some models keep position offsets or recurrent state on their modules, and a user's module may keep anything.

    Yields a function that says whether a user's module has counted or recorded its passes.
    """
    saved = [(vars(module), dict(vars(module))) for module in model.modules()]
    users = [(vars(module), _plain_state(module)) for module in users_modules(model)]
    try:
        yield lambda: any(_has_moved(now[name], value) for now, before in users for name, value in before.items())
    finally:
        for now, before in saved:
            now.update({name: before[name] for name in before if isinstance(now.get(name), Tensor)})
        for now, before in users:
            for name, value in before.items():
                if isinstance(value, list):
                    now[name][:] = value
                else:
                    now[name] = value


def _plain_state(module: torch.nn.Module) -> dict[str, Any]:
    return {name: copy.copy(value) for name, value in vars(module).items() if isinstance(value, int | float | list)}


def _has_moved(now: Any, before: Any) -> bool:
    return len(now) != len(before) if isinstance(before, list) else now != before
