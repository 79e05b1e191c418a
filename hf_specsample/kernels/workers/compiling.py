"""Compiling with Numba, through its cache on disk."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.errors import NumbaError
from numba.extending import register_jitable

from ... import notices
from ..faults import loading, warn_once

_WORKER = numba.types.void(numba.types.int64)  # it takes the address of its job

_refusals: dict[str, str] = {}  # what the compiler has refused once it would refuse again, as slowly


# For functions that only workers call. Nothing is compiled with fast math, which would let LLVM reorder sums.
helper = register_jitable(error_model="numpy", no_cfunc_wrapper=True)


def compiled(function: Callable[..., Any], variant: object = "") -> Any:
    """`function` as machine code with a C address. `variant` tells closures of one function apart."""
    # Numba names cache files and symbols after the function, and watches only the file that holds it.
    name = function.__qualname__ = f"{function.__name__}{variant}_{_digest()}"
    if name not in _refusals:
        try:
            with loading():
                return _through_cache(function, functools.partial(numba.cfunc, _WORKER, error_model="numpy"))
        except NumbaError as error:
            notices.survived("Numba", error)
            _refusals[name] = type(error).__name__
    raise RuntimeError(f"Numba cannot compile them: {_refusals[name]}")


def _through_cache(function: Callable[..., Any], compiler: Callable[..., Any]) -> Any:
    try:
        return compiler(cache=True)(function)
    except (NumbaError, MemoryError):
        raise
    except Exception as error:  # unpickling a damaged file can raise anything
        fault = notices.survived("the cache of compiled kernels", error)
    try:
        FunctionCache(function).flush()
        worker = compiler(cache=True)(function)
    except (RuntimeError, OSError):  # nowhere to keep a cache
        return compiler(cache=False)(function)
    warn_once(f"{fault}, and has been rebuilt.")
    return worker


@functools.cache
def _digest() -> str:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()[:8]
