"""The one reader of prompts, for `distill` and `bench`."""

from .example import Example
from .sources import read_examples

__all__ = ["Example", "read_examples"]
