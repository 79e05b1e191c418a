"""A clock that only the models move, so that every time in a report can be worked out beforehand."""

import time
from dataclasses import replace


def trusting(modes):
    """The clock is a hook on the target, which would otherwise mean single steps."""

    def trusted(mode):
        config = mode.arguments["speculative_config"] | dict(trust_hooks=True)
        return replace(mode, arguments=mode.arguments | dict(speculative_config=config))

    return [mode if mode.stock else trusted(mode) for mode in modes]


class FakeClock:
    def __init__(self, monkeypatch):
        self._charges = []
        monkeypatch.setattr(time, "perf_counter", lambda: self.now)

    @property
    def now(self):
        return float(sum(self._charges))

    def charge(self, model, seconds):
        """Each pass of `model` costs `seconds`, or `seconds(tokens in the pass)`."""

        def advance(module, args, output):
            self._charges.append(seconds(output.shape[1]) if callable(seconds) else seconds)

        model.get_input_embeddings().register_forward_hook(advance)
