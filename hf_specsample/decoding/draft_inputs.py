"""What a draft reads, worked out from what the target was given."""

from typing import Any, NamedTuple

import torch
import transformers as tf
from torch import Tensor

from .. import compat
from ..models.draft import DraftInputs
from ..models.embeddings import nearest_ids
from .request import Request

# A draft makes these for itself.
_NOT_FOR_THE_DRAFT = {*compat.CACHE_NAMES, "input_ids", "inputs_embeds", "attention_mask", "encoder_outputs", "labels"}
_NOT_FOR_THE_DRAFT |= {"position_ids", "cache_position", "token_type_ids", "logits_to_keep"}


class Prepared(NamedTuple):
    """The target's inputs, as `generate` prepared them."""

    source: Tensor | None  # the main input, with one row for each prompt
    kwargs: dict[str, Any]
    omitted: int  # tokens that the mask covers and the ids do not


def earlier_ids(target: tf.PreTrainedModel, ids: Tensor, prepared: Prepared, remembered: Tensor | None) -> Tensor:
    """The text before `ids`, [batch, n]: a prompt given as embeddings, or turns that only the cache still holds."""
    embeddings = prepared.kwargs.get("inputs_embeds")
    if embeddings is not None and not ids.shape[1]:
        return nearest_ids(target, embeddings).to(ids)
    if remembered is None or len(remembered) != len(ids) or prepared.omitted > remembered.shape[1]:
        return ids[:, :0]
    return remembered[:, : prepared.omitted].to(ids)


def draft_inputs(
    request: Request, target: tf.PreTrainedModel, draft: torch.nn.Module, prepared: Prepared, length: int
) -> DraftInputs:
    """`length` is that of the draft's prompt."""
    inputs, encoder_decoder = DraftInputs(), target.config.is_encoder_decoder
    mask = prepared.kwargs.get("decoder_attention_mask" if encoder_decoder else "attention_mask")
    if mask is not None and mask.ndim == 2 and length <= mask.shape[1]:
        inputs.mask = mask[:, -length:]
    if encoder_decoder:
        base = compat.base_model(draft)
        inputs.source, mask = _source(request, target, base, prepared)
        inputs.encoded = prepared.kwargs["encoder_outputs"]
        inputs.extras = {"attention_mask": mask} if base.config.is_encoder_decoder and mask is not None else {}
        return inputs
    inputs.extras = {
        name: value
        for name, value in request.arguments.items()
        if isinstance(value, Tensor) and name not in _NOT_FOR_THE_DRAFT and compat.accepts(draft, name)
    }
    inputs.source = prepared.source if inputs.extras else None
    return inputs


def _source(
    request: Request, target: tf.PreTrainedModel, draft: tf.PreTrainedModel, prepared: Prepared
) -> tuple[Tensor | None, Tensor | None]:
    """What the draft's encoder reads, and its mask. With no source it shares the target's encoder outputs."""
    source, mask, given = prepared.source, prepared.kwargs.get("attention_mask"), request.prompt
    if source is None or ("encoder_outputs" in request.arguments and given is None):
        return None, mask
    if source.is_floating_point() and draft.config.is_encoder_decoder and draft.main_input_name == "input_ids":
        if given is not None and not given.is_floating_point():  # an adapter has embedded them
            return given, request.arguments.get("attention_mask")
        source = nearest_ids(target, source)
    return source, None if mask is None else mask[:: len(mask) // len(source)]
