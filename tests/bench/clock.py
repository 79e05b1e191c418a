"""A clock that only the models move, so that every time in a report can be worked out beforehand."""

import time


class FakeClock:
    def __init__(self, monkeypatch):
        self._charges = []  # a float that a hook changes would pass for a setting, and have the model checked anew
        monkeypatch.setattr(time, "perf_counter", lambda: self.now)

    @property
    def now(self):
        return float(sum(self._charges))

    def charge(self, model, seconds):
        """Each pass of `model` costs `seconds`, or `seconds(tokens in the pass)`."""

        def advance(module, args, output):
            self._charges.append(seconds(output.shape[1]) if callable(seconds) else seconds)

        model.get_input_embeddings().register_forward_hook(advance)
