"""Running a worker on several threads without fighting torch's."""

import ctypes
import functools
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

_PROCESS = os.getpid()


def launcher() -> int:
    """The address of `GOMP_parallel` in torch's own OpenMP, or 0.

    Sharing that pool matters: its threads spin for a while after each operation, and would slow any others down.
    """
    parallel = _usable_openmp()
    return 0 if parallel is None else ctypes.c_size_t.from_buffer(parallel).value


def run(worker: Any, job: np.ndarray) -> None:
    """Call `worker` on `job` from each of torch's threads. They share the work out themselves."""
    threads = job["threads"] = torch.get_num_threads()
    if threads == 1:
        worker.ctypes(job.ctypes.data)
    elif parallel := _usable_openmp():
        parallel(worker.address, job.ctypes.data, threads, 0)
    else:
        helpers = [_pool(os.getpid()).submit(lambda: worker.ctypes(job.ctypes.data)) for _ in range(threads - 1)]
        try:
            worker.ctypes(job.ctypes.data)
        finally:
            for helper in helpers:
                helper.result()
    _check(job)


def run_alone(worker: Any, job: np.ndarray) -> None:
    worker.ctypes(job.ctypes.data)
    _check(job)


def _check(job: np.ndarray) -> None:
    """A worker cannot raise. One that is denied its scratch memory leaves without a ticket."""
    if not job["ticket"][0]:
        raise MemoryError("a CPU kernel could not allocate its scratch memory")


def _usable_openmp() -> Any:
    return _openmp() if os.getpid() == _PROCESS else None  # its threads do not survive a fork


@functools.cache
def _openmp() -> Any:
    try:
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.argtypes, parallel.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return parallel


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix=f"hf_specsample-{process}")
