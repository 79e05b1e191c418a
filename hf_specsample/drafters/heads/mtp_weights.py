"""Loading the multi-token prediction layers that transformers leaves in a target's checkpoint."""

import contextlib
import copy
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers as tf

from ... import atomic
from ...location import Location
from ...runners import compat
from ...runners.views import view_of
from . import fp8
from .files import Saved


def require_layers(name: str, config: tf.PreTrainedConfig) -> None:
    """What can be told from the target's config."""
    text = config.get_text_config(decoder=True)
    if not declared_layers(config):
        raise ValueError(f"{name!r} has no multi-token prediction layers that transformers knows; use another draft")
    if text.model_type in compat.DROPS_MTP and not compat.READS_DROPPED_MTP:
        raise compat.too_old(f"{name!r} has multi-token prediction layers in Qwen's layout")


def skeleton(target: tf.PreTrainedModel) -> Any:
    """The layers alone, with no memory behind their weights."""
    with torch.device("meta"):
        return _alone(compat.new_mtp(_declaring(target))).to(target.dtype)


def load(target: tf.PreTrainedModel, location: Location, device: torch.device) -> Any:
    """The layers alone: the drafter borrows whichever embedding and output layer the target then has."""
    name = location.name
    require_layers(name or type(target).__name__, target.config)
    if not name or not location.weights_file():
        place = f"{name!r} has none" if name else "this one was not loaded from one"
        raise ValueError(f"multi-token prediction layers are read from the target's checkpoint, and {place}")
    view = _declaring(target)
    try:
        with _unquantised(Saved.at(location), view) as source:
            view.config.name_or_path = source
            return _alone(compat.load_mtp(view, device)).eval()
    except RuntimeError as error:
        if compat.MISSING_MTP not in str(error):
            raise
        raise ValueError(
            f"{name!r} lacks weights for the multi-token prediction layers that its config declares. "
            "Fine-tuning and save_pretrained drop them; use the original checkpoint, or another draft"
        ) from error


@contextlib.contextmanager
def _unquantised(saved: Saved, view: tf.PreTrainedModel) -> Iterator[str]:
    """The checkpoint to read the layers from. transformers takes only files, and would drop the scales of FP8 ones."""
    text = saved.config.get("text_config") or {}
    quantisation = saved.config.get("quantization_config") or text.get("quantization_config") or {}
    tensors = saved.matching("|".join(compat.mtp_patterns(view))) if quantisation else {}
    if not any(map(fp8.is_narrow, tensors.values())):
        # By its name alone, transformers would read the main branch in the default cache.
        yield os.path.dirname(saved.file(tf.CONFIG_NAME) or "") if saved.options else saved.name
        return
    try:
        tensors = fp8.widened(tensors, quantisation.get("weight_block_size"), view.config.dtype)
    except ValueError as error:
        raise ValueError(f"cannot read the prediction layers of {saved.name!r}: {error}; use another draft") from None
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        with atomic.naming(path := Path(folder, "model.safetensors")):
            safetensors.torch.save_file(tensors, path)
        del tensors
        yield folder


def declared_layers(config: tf.PreTrainedConfig) -> int:
    text = config.get_text_config(decoder=True)
    if text.model_type in compat.DROPS_MTP:
        return getattr(text, "mtp_num_hidden_layers", 1)
    return getattr(text, "num_mtp_layers", None) or 0


def _declaring(target: tf.PreTrainedModel) -> tf.PreTrainedModel:
    """A view of `target` that says all that transformers needs to build the layers and find their weights."""
    view = view_of(target, compat.children(target))
    view.config = copy.deepcopy(target.config)
    view.config.dtype = target.dtype
    text = view.config.get_text_config(decoder=True)
    count = declared_layers(view.config)
    if text.model_type in compat.DROPS_MTP:
        text.num_mtp_layers, text.mtp_layer_types = count, ["full_attention"] * count
        # The kind of norm is taken from the decoder's last layer, and a recurrent layer's is another.
        decoder = target.get_decoder()
        layers = torch.nn.ModuleList([decoder.layers[text.layer_types.index("full_attention")]])
        view.get_decoder = lambda: view_of(decoder, compat.children(decoder) | {"layers": layers})
    compat.expect_mtp_weights(view, range(text.num_hidden_layers, text.num_hidden_layers + count))
    return view


def _alone(head: Any) -> Any:
    for name in compat.MTP_BORROWS:
        delattr(head, name)
    head.rotary_emb = copy.deepcopy(head.rotary_emb)  # a dynamic RoPE has state, which is the target's alone to change
    return head
