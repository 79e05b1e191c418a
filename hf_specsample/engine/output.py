"""What the caller sees of each committed column: streaming, stopping, and the records that it asked for."""

from typing import Any

import torch
import transformers as tf
from torch import Tensor

from ..drafters.rows import Rows
from ..runners import compat
from ..runners.base import Prepared
from ..runners.ranks import Ranks
from .sampler import Column

# These read nothing but the ids, so they can run on the host's copy without waiting for a device.
_HOST_CRITERIA = (tf.MaxLengthCriteria, tf.MaxTimeCriteria, tf.EosTokenCriteria, tf.StopStringCriteria)
_RECORDS = ("scores", "logits", "attentions", "hidden_states")


class Output:
    def __init__(
        self, call: Prepared, rows: Rows, criteria: tf.StoppingCriteriaList, streamer: Any, ranks: Ranks
    ) -> None:
        self._call = call
        self._rows = rows
        self._criteria = criteria
        self._streamer = streamer
        self._ranks = ranks
        on_host = not rows.ids.is_cpu and all(type(criterion) in _HOST_CRITERIA for criterion in criteria)
        self._host_ids = rows.ids.cpu() if on_host else None
        config = call.config
        names = [name for name in _RECORDS if config.return_dict_in_generate and getattr(config, f"output_{name}")]
        if call.model.config.is_encoder_decoder:
            names += ["cross_attentions"] if "attentions" in names else []
            names = [f"decoder_{name}" if name in ("attentions", "hidden_states") else name for name in names]
        self._records: dict[str, tuple[Any, ...]] = dict.fromkeys(names, ())

    def put(self, column: Column) -> None:
        """One turn of plain `generate`'s loop, from the point where it has its tokens."""
        for name in self._records:
            self._records[name] += (getattr(column, name) if name in ("scores", "logits") else _layers(column, name),)
        tokens = torch.tensor(column.tokens, device="cpu")
        if self._host_ids is not None:
            self._host_ids = torch.cat([self._host_ids, tokens[:, None]], 1)
        ids = self._rows.ids if self._host_ids is None else self._host_ids
        stopped = self._criteria(ids, self._records.get("scores"))
        if self._streamer is not None:
            if hasattr(self._streamer, "put_origins"):
                self._streamer.put_origins(column.origins)
            self._streamer.put(tokens)
        self._rows.finish(self._ranks.agree(stopped).tolist())

    def result(self, cache: Any) -> Any:
        """What `generate` returns."""
        model, config, kwargs = self._call
        if not config.return_dict_in_generate:
            return self._rows.ids
        fields: dict[str, Any] = dict(self._records)
        for name in ("attentions", "hidden_states"):
            if f"decoder_{name}" in fields:
                fields[f"encoder_{name}"] = kwargs["encoder_outputs"].get(name)
        return compat.generate_output(model, cache, sequences=self._rows.ids, **fields)


def runs_users_code(criteria: tf.StoppingCriteriaList, streamer: Any) -> bool:
    return any(type(criterion) not in _HOST_CRITERIA for criterion in criteria) or streamer is not None


def _layers(column: Column, name: str) -> Any:
    """The hidden states or attentions that a pass over this column's token alone would have returned."""
    layers = getattr(column.scored.outputs, name)
    width = column.scored.logits.shape[1]
    if width == 1 or layers is None:
        return layers
    later_keys = width - 1 - column.place if name in ("attentions", "decoder_attentions") else 0

    def cut(layer: Tensor) -> Tensor:
        return layer[..., column.place : column.place + 1, : layer.shape[-1] - later_keys].clone()

    return tuple(None if layer is None else cut(layer) for layer in layers)
