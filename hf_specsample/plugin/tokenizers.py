"""Whether two tokenizers can stand in for each other."""

from typing import Any


def same_tokens(first: Any, second: Any) -> bool:
    """Whether both tokenizers give the same ids. One may have added tokens, such as a chat's markers, besides."""
    if first is second:
        return True
    small, large = sorted((first, second), key=len)
    few, many = small.get_vocab(), large.get_vocab()
    return few.items() <= many.items() and many.keys() - few.keys() <= large.get_added_vocab().keys()
