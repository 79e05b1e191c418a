"""A transformers decoder as a network for the cpu runner."""

import functools

import torch
import transformers as tf
from torch import Tensor

from ...kernels.stack import STATES, Stack
from .. import compat
from .description import PER_LAYER, Describer, angles
from .runner import Fused
from .swap import scoring


class FusedDecoder(Fused):
    """For a model of a known family, or a rounded view of one. It raises `Unfit` if the kernels cannot run it.

    The embeddings, the rotary angles and the output layer are the model's own modules.
    """

    def __init__(self, model: tf.PreTrainedModel) -> None:
        self._decoder = decoder = model.get_decoder()
        self._output, self._finished = model.get_output_embeddings(), functools.partial(compat.finished_logits, model)
        self._placeholders = compat.placeholders(model)
        is_by_kind = compat.accepts(decoder.rotary_emb, "layer_type")
        self._kinds = sorted(set(decoder.config.layer_types)) if is_by_kind else [None]
        self._per_layer = getattr(decoder, "hidden_size_per_layer_input", 0) * decoder.config.num_hidden_layers
        states = torch.zeros((1, 1, decoder.config.hidden_size), dtype=model.dtype, device="cpu")
        like = {STATES: states[0]} | self._angles(states, torch.zeros((1, 1), dtype=torch.long, device="cpu"))
        like |= {PER_LAYER: states.new_empty(0, self._per_layer)} if self._per_layer else {}
        describer = Describer(model, like)
        self.stack = Stack(describer.layers(), like, describer.norm(decoder.norm))

    def begin(self, ids: Tensor, states: Tensor | None, positions: Tensor) -> dict[str, Tensor]:
        decoder, ids = self._decoder, ids[None]
        for token, stand_in in self._placeholders.items():
            ids = ids.masked_fill(ids == token, stand_in)
        inputs = decoder.embed_tokens(ids)
        if "embedding_multiplier" in vars(decoder):
            inputs = inputs * decoder.embedding_multiplier
        inputs = inputs.to(self.stack.dtype).contiguous()
        given = {STATES: inputs[0]} | self._angles(inputs, positions[None])
        if self._per_layer:
            per_layer = decoder.project_per_layer_inputs(inputs, decoder.get_per_layer_inputs(ids, inputs))
            given[PER_LAYER] = per_layer[0].flatten(1)
        return given

    def finish(self, last: Tensor) -> tuple[Tensor, dict[int, Tensor]]:
        with scoring():  # however many rows there are
            return self._finished(self._output(last)), {}

    def _angles(self, inputs: Tensor, positions: Tensor) -> dict[str, Tensor]:
        given: dict[str, Tensor] = {}
        for kind in self._kinds:
            turns = self._decoder.rotary_emb(inputs, positions, *([kind] if kind else []))
            given |= {name: turn[0].contiguous() for name, turn in zip(angles(kind), turns, strict=True)}
        return given
