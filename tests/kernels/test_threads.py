"""The kernels use all of torch's threads, with or without its OpenMP."""

import ctypes
import os
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch

from hf_specsample.kernels import threads
from hf_specsample.kernels.workers import jobs

from ..runners.cpu.reading import logits_of
from .samples import llama


def test_without_openmp_a_team_gives_the_same_bits(monkeypatch):
    """As on Windows, and after a fork."""
    model, record, teams = llama("llama", vocab_size=256).bfloat16(), jobs.record, []
    expected = logits_of(model, [20, 27, 30])

    def recording(layout, **fields):
        made = record(layout, **fields)
        teams.extend([made] * (layout is jobs.TEAM))
        return made

    monkeypatch.setattr(threads, "_usable_openmp", lambda: None)
    monkeypatch.setattr(jobs, "record", recording)
    torch.set_num_threads(3)
    for _ in range(5):
        assert torch.equal(logits_of(model, [20, 27, 30]), expected)
    assert teams and all(team["offers"][0] and team["is_over"][0] for team in teams)


def test_ctrl_c_between_two_helpers_waits_for_the_pass_that_the_first_may_lead(monkeypatch):
    def submit(work):
        if begun:
            raise KeyboardInterrupt
        begun.append(pool.submit(work))
        return begun[0]

    def recording(layout, **fields):
        made = record(layout, **fields)
        teams.extend([made] * (layout is jobs.TEAM))
        return made

    model, pool, record, begun, teams = llama(vocab_size=256), threads._pool(os.getpid()), jobs.record, [], []
    logits_of(model, [20])
    monkeypatch.setattr(threads, "_usable_openmp", lambda: None)
    monkeypatch.setattr(threads, "_pool", lambda _: types.SimpleNamespace(submit=submit))
    monkeypatch.setattr(jobs, "record", recording)
    torch.set_num_threads(3)
    with pytest.raises(KeyboardInterrupt):
        logits_of(model, [200])
    assert begun[0].done() and teams[0]["is_over"][0]


def test_a_pass_does_not_wait_for_threads_that_never_come(monkeypatch):
    """As when other programs have their cores."""
    model = llama("llama", vocab_size=256).bfloat16()
    expected = logits_of(model, [20, 27, 30])

    def alone(worker, job, *_):
        ctypes.CFUNCTYPE(None, ctypes.c_int64)(worker)(job)

    monkeypatch.setattr(threads, "_usable_openmp", lambda: alone)
    torch.set_num_threads(3)
    assert torch.equal(logits_of(model, [20, 27, 30]), expected)


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs LD_PRELOAD and a C compiler")
def test_a_preloaded_openmp_is_the_one_that_is_used(tmp_path):
    library = tmp_path / "libother.so"
    command = ["cc", "-shared", "-fPIC", "-xc", "-o", library, "-"]
    subprocess.run(command, input=b"void GOMP_parallel(void (*f)(void *), void *data) { f(data); }", check=True)
    program = f"""
import ctypes
from hf_specsample.kernels import threads
found, preloaded = threads._openmp(), ctypes.CDLL({str(library)!r}).GOMP_parallel
assert ctypes.c_size_t.from_buffer(found).value == ctypes.c_size_t.from_buffer(preloaded).value
"""
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"LD_PRELOAD": str(library)}, check=True)


def test_another_process_with_other_threads_and_passes_gives_the_same_bits(tmp_path):
    program = f"""
import torch
from tests.kernels.test_threads import llama, logits_of
torch.set_num_threads(3)
torch.save(logits_of(llama(vocab_size=256).bfloat16(), [100, 101, 102, 110]), {str(tmp_path / "logits")!r})
"""
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[2], check=True)
    assert torch.equal(torch.load(tmp_path / "logits"), logits_of(llama(vocab_size=256).bfloat16(), [100, 105, 110]))
