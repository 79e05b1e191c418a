"""Settings that may be missing, one value or several, such as `eos_token_id`."""

from typing import Any


def as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
