"""A clock with set prices, so that a tuned length drafts on toy models and takes the same course on every run."""

import contextlib
import dataclasses
import math
import random
from unittest import mock

from hf_specsample.drafters.controller import TunedLength


@contextlib.contextmanager
def priced(step=0.05, column=0.02, jitter=0.0, seed=0):
    """In the block, a pass of the target takes 1 s and `column` more for each draft token, and a draft's step `step`.

    `jitter` is the spread of a random factor on each. A dear `step` or `column` gives rounds that draft nothing.
    """
    noise, finish = random.Random(seed), TunedLength.finish

    def at_set_prices(self, report):
        steps = [step * math.exp(noise.gauss(0, jitter)) for _ in report.steps]
        scoring = (1 + column * report.length) * math.exp(noise.gauss(0, jitter))
        finish(self, dataclasses.replace(report, steps=steps, scoring=scoring))

    with mock.patch.object(TunedLength, "finish", at_set_prices):
        yield
