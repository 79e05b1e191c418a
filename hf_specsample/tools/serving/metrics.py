"""The counters at /metrics."""

from collections.abc import Callable

import prometheus_client as prometheus

from .replies import Counts

_TOKENS = dict(
    prompt=("prompt_tokens", "Tokens of prompts, once for each choice."),
    cached=("cached_tokens", "Tokens of prompts that were not read again."),
    tokens=("completion_tokens", "Tokens written."),
    accepted=("accepted_tokens", "Tokens written that came from a draft."),
)


class Metrics:
    def __init__(self, **gauges: Callable[[], int]) -> None:
        """Each of the `gauges` counts the replies that are in the state of its name."""
        self.registry = prometheus.CollectorRegistry()
        ours = dict(namespace="hf_specsample", registry=self.registry)
        self.requests = prometheus.Counter("requests", "Requests answered.", ["route", "status"], **ours)  # type: ignore[arg-type]
        self._tokens = {count: prometheus.Counter(*words, **ours) for count, words in _TOKENS.items()}  # type: ignore[arg-type]
        for state, count in gauges.items():
            prometheus.Gauge(f"replies_{state}", f"Replies that are {state}.", **ours).set_function(count)  # type: ignore[arg-type]

    def count_tokens(self, counts: Counts) -> None:
        for name, counter in self._tokens.items():
            counter.inc(getattr(counts, name))
