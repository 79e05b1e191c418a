"""Running a worker on several threads without fighting torch's.

Sharing torch's OpenMP pool matters: its threads spin for a while after each operation, and would slow any others down.
"""

import contextlib
import ctypes
import functools
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from .workers import jobs
from .workers.team import team_worker

_PROCESS = os.getpid()


def run(worker: Any, job: np.ndarray) -> None:
    """Call `worker` on `job` from each of torch's threads. They share the work out themselves."""
    threads = job["threads"] = torch.get_num_threads()
    if threads == 1:
        worker.ctypes(job.ctypes.data)
    elif parallel := _usable_openmp():
        parallel(worker.address, job.ctypes.data, threads, 0)
    else:
        with contextlib.ExitStack() as ending:
            try:
                for _ in range(threads - 1):
                    ending.callback(_pool(os.getpid()).submit(lambda: worker.ctypes(job.ctypes.data)).result)
            finally:  # a helper may have begun the job, whose memory an exception would free under it
                worker.ctypes(job.ctypes.data)
    _check(job)


def run_leading(worker: Any, job: np.ndarray) -> None:
    """Call `worker` on one thread. It offers each of its steps to the others."""
    team = jobs.record(jobs.TEAM, leader=worker.address, whole=job.ctypes.data, give_way=_give_way())
    jobs.fill(job, threads=torch.get_num_threads(), team=team.ctypes.data)
    run(team_worker(), team)
    _check(job)


def _check(job: np.ndarray) -> None:
    """A worker cannot raise. One that is denied its scratch memory leaves without a ticket."""
    if not job["ticket"][0]:
        raise MemoryError("a CPU kernel could not allocate its scratch memory")


def _usable_openmp() -> Any:
    return _openmp() if os.getpid() == _PROCESS else None  # its threads do not survive a fork


@functools.cache
def _openmp() -> Any:
    """`GOMP_parallel` as torch finds it: in a preloaded library first. Its OpenMP on Windows has none."""
    if os.name != "posix":
        return None
    for library in (None, sys.modules["torch._C"].__file__):
        if parallel := getattr(ctypes.CDLL(library), "GOMP_parallel", None):
            parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
            parallel.restype = None
            return parallel
    return None


@functools.cache
def _give_way() -> int:
    function = ctypes.CDLL(None).sched_yield if os.name == "posix" else ctypes.CDLL("kernel32").SwitchToThread
    return ctypes.c_size_t.from_buffer(function).value


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix=f"hf_specsample-{process}")
