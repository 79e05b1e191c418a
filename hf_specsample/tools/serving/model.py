"""The target as the server's worker process sees it."""

import logging
import time
from typing import Any

import torch
from torch import Tensor

from ...config import options_in
from ...plugin.dispatch import last_stats
from ...plugin.entry import enable
from ...runners import compat
from ..text.escaping import one_line
from .guards import check_settings

log = logging.getLogger("hf_specsample.serving")

_WARM_UP_PROMPT = 64  # long enough for the kernels that read prompts
_WARM_UP_TOKENS = 8
_WARM_UP_OPTIONS = {"draft_length": 3}  # a tuned length might not run the draft at all


class ServedModel:
    """Stands in for `target`. Its `generate` checks a request, speculates, and logs the stats."""

    def __init__(self, target: Any, drafting: dict[str, Any]) -> None:
        """`drafting` holds the arguments of `generate` that choose the draft and the options."""
        self._arguments = dict(drafting)
        options = options_in(self._arguments.pop("speculative_config"))
        draft = self._arguments.pop("assistant_model", options.pop("draft", None))
        self._target = enable(target, draft, **options)
        self.device = compat.input_device(compat.base_model(target))  # an offloaded model's own is "meta"

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._target(*args, **kwargs)

    def warm_up(self) -> None:
        """Spare the first request the one-off costs, such as compiling the kernels."""
        if self._target.main_input_name != "input_ids":
            return
        length = min(_WARM_UP_PROMPT, (compat.context_size(self._target) or 2 * _WARM_UP_PROMPT) // 2)
        ids = torch.arange(length, device=self.device)[None]
        settings: dict[str, Any] = dict(
            max_new_tokens=_WARM_UP_TOKENS, eos_token_id=None, stop_strings=None, do_sample=False
        )
        settings |= dict(speculative_config=_WARM_UP_OPTIONS)
        self._target.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **settings, **self._arguments)

    def generate(self, **settings: Any) -> Any:
        """The server makes one call at a time, so the latest stats are this request's."""
        check_settings(settings)
        relay = _Relay(settings.get("streamer"))
        if settings.get("streamer") is not None:
            settings |= dict(streamer=relay, stopping_criteria=[relay])
        began = time.perf_counter()
        output = self._target.generate(**settings | self._arguments)
        ending = "" if relay.error is None else "; the client hung up"
        log.info("%s", one_line(f"Reply in {time.perf_counter() - began:.2f} s: {last_stats(self._target)}{ending}"))
        if relay.error is not None:
            raise relay.error
        return output


class _Relay:
    """The server's streamer raises once its client has gone. As a stopping criterion, this ends the call with stats."""

    def __init__(self, streamer: Any) -> None:
        self._streamer = streamer
        self.error: Exception | None = None

    def put(self, tokens: Tensor) -> None:
        try:
            self._streamer.put(tokens)
        except Exception as error:
            self.error = error

    def end(self) -> None:
        self._streamer.end()

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        return torch.full((len(input_ids),), self.error is not None, device=input_ids.device)
