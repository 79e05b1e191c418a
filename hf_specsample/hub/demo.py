"""Where scripts written for release 0.1.0 import the demo from."""

from ..demo import main

__all__ = ["main"]
