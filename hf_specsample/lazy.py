"""Attributes that are computed when first read."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class lazy(functools.cached_property[T]):
    """Before Python 3.12, a `cached_property` has one lock for all instances.

    One call's slow set-up would hold up every other thread's, and for good in a child forked meanwhile.
    """

    def __init__(self, function: Callable[[Any], T]) -> None:
        super().__init__(function)
        self.lock = contextlib.nullcontext()
