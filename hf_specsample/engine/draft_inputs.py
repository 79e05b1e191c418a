"""What a draft reads, worked out from what the target was given."""

import copy

import torch
import transformers as tf
from torch import Tensor

from ..drafters.embeddings import nearest_ids
from ..drafters.opening import Inputs
from ..runners import compat
from ..runners.base import Prepared
from .request import Request

# A draft makes these for itself.
_NOT_FOR_THE_DRAFT = {*compat.CACHE_NAMES, "input_ids", "inputs_embeds", "attention_mask", "encoder_outputs"}
_NOT_FOR_THE_DRAFT |= {"cache_position", "labels", "logits_to_keep"}
_BY_COLUMN = ("position_ids", "token_type_ids")


def draft_prompt(
    request: Request, draft: torch.nn.Module, target: Prepared, ids: Tensor, remembered: Tensor | None
) -> tuple[Tensor | None, Inputs]:
    """The text before `ids`, if any, and the draft's other inputs. `remembered` is the text of earlier turns."""
    earlier = _earlier_ids(target, ids, remembered)
    length = ids.shape[1] + (0 if earlier is None else earlier.shape[1])
    model = compat.base_model(draft)
    if target.model.config.is_encoder_decoder:
        inputs = _encoder_inputs(request, model, target)
    else:
        inputs = _other_tensors(request, model, length)
    # The ids and the mask have been repeated for `num_return_sequences`, and the caller's other inputs have not.
    copies = 1
    if inputs and "encoder_outputs" not in inputs and request.main_input is not None:
        copies = inputs["num_return_sequences"] = len(ids) // len(request.main_input)
    mask = target.kwargs.get(compat.mask_name(target.model))
    if mask is not None and mask.ndim == 2 and length <= mask.shape[1]:
        inputs[compat.mask_name(model)] = mask[::copies, -length:]
    return earlier, inputs


def _earlier_ids(target: Prepared, ids: Tensor, remembered: Tensor | None) -> Tensor | None:
    """A prompt given as embeddings, or turns that the mask covers and only the cache still holds."""
    embeddings = target.kwargs.get("inputs_embeds")
    if embeddings is not None and not ids.shape[1]:
        return nearest_ids(target.model, embeddings).to(ids)
    omitted = compat.mask_length(*target) - ids.shape[1]
    if remembered is None or len(remembered) != len(ids) or not 0 < omitted <= remembered.shape[1]:
        return None
    return remembered[:, :omitted].to(ids)


def _other_tensors(request: Request, draft: tf.PreTrainedModel, length: int) -> Inputs:
    """Images, token types, positions and the like, where the draft takes them."""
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
