import importlib.util
import os
import sys

import numpy as np
import pytest
import torch

from hf_specsample.kernels import faults, linear, threads
from hf_specsample.kernels.workers import compiling, jobs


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


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_is_forked_during_a_compilation_does_not_wait_for_its_lock(survived):
    def load():
        with faults.loading():
            return True

    assert faults.attempt(load)
    with faults.loading():
        if not (child := os.fork()):
            os._exit(faults.attempt(load) is not None)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_worker_that_is_denied_its_memory_raises():
    matrices = np.zeros(1, jobs.MATRIX)
    job = jobs.record(jobs.PRODUCT, matrices=matrices.ctypes.data, count=1, rows=1, width=16, depth=1 << 58)
    with pytest.raises(MemoryError):
        threads.run(linear.worker_for(torch.float32, is_prompt=False), job)
