"""Running a worker on several threads without fighting torch's."""

import ctypes
import functools
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

_PROCESS = os.getpid()


def launcher() -> int:
    """The address of `GOMP_parallel` in torch's own OpenMP, or 0.

    Sharing that pool matters: its threads spin for a while after each operation, and would slow any others down.
    """
    return ctypes.cast(_usable_openmp(), ctypes.c_void_p).value or 0


def run(worker: Any, job: Any, threads: int) -> None:
    """Call `worker` on `job` from each of `threads` threads. They share the work out themselves."""
    address = ctypes.addressof(job)
    if threads == 1:
        worker.ctypes(address)
    elif parallel := _usable_openmp():
        parallel(worker.address, address, threads, 0)
    else:
        helpers = [_pool(os.getpid()).submit(lambda: worker.ctypes(ctypes.addressof(job))) for _ in range(threads - 1)]
        try:
            worker.ctypes(address)
        finally:
            for helper in helpers:
                helper.result()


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
