"""Rounding a model's matrices for the CPU kernels."""

import functools
from collections.abc import Hashable
from typing import Any, Literal

import torch
import transformers as tf
from torch import Tensor, nn

from ... import notices
from ...kernels import int4, int8
from .. import compat
from ..copies import Copy, up_to_date
from ..projections import Projection, projections_of
from .progress import progress_bar
from .rounded import RoundedModel

_CPU = torch.device("cpu")
_TOKENS = 48  # of the made-up text
_COMMONEST, _RAREST = 1 / 256, 0.9  # its ids, as shares of the vocabulary; special tokens are first or last


def rounded_model(model: nn.Module, bits: Literal[4, 8]) -> RoundedModel:
    """The first call rounds all matrices, and later ones those whose weights have changed."""
    projections = projections_of(model)
    empty, fill = (int4.empty_matrices, _to_four_bits) if bits == 4 else (int8.empty_matrices, _to_eight_bits)
    matrices = up_to_date(model, bits, _CPU, projections, empty, functools.partial(fill, model, projections))
    return RoundedModel(model, projections, matrices)


def _to_eight_bits(model: Any, projections: list[Projection], copy: Copy, waiting: dict[int, Hashable]) -> None:
    for index, mark in waiting.items():
        copy.marks[index] = None
        int8.round_into(copy.matrices[index], projections[index].weight())
        copy.marks[index] = mark


def _to_four_bits(model: Any, projections: list[Projection], copy: Copy, waiting: dict[int, Hashable]) -> None:
    """A pass over a made-up text rounds each matrix as it gets there, and so knows the sizes of its inputs."""
    progress = progress_bar(len(waiting))

    def round_one(index: int, inputs: Tensor | None) -> None:
        if index in waiting:
            copy.marks[index] = None
            with torch.autocast("cpu", enabled=False):
                int4.round_into(copy.matrices[index], projections[index].weight(), inputs)
            copy.marks[index] = waiting.pop(index)
            progress.update()

    with progress:
        reader = RoundedModel(model, projections, copy.matrices)
        for index, layer in enumerate(reader.layers):
            layer.before = functools.partial(round_one, index)
        try:
            with reader.with_tables():
                reader.view(**_made_up_inputs(model), use_cache=False)
        except Exception as error:  # it needs other inputs. A fault in the rounding itself comes again below.
            notices.survived("the 4-bit copy's pass over a made-up text", error)
        for index in sorted(waiting):
            round_one(index, None)


def _made_up_inputs(model: tf.PreTrainedModel) -> dict[str, Any]:
    """Which channels carry large values depends little on the text, so random tokens serve, mostly common ones."""
    generator = torch.Generator().manual_seed(0)
    shares = _COMMONEST * (_RAREST / _COMMONEST) ** torch.rand((1, _TOKENS), generator=generator, device="cpu")
    ids = (shares * compat.embedding_rows(model)).long()[:, : compat.context_size(model)]
    if not model.config.is_encoder_decoder:
        return {"input_ids": ids}
    hidden = model.get_encoder().config.hidden_size
    encoded = torch.randn((1, _TOKENS, hidden), generator=generator, device="cpu").to(model.dtype)
    return {"decoder_input_ids": ids, "encoder_outputs": (encoded,)}
