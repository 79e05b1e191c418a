"""A clock that only the models move, so that every time in a report can be worked out beforehand."""

import time


class FakeClock:
    def __init__(self, monkeypatch):
        self.now = 0.0
        monkeypatch.setattr(time, "perf_counter", lambda: self.now)

    def charge(self, model, seconds):
        """Each pass of `model` costs `seconds`, or `seconds(tokens in the pass)`."""

        def advance(module, args, output):
            self.now += seconds(output.shape[1]) if callable(seconds) else seconds

        model.get_input_embeddings().register_forward_hook(advance)
