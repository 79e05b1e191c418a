"""Telling the user that a draft on a GPU has no graph, and when it cannot pay without one."""

import transformers as tf

from ..notices import warn_once
from ..runners import compat
from ..runners.cuda import capture

_TOO_DEEP = 0.75  # of the target's layers


def on_eager(target: tf.PreTrainedModel, draft: tf.PreTrainedModel, runner: str) -> None:
    """`runner` names what runs `draft`, and why nothing faster does."""
    device = compat.input_device(draft)
    if capture.is_on(device):
        warn_once(draft, f"hf_specsample runs the draft without a CUDA graph: {runner}.")
    if device.type == "cpu" or any(map(compat.has_offloaded_weights, target.modules())):
        return
    layers, draft_layers = _layers(target), _layers(draft)
    if layers and draft_layers >= _TOO_DEEP * layers and not any(map(compat.is_compiled_by_user, draft.modules())):
        is_switched_off = device.type in capture.DEVICE_TYPES and not capture.is_on(device)
        graph = f", or a CUDA graph of this one (unset {capture.SWITCH})" if is_switched_off else ""
        warn_once(
            target,
            f"hf_specsample: the draft has {draft_layers} layers and the target {layers}. On a fast GPU a step costs "
            f"by its layers, not by their size, so this draft is unlikely to pay. "
            f"What would is a trained head, a shallower draft{graph}.",
        )


def _layers(model: tf.PreTrainedModel) -> int:
    config = model.config.get_text_config(decoder=True)
    return getattr(config, "decoder_layers", None) or getattr(config, "num_hidden_layers", 0)
