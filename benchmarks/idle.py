"""A worker that does nothing, to time the cpu runner's layers without their products and attention."""

import functools

from hf_specsample.kernels.workers.compiling import compiled
from hf_specsample.kernels.workers.intrinsics import take_ticket


@functools.cache
def idle_worker():
    return compiled(_take_a_ticket)


def _take_a_ticket(address):
    take_ticket(address)  # the sign that it has run
