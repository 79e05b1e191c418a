"""The CPU kernels, which know tensors and no models. Callers reach Numba only through `faults`."""
