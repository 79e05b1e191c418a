import pytest

from hf_specsample.kernels import attention, faults, linear, stack


def _spy(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(args) or function(*args, **kwargs))
    return calls


@pytest.fixture
def products(monkeypatch):
    """The arguments of each product that a single `Linear` or `Conv1D` has given to the kernels."""
    return _spy(monkeypatch, linear, "product")


@pytest.fixture
def attentions(monkeypatch):
    return _spy(monkeypatch, attention, "attend")


@pytest.fixture
def fused_passes(monkeypatch):
    """The arguments of each call of the kernels for whole layers."""
    return _spy(monkeypatch, stack.Stack, "run")


@pytest.fixture(autouse=True)
def nothing_warned_of(monkeypatch):
    monkeypatch.setattr(faults, "_warned", set())
