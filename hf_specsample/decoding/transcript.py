"""The committed output: ids, streaming, stopping, and the per-token records that the caller asked for."""

from typing import Any

import torch
import transformers as tf
from torch import Tensor

from .. import compat
from ..models.ranks import Ranks
from ..models.target import Block
from .verifier import Column

# These read nothing but the ids, so they can run on the host's copy without waiting for a device.
_HOST_CRITERIA = (tf.MaxLengthCriteria, tf.MaxTimeCriteria, tf.EosTokenCriteria, tf.StopStringCriteria)


class Transcript:
    def __init__(
        self, ids: Tensor, config: tf.GenerationConfig, criteria: tf.StoppingCriteriaList, streamer: Any, ranks: Ranks
    ) -> None:
        self.ids = ids
        self.finished = [False] * len(ids)
        self._config, self._criteria, self._streamer, self._ranks = config, criteria, streamer, ranks
        on_host = not ids.is_cpu and all(type(criterion) in _HOST_CRITERIA for criterion in criteria)
        self._host_ids = ids.cpu() if on_host else None
        wanted = ("scores", "logits", "attentions", "hidden_states") if config.return_dict_in_generate else ()
        self._records: dict[str, tuple[Any, ...]] = {name: () for name in wanted if getattr(config, f"output_{name}")}
        self._cross_attentions: tuple[Any, ...] = ()

    @property
    def length(self) -> int:
        return self.ids.shape[1]

    @property
    def done(self) -> bool:
        return all(self.finished)

    def commit(self, column: Column, block: Block) -> None:
        """One turn of plain `generate`'s loop, from the point where it has its tokens."""
        self._record(column, block)
        tokens = torch.tensor(column.tokens, device="cpu")
        self.ids = torch.cat([self.ids, tokens[:, None].to(self.ids.device, non_blocking=True)], 1)
        if self._host_ids is not None:
            self._host_ids = torch.cat([self._host_ids, tokens[:, None]], 1)
        if self._streamer is not None:
            if hasattr(self._streamer, "put_origins"):
                self._streamer.put_origins(column.origins)
            self._streamer.put(tokens)
        stop = self._criteria(self.ids if self._host_ids is None else self._host_ids, self._records.get("scores"))
        self.finished = [was or now for was, now in zip(self.finished, self._ranks.agree(stop).tolist(), strict=True)]

    def output(self, model: tf.PreTrainedModel, model_kwargs: dict[str, Any]) -> Any:
        if not self._config.return_dict_in_generate:
            return self.ids
        fields: dict[str, Any] = dict(self._records)
        if model.config.is_encoder_decoder:
            for name in {"attentions", "hidden_states"} & set(fields):
                fields[f"decoder_{name}"] = fields.pop(name)
                fields[f"encoder_{name}"] = model_kwargs["encoder_outputs"].get(name)
            fields["cross_attentions"] = self._cross_attentions or None
        return compat.generate_output(model, compat.cache_in(model_kwargs), sequences=self.ids, **fields)

    def _record(self, column: Column, block: Block) -> None:
        for name in self._records:
            if name == "scores":
                value: Any = column.scores
            elif name == "logits":
                value = block.logits[column.place]
            else:
                value = block.layers(name, column.place)
            self._records[name] += (value,)
        if "attentions" in self._records and block.encoder_decoder:
            self._cross_attentions += (block.layers("cross_attentions", column.place),)
