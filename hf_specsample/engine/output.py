"""What the caller sees of each committed column: streaming, stopping, and the records that it asked for."""

import sys
from typing import Any

import torch
import transformers as tf
from torch import Tensor

from ..runners import compat
from ..runners.base import Prepared
from ..runners.ranks import Ranks
from .rows import Ending, Rows
from .walk import Column, Record

# These read nothing but the ids, so they can run on the host's copy without waiting for a device.
_HOST_CRITERIA = (tf.MaxLengthCriteria, tf.MaxTimeCriteria, tf.EosTokenCriteria, tf.StopStringCriteria)
_RECORDS = ("scores", "logits", "attentions", "hidden_states")
_HOST = torch.device("cpu")


class Output:
    def __init__(
        self, call: Prepared, criteria: tf.StoppingCriteriaList, streamer: Any, device: torch.device, ranks: Ranks
    ) -> None:
        """`device` is that of the call's ids."""
        self._call, self._criteria, self._streamer, self._device, self._ranks = call, criteria, streamer, device, ranks
        self._is_on_host = all(type(criterion) in _HOST_CRITERIA for criterion in criteria)
        # Below this length, only an end-of-sequence token makes the criteria do anything.
        self._quiet_until = min(map(_quiet_until, criteria), default=sys.maxsize)
        config = call.config
        names = [name for name in _RECORDS if config.return_dict_in_generate and getattr(config, f"output_{name}")]
        if call.model.config.is_encoder_decoder:
            names += ["cross_attentions"] if "attentions" in names else []
            names = [f"decoder_{name}" if name in ("attentions", "hidden_states") else name for name in names]
        self._records: dict[str, tuple[Any, ...]] = dict.fromkeys(names, ())

    @property
    def records(self) -> bool:
        """Whether it needs every row's logits for every column, those of finished rows too."""
        return bool(self._records)

    @property
    def runs_users_code(self) -> bool:
        return not self._is_on_host or self._streamer is not None

    def put(self, column: Column) -> None:
        """One turn of plain `generate`'s loop, from the point where it has its tokens."""
        rows = column.rows
        for name in self._records:
            assert column.record is not None
            self._records[name] += (_recorded(column.record, name),)
        stopped = None
        if rows.length - rows.hidden >= self._quiet_until or not set(column.tokens).isdisjoint(rows.ending.stops):
            stopped = self._criteria(rows.ids(_HOST if self._is_on_host else self._device), self._records.get("scores"))
        if self._streamer is not None:
            if hasattr(self._streamer, "put_origins"):
                self._streamer.put_origins(column.origins)
            self._streamer.put(torch.tensor(column.tokens, device="cpu"))
        if stopped is not None:
            rows.finish(self._ranks.agree(stopped).tolist())

    def result(self, rows: Rows, cache: Any) -> Any:
        """What `generate` returns."""
        model, config, kwargs = self._call
        ids = rows.ids(_HOST).to(self._device)
        if not config.return_dict_in_generate:
            return ids
        fields: dict[str, Any] = dict(self._records)
        for name in ("attentions", "hidden_states"):
            if f"decoder_{name}" in fields:
                fields[f"encoder_{name}"] = kwargs["encoder_outputs"].get(name)
        return compat.generate_output(model, cache, sequences=ids, **fields)


def ending_of(criteria: tf.StoppingCriteriaList, config: tf.GenerationConfig, hidden: int = 0) -> Ending:
    """For a prompt with `hidden` columns that the criteria do not see."""
    stops = [
        token for one in criteria if type(one) is tf.EosTokenCriteria for token in one.eos_token_id.flatten().tolist()
    ]
    lengths = [one.max_length + hidden for one in criteria if type(one) is tf.MaxLengthCriteria]
    padding = compat.pad_token(config) if any(hasattr(one, "eos_token_id") for one in criteria) else None
    return Ending(stops, min(lengths, default=sys.maxsize // 2), padding)


def _quiet_until(criterion: Any) -> int:
    if type(criterion) is tf.MaxLengthCriteria:  # it also warns past the model's context
        return min(criterion.max_length, criterion.max_position_embeddings or sys.maxsize)
    return sys.maxsize if type(criterion) is tf.EosTokenCriteria else 0


def _recorded(record: Record, name: str) -> Any:
    """What a pass over this column's token alone would have given."""
    if name in ("scores", "logits"):
        return getattr(record.verdict, name)[:, record.place].clone()
    layers = getattr(record.scored.outputs, name)
    width = record.scored.logits.shape[1]
    if width == 1 or layers is None:
        return layers
    later_keys = width - 1 - record.column if name in ("attentions", "decoder_attentions") else 0

    def cut(layer: Tensor) -> Tensor:
        return layer[..., record.column : record.column + 1, : layer.shape[-1] - later_keys].clone()

    return tuple(None if layer is None else cut(layer) for layer in layers)
