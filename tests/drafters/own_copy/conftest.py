import pytest
from hf_specsample.self_draft import drafter

from hf_specsample.kernels import int4


def _spy(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(None) or function(*args))
    return calls


@pytest.fixture
def roundings(monkeypatch):
    """An entry for each matrix that has been rounded."""
    return _spy(monkeypatch, int4, "round_into")


@pytest.fixture
def module_rounds(monkeypatch):
    """An entry for each round that did not take the fused step."""
    return _spy(monkeypatch, drafter, "module_steps")
