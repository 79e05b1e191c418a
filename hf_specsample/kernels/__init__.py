"""CPU fast paths. `swap` and `draft` are the way in, and need no extra: they reach Numba only through `faults`."""
