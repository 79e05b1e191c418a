"""Replaying a draft's step as a CUDA graph, as launching its kernels one by one costs more than running them."""
