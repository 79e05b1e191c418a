"""The counters at /metrics."""

from collections.abc import Callable, Mapping
from typing import Any

import prometheus_client as prometheus

_TOKENS = dict(
    prompt="Tokens of prompts, once for each choice.",
    cached="Tokens of prompts that were not read again.",
    completion="Tokens written.",
    accepted="Tokens written that came from a draft.",
)


class Metrics:
    def __init__(self, **gauges: Callable[[], int]) -> None:
        """Each of the `gauges` counts the replies that are in the state of its name."""
        self.registry = prometheus.CollectorRegistry()
        ours: dict[str, Any] = dict(namespace="hf_specsample", registry=self.registry)
        self.requests = prometheus.Counter("requests", "Requests answered.", ["route", "status"], **ours)
        self._tokens = {kind: prometheus.Counter(f"{kind}_tokens", words, **ours) for kind, words in _TOKENS.items()}
        for state, count in gauges.items():
            prometheus.Gauge(f"replies_{state}", f"Replies that are {state}.", **ours).set_function(count)

    def count(self, tokens: Mapping[str, int]) -> None:
        for kind, counter in self._tokens.items():
            counter.inc(tokens[kind])
