"""A clock with set prices, so that a tuned length drafts on toy models and takes the same course on every run."""

import contextlib
import functools
import math
import random
from unittest import mock

from hf_specsample.drafters.guarded import Guarded
from hf_specsample.drafters.own_copy import SelfDrafter
from hf_specsample.engine import drafting
from hf_specsample.engine.planning.clock import Clock
from hf_specsample.engine.planning.planner import Planner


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
def priced(step=0.05, column=0.02, jitter=0.0, seed=0, copy=None):
    """In the block, a pass of the target takes 1 s and `column` more for each further token.

    Every drafter that is not free takes `step` for each token. A dear `step` or `column` gives rounds with no draft.
    The 4-bit copy takes `copy` for each pass, or else `step`.
    """
    time = Time(jitter, seed)
    observe, propose, step_copy = Planner.observe, Guarded.propose, SelfDrafter._step

    def after_a_pass(planner, draft, scored):
        time.spend(1 + column * (scored.real.shape[1] - 1))
        observe(planner, draft, scored)

    def in_steps(drafter, draft):
        if drafter.is_free or drafter.name == SelfDrafter.name:
            return propose(drafter, draft)
        add = draft.add_drawn

        def add_after_steps(tokens, *args, **kwargs):
            time.spend(step * tokens.shape[1])
            add(tokens, *args, **kwargs)

        with mock.patch.object(draft, "add_drawn", add_after_steps):
            propose(drafter, draft)
        if not draft.length:
            time.spend(step)

    def in_a_pass(*arguments):
        time.spend(step if copy is None else copy)
        step_copy(*arguments)

    with (
        mock.patch.object(SelfDrafter, "_step", in_a_pass),
        mock.patch.object(drafting, "Clock", functools.partial(HostClock, now=time)),
        mock.patch.object(Planner, "observe", after_a_pass),
        mock.patch.object(Guarded, "propose", in_steps),
    ):
        yield
