from ...kernels.conftest import attentions, fused_passes, nothing_warned_of, products  # noqa: F401
