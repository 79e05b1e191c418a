"""A clock with set prices, so that a tuned length drafts on toy models and takes the same course on every run."""

import contextlib
import functools
import math
import random
from unittest import mock

from hf_specsample.decoding import decode
from hf_specsample.drafters.model import ModelDrafter
from hf_specsample.decoding.target import Target
from hf_specsample.planning.clock import Clock


class Time:
    """It passes only when told to. `jitter` is the spread of a random factor on each duration."""

    def __init__(self, jitter=0.0, seed=0):
        self.seconds, self.jitter, self.random = 0.0, jitter, random.Random(seed)

    def __call__(self):
        return self.seconds

    def spend(self, seconds):
        self.seconds += seconds * math.exp(self.random.gauss(0, self.jitter))


class HostClock(Clock):
    """Simulated devices have no time of their own."""

    def __init__(self, device, now):
        super().__init__(type(device)("cpu"), now)


@contextlib.contextmanager
def priced(step=0.05, column=0.02, jitter=0.0, seed=0):
    """In the block, a pass of the target takes 1 s and `column` more for each further token, and a draft's `step`.

    A dear `step` or `column` gives rounds that draft nothing.
    """
    time = Time(jitter, seed)

    def charging(owner, name, price):
        method = getattr(owner, name)

        def charged(self, ids):
            time.spend(price(self, ids))
            return method(self, ids)

        return mock.patch.object(owner, name, charged)

    def pass_price(target, ids):
        return 1 + column * (ids.shape[1] - target.length - 1)

    with (
        mock.patch.object(decode, "Clock", functools.partial(HostClock, now=time)),
        charging(Target, "read", pass_price),
        charging(Target, "score", pass_price),
        charging(ModelDrafter, "logits", lambda *_: step),
    ):
        yield
