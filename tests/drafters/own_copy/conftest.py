import pytest

from hf_specsample.drafters.own_copy import SelfDrafter
from hf_specsample.kernels import int4


@pytest.fixture
def roundings(monkeypatch):
    """An entry for each matrix that has been rounded."""
    calls, round_into = [], int4.round_into
    monkeypatch.setattr(int4, "round_into", lambda *args: calls.append(None) or round_into(*args))
    return calls


@pytest.fixture
def module_rounds(monkeypatch):
    """The runner's name for each round that the copy did not draft on the cpu runner."""
    names, choose = [], SelfDrafter._runner

    def recording(*args):
        if (runner := choose(*args)).name != "cpu":
            names.append(runner.name)
        return runner

    monkeypatch.setattr(SelfDrafter, "_runner", recording)
    return names
