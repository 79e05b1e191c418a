"""What a draft reads, worked out from what the target was given in this turn and in earlier ones."""

import copy
import functools
import operator
from array import array
from typing import Any

import numpy as np
import torch
import transformers as tf
from torch import Tensor

from ..drafters.draft_model import Inputs
from ..drafters.embeddings import nearest_ids
from ..memory import lock, memory_of
from ..runners import compat
from ..runners.base import Prepared
from ..runners.texts import Text, extended
from .request import Request
from .rows import Rows

# A draft makes these for itself.
_NOT_FOR_THE_DRAFT = {*compat.CACHE_NAMES, "input_ids", "inputs_embeds", "attention_mask", "encoder_outputs"}
_NOT_FOR_THE_DRAFT |= {"cache_position", "labels", "logits_to_keep"}
_BY_COLUMN = ("position_ids", "token_type_ids")


def draft_inputs(request: Request, draft: torch.nn.Module, target: Prepared, rows: int) -> Inputs:
    """What `draft` reads besides its ids and their mask."""
    model = compat.base_model(draft)
    inputs = (_encoder_inputs if target.model.config.is_encoder_decoder else _other_tensors)(request, model, target)
    # The ids have been repeated for `num_return_sequences`, and the caller's other inputs have not.
    if inputs and "encoder_outputs" not in inputs and request.main_input is not None:
        inputs["num_return_sequences"] = rows // len(request.main_input)
    return inputs


def conversation_of(target: Prepared, owner: Any, key: object = None, cache: Any = None) -> dict[str, Any] | None:
    """What is kept for `owner` until the next turn on the target's cache. It is freed with either of the two."""
    cache = compat.cache_in(target.kwargs) if cache is None else cache
    if not isinstance(cache, tf.Cache) or not (target.config.return_dict_in_generate or compat.is_callers(cache)):
        return None
    with lock():
        return memory_of(owner).conversations.setdefault(cache, {}).setdefault((key, owner.dtype, owner.device), {})


def earlier_texts(target: Prepared, ids: Tensor, mask: np.ndarray) -> list[Text] | None:
    """A prompt given as embeddings, or turns that the `mask` covers and only the cache still holds."""
    embeddings, omitted = target.kwargs.get("inputs_embeds"), compat.mask_length(*target) - ids.shape[1]
    if embeddings is not None and not ids.shape[1]:
        earlier = nearest_ids(target.model, embeddings).tolist()
    else:
        remembered = (conversation_of(target, target.model, "texts") or {}).get("texts", ())
        if len(remembered) != len(ids) or not 0 < omitted <= len(remembered[0]):
            return None
        earlier = [tokens[:omitted] for tokens in remembered]
    return [Text(*row) for row in zip(earlier, extended(mask, len(earlier[0])), strict=True)]


def remember_texts(target: Prepared, cache: Any, rows: Rows) -> None:
    """Turning a prompt of embeddings into ids is slow, and not worth it for a turn that may never come."""
    if (conversation := conversation_of(target, target.model, "texts", cache)) is not None and rows.replies[0].prompt:
        parts = [[part.tokens for part in (reply.earlier(), reply) if part is not None] for reply in rows.replies]
        conversation["texts"] = [functools.reduce(operator.add, own, array("q")) for own in parts]


def _other_tensors(request: Request, draft: tf.PreTrainedModel, target: Prepared) -> Inputs:
    """Images, token types, positions and the like, where the draft takes them."""
    length = compat.mask_length(*target)
    given = {name: value for name, value in request.arguments.items() if isinstance(value, Tensor)}
    given = {name: value for name, value in given.items() if name not in _BY_COLUMN or value.shape[-1] == length}
    return {name: given[name] for name in given.keys() - _NOT_FOR_THE_DRAFT if compat.accepts(draft, name)}


def _encoder_inputs(request: Request, draft: tf.PreTrainedModel, target: Prepared) -> Inputs:
    """What the draft's encoder reads, and its mask. With no encoder or no source, it shares the target's outputs."""
    shared = {"encoder_outputs": copy.copy(target.kwargs["encoder_outputs"])}
    if not draft.config.is_encoder_decoder:
        return shared if compat.accepts(draft, "encoder_outputs") else {}
    source, given = request.main_input, request.prompt
    mask = target.kwargs.get("attention_mask")
    if source is None or ("encoder_outputs" in request.arguments and given is None):
        return shared if mask is None else shared | {"attention_mask": mask}
    mask = None if mask is None else mask[:: len(mask) // len(source)]
    if source.is_floating_point() and draft.main_input_name == "input_ids":
        if given is not None and not given.is_floating_point():  # an adapter has embedded them
            source, mask = given, request.arguments.get("attention_mask")
        else:
            source = nearest_ids(target.model, source)
    return {"inputs": source} if mask is None else {"inputs": source, "attention_mask": mask}
