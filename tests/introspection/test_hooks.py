"""Wherever a hook keeps its switch or its count, a change is seen and can be put back."""

import collections
import functools
import types

import pytest
import torch

from hf_specsample.introspection.hooks import state_saved, summary

STEERING = False
CALLS = 0


def is_steering():
    return STEERING


def in_a_global():
    return lambda *_: STEERING, lambda on: globals().update(STEERING=on)


def in_a_function_that_it_calls():
    return lambda *_: is_steering(), lambda on: globals().update(STEERING=on)


def in_a_callable_objects_global():
    hook = type("Hook", (), {"__call__": lambda *_: STEERING})()
    return hook, lambda on: globals().update(STEERING=on)


def in_a_partials_argument():
    state = {"on": False}
    return functools.partial(lambda state, *_: state["on"], state), lambda on: state.update(on=on)


def in_a_partials_keyword():
    state = types.SimpleNamespace(on=False)
    return functools.partial(lambda *_, state: state.on, state=state), lambda on: setattr(state, "on", on)


def in_a_default():
    state = collections.OrderedDict(on=False)
    return lambda *_, state=state: state["on"], lambda on: state.update(on=on)


def in_a_list():
    box = [False]
    return lambda *_: box[0], lambda on: box.__setitem__(0, on)


def in_a_vector():
    direction = torch.zeros(4)
    return torch.no_grad()(lambda *_: direction), direction.fill_


@pytest.mark.parametrize("make", [value for name, value in dict(globals()).items() if name.startswith("in_")])
def test_a_switch_is_seen(make):
    hook, switch = make()
    off = summary(hook)
    switch(True)
    on = summary(hook)
    switch(False)
    assert on != off == summary(hook)


def test_counts_are_put_back():
    counter, seen = collections.Counter(old=2), []

    def hook(log, name):
        global CALLS
        CALLS += 1
        counter[name] += 1
        log.append(name)

    bound = functools.partial(hook, seen)
    before, restore = CALLS, state_saved([bound])
    bound("old")
    bound("new")
    restore()
    assert (CALLS, counter, seen) == (before, {"old": 2}, [])
