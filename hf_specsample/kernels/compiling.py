"""Compiling with Numba, through its cache on disk."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

# A worker takes the address of its job, an array of integers.
WORKER = numba.types.void(numba.types.int64)


def compiled(function: Callable[..., Any], signature: Any, *, variant: object = "", fastmath: bool = False) -> Any:
    """`function` as machine code with a C address. `variant` tells closures of one function apart."""
    # Numba names cache files and symbols after the function, and watches only the file that holds it.
    function.__qualname__ = f"{function.__name__}{variant}_{_digest()}"
    options = dict(error_model="numpy", fastmath={"reassoc", "contract", "nsz", "arcp"} if fastmath else False)
    try:
        return numba.cfunc(signature, cache=True, **options)(function)
    except (RuntimeError, OSError):  # nowhere to keep a cache
        return numba.cfunc(signature, **options)(function)


@functools.cache
def _digest() -> str:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()[:8]
