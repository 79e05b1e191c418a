"""Getting a head what it needs of the target: hidden states, the embedding, and the certainty that the two fit."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers as tf
from torch import Tensor

from ...runners import compat
from ...runners.views import view_of, without_hooks

_MOST_ADDED_TOKENS = 0.01  # of the vocabulary, by padding or a fine-tune


class Misfit(ValueError):
    def __init__(self, kind: str, cause: str) -> None:
        super().__init__(f"this {kind} was made for another target: {cause}")


def require_fit(kind: str, target: tf.PreTrainedConfig, hidden: int, vocab: int | None, taps: Sequence[int]) -> None:
    """The sizes are those of the target that the head was made for."""
    if target.is_encoder_decoder:
        raise Misfit(kind, f"heads draft for decoder-only models, and this {target.model_type} has an encoder")
    text = target.get_text_config(decoder=True)
    if hidden != text.hidden_size:
        raise Misfit(kind, f"it reads hidden states of size {hidden}, and this target's are of size {text.hidden_size}")
    if vocab is not None and abs(vocab - text.vocab_size) > _MOST_ADDED_TOKENS * vocab:
        raise Misfit(kind, f"it is for a vocabulary of {vocab} tokens, and this target has {text.vocab_size}")
    if not all(0 <= tap <= text.num_hidden_layers for tap in taps):
        raise Misfit(kind, f"it reads hidden states {list(taps)}, and this target has {text.num_hidden_layers} layers")


def tap_arguments(kwargs: dict[str, Any], taps: Sequence[int], arguments: dict[str, Any]) -> dict[str, Any]:
    """`arguments`, and those that have the target keep `taps` with no change to what a call with `kwargs` gets."""
    own = kwargs.get("output_hidden_states")
    # These arguments also reach the encoders of images and sound, which choose among their own hidden states.
    has_media = any(name != "inputs_embeds" and _holds_numbers(value) for name, value in kwargs.items())
    if own and own is not True:
        raise ValueError("it reads hidden states, so output_hidden_states must be True or False")
    if compat.BEFORE_THE_NORM.items() <= arguments.items() and (own or has_media):
        raise ValueError("it reads the state before the last norm, which would change this call's own hidden states")
    if compat.SELECTS_HIDDEN_STATES and not own and not has_media:  # all layers' would take more room than the KV cache
        arguments = arguments | {"output_hidden_states": list(taps)}
    return arguments


def raw_embeddings(embedding: Any, ids: Tensor) -> Tensor:
    """Rows of the target's `embedding`, without any scale or norm that the module adds."""
    if not embedding.weight.is_meta:
        return torch.embedding(embedding.weight, ids.to(embedding.weight.device))
    return unnormed_embeddings(embedding, ids) / getattr(embedding, "embed_scale", 1)  # its hook fetches the weights


def unnormed_embeddings(embedding: Any, ids: Tensor) -> Tensor:
    """What the target's `embedding` gives, before the norm that some have."""
    if compat.EMBEDDING_NORM in compat.children(embedding):
        embedding = view_of(embedding, compat.children(embedding) | {compat.EMBEDDING_NORM: torch.nn.Identity()})
    return lent(embedding, ids)


def lent(module: Any, inputs: Tensor) -> Tensor:
    """Run one of the target's modules, wherever it is and whatever its dtype."""
    if compat.hooks(module):  # they are for the target's passes, and may keep state
        module = without_hooks(module)
    weight = module.weight
    device = inputs.device if weight.is_meta else weight.device
    dtype = weight.dtype if inputs.is_floating_point() and weight.is_floating_point() else None
    return module(inputs.to(device, dtype))


def _holds_numbers(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_numbers, value))
    return isinstance(value, Tensor) and value.is_floating_point()
