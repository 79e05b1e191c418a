import functools
import importlib.util
import os
import sys

import numpy as np
import pytest
import torch
from hf_specsample.kernels.draft import fused_draft

from hf_specsample.kernels import faults, linear, threads
from hf_specsample.kernels.workers import compiling, jobs

from .. import toys
from ..oracle import SAMPLED, assert_same, plain, speculative
from .samples import llama


@pytest.fixture
def pair(monkeypatch):
    monkeypatch.setattr("hf_specsample.kernels.draft.SMALLEST", 0)
    return llama(), llama()


@pytest.fixture
def worker_from(tmp_path, monkeypatch):
    """Compiles a one-line worker as a new process would, with its cache in `tmp_path`."""
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiling, "_refusals", {})
    path = tmp_path / "own_worker.py"

    def compile_afresh(body="address + 1"):
        if not path.exists():
            path.write_text(f"def work(address):\n    {body}\n")
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, path.stem, module)
        spec.loader.exec_module(module)
        return compiling.compiled(module.work)

    return compile_afresh


def our_warnings(recwarn):
    return [str(warning.message) for warning in recwarn if str(warning.message).startswith("hf_specsample")]


def test_without_numba_everything_works_with_one_hint_until_it_is_installed(pair, monkeypatch, recwarn, survived):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "numba", None)
        assert_same(*pair, **toys.prompts(), **SAMPLED)
    (warning,) = our_warnings(recwarn)
    assert "`cpu` extra" in warning and survived
    assert fused_draft(pair[1]) is not None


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


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_damaged_cache_is_rebuilt(suffix, worker_from, tmp_path, survived):
    assert [worker_from().cache_hits for _ in range(2)] == [0, 1]
    next(tmp_path.rglob(f"*.{suffix}")).write_bytes(b"")
    with pytest.warns(UserWarning, match="has been rebuilt"):
        worker_from()
    assert worker_from().cache_hits == 1


def test_what_the_compiler_refuses_is_not_compiled_again(worker_from, survived):
    for _ in range(2):
        with pytest.raises(RuntimeError, match="cannot compile"):
            worker_from("address.no_such_thing")
    assert len(survived) == 1


def test_an_odd_default_dtype_and_device(pair, fused_passes):
    inputs = toys.prompts()
    expected = plain(pair[0], **inputs)
    torch.set_default_dtype(torch.float64)
    try:
        assert torch.equal(speculative(*pair, **inputs), expected) and fused_passes
        with torch.device("meta"):
            logits = fused_draft(pair[0]).text().read(expected, None)
    finally:
        torch.set_default_dtype(torch.float32)
    assert logits.is_cpu and logits.isfinite().all()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_is_forked_during_a_compilation_does_not_wait_for_its_lock(survived):
    with faults.loading():
        if not (child := os.fork()):
            os._exit(faults.attempt(functools.partial(faults.kernel_module, "paths")) is not None)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_worker_that_is_denied_its_memory_raises():
    matrices = np.zeros(1, jobs.MATRIX)
    job = jobs.record(jobs.PRODUCT, matrices=matrices.ctypes.data, count=1, rows=1, width=16, depth=1 << 58)
    with pytest.raises(MemoryError):
        threads.run(linear.worker_for(torch.float32, is_prompt=False), job)
