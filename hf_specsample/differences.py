"""Where texts part."""

from collections.abc import Sequence


def shared_length(*texts: Sequence[object]) -> int:
    """How many tokens or characters they all begin with, which is also the place of the first difference."""
    for place, items in enumerate(zip(*texts, strict=False)):
        if len(set(items)) > 1:
            return place
    return min(map(len, texts))
