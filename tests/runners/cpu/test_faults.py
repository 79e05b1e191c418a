"""Whatever goes wrong on the way to the kernels costs speed, never the call."""

import sys

import pytest
import torch

from hf_specsample.drafters.draft_model import DraftModel, DraftOptions
from hf_specsample.kernels import faults, linear
from hf_specsample.memory import memory_of
from hf_specsample.runners.texts import Excerpt, Text

from ... import toys
from ...kernels.samples import llama
from ...oracle import SAMPLED, assert_same, plain, speculative


@pytest.fixture
def pair(monkeypatch):
    monkeypatch.setattr("hf_specsample.drafters.draft_model.SMALLEST", 0)
    return llama(), llama()


def our_warnings(recwarn):
    return [str(warning.message) for warning in recwarn if str(warning.message).startswith("hf_specsample")]


def test_without_numba_everything_works_with_one_hint_until_it_is_installed(pair, monkeypatch, recwarn, survived):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "numba", None)
        assert_same(*pair, **toys.prompts(), **SAMPLED)
    (warning,) = our_warnings(recwarn)
    assert "`cpu` extra" in warning and survived
    assert not memory_of(pair[1]).copies
    assert assert_same(*pair, **toys.prompts(), **SAMPLED).runner == "cpu"
    assert 8 in memory_of(pair[1]).copies


def test_a_failed_compilation_costs_speed_and_is_tried_again(pair, monkeypatch, recwarn, survived, fused_passes):
    def fail(*_):
        raise OSError("no space left")

    with monkeypatch.context() as patch:
        patch.setattr(linear, "dots_worker", fail)
        assert_same(*pair, **toys.prompts(), **SAMPLED)
    (warning,) = our_warnings(recwarn)
    assert "no space left" in warning and survived[0].exc_info and not fused_passes
    assert_same(*pair, **toys.prompts(), **SAMPLED)
    assert fused_passes


def test_an_interrupted_compilation_leaves_nothing_behind(pair, monkeypatch, fused_passes):
    def interrupt(*_):
        with faults.loading():
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(linear, "dots_worker", interrupt)
        speculative(*pair, **toys.prompts())
    assert not any("forward" in vars(module) for module in pair[0].modules())
    assert_same(*pair, **toys.prompts(), **SAMPLED)
    assert fused_passes


def test_an_odd_default_dtype_and_device(pair, fused_passes):
    inputs = toys.prompts()
    expected = plain(pair[0], **inputs)
    torch.set_default_dtype(torch.float64)
    try:
        assert torch.equal(speculative(*pair, **inputs), expected) and fused_passes
        with torch.device("meta"), torch.no_grad():
            model = DraftModel(pair[0], DraftOptions(depth=5, kernels=True, may_round=True))
            logits = model.run(Excerpt.of([Text(expected[0].tolist())], [expected.shape[1]], expected.device)).logits
    finally:
        torch.set_default_dtype(torch.float32)
    assert 8 in memory_of(pair[0]).copies and logits.is_cpu and logits.isfinite().all()
