"""Checking `predicted_ids`."""

import operator
from typing import Any

_EXPECTED = "predicted_ids must have a sequence of token ids for each row, such as tokenizer([text]).input_ids"


def predictions_in(given: Any, vocab: int) -> list[list[int]] | None:
    """One for each row. A row's may be None, and a single row's needs no list around it."""
    if given is None:
        return None
    try:
        rows = _as_list(given)
        if not rows or (hasattr(rows[0], "__index__") and not hasattr(rows[0], "__len__")):
            rows = [rows]
        predictions = [[] if row is None else list(map(operator.index, _as_list(row))) for row in rows]
    except TypeError:
        raise TypeError(_EXPECTED) from None
    for token in (token for row in predictions for token in row):
        if token < 0 or 0 < vocab <= token:
            raise ValueError(f"predicted_ids has the id {token}, which is not among the model's {vocab:,}")
    return predictions


def _as_list(values: Any) -> list[Any]:
    if isinstance(values, str | bytes):
        raise TypeError
    return list(values.tolist() if hasattr(values, "tolist") else values)
