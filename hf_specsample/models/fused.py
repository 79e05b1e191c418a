def fused_runner(d, r):
    return None
