import contextlib


def fast_products(models):
    return contextlib.nullcontext()
