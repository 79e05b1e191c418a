"""The seconds of a call that streams no tokens."""

import time


def timed(function, *args, **kwargs):
    """Its result and its seconds."""
    began = time.perf_counter()
    result = function(*args, **kwargs)
    return result, time.perf_counter() - began


def seconds(function, *args, **kwargs):
    return timed(function, *args, **kwargs)[1]
