"""A saved PEFT adapter, and putting it on its base as PEFT's own loaders do."""

import itertools
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers as tf
from accelerate.hooks import remove_hook_from_module

from ...drafters.heads.files import listed
from ...location import Location
from ...runners import compat

_CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_PREFIX = "base_model.model."


@dataclass(frozen=True)
class Adapter:
    location: Location
    base: Location
    folder: str  # on this machine
    shapes: dict[str, torch.Size]  # of its tensors, by their names in the base

    @classmethod
    def at(cls, location: Location) -> "Adapter | None":
        """None for a whole model. transformers itself loads an adapter that lies beside one."""
        config_path = location.file(_CONFIG)
        if config_path is None or (location.file(tf.CONFIG_NAME) and location.weights_file()):
            return None
        try:
            import peft  # noqa: F401 (before the base's weights are read for nothing)
        except ImportError as error:
            raise ImportError(f"{location} is a PEFT adapter, which needs peft: pip install peft") from error
        config = json.loads(Path(config_path).read_bytes())
        if not (base_name := config.get("base_model_name_or_path")):
            raise ValueError(f"the adapter {location} does not name its base model in {_CONFIG}")
        if (path := location.file(*_WEIGHTS)) is None:
            raise OSError(f"the adapter {location} lacks weights: it has no {' or '.join(_WEIGHTS)}")
        # PEFT looks for the base in a subfolder of the same name.
        base = location.other(base_name, revision=config.get("revision"), subfolder=location.options.get("subfolder"))
        if base.file(tf.CONFIG_NAME) is None:
            base = location.other(base_name, revision=config.get("revision"))
        tensors = compat.read_tensors(path, "meta")
        shapes = {name.removeprefix(_PREFIX): tensor.shape for name, tensor in tensors.items()}
        return cls(location, base, os.path.dirname(path), shapes)

    def matches(self, model: torch.nn.Module) -> int:
        """How many steps of its tensors' paths, such as model.layers.0.mlp, lead to a module of `model`."""
        modules = dict(model.named_modules(remove_duplicate=False))
        paths = [path for name in self.shapes for path in itertools.accumulate(name.split("."), "{}.{}".format)]
        return sum(path in modules for path in paths)

    def put_on(self, model: tf.PreTrainedModel) -> torch.nn.Module:
        """The steps of `PeftModel.from_pretrained`, which would place the model afresh and only warn of a misfit."""
        import peft

        config = peft.PeftConfig.from_pretrained(self.folder)
        config.inference_mode = True
        if any(map(compat.has_offloaded_weights, model.modules())) and not _is_plain_lora(config):
            raise ValueError(f"only plain LoRA can go on an offloaded model; merge {self.location} into its base first")
        self._fit_vocabulary(model)
        offloaded = {part: compat.input_device(part) for part in model.modules() if compat.has_offloaded_weights(part)}
        device = compat.input_device(model)
        renames = None if config.is_prompt_learning else compat.renamed_weights(model)
        adapted = peft.get_peft_model(model, config)
        _materialise(adapted, offloaded, device)
        self._fill(adapted, peft.load_peft_weights(self.folder, device="cpu", key_mapping=renames))
        return adapted.eval()

    def _fill(self, adapted: Any, weights: dict[str, torch.Tensor]) -> None:
        import peft

        misfit = f"the adapter {self.location} does not fit its base model {self.base}"
        try:
            report = peft.set_peft_model_state_dict(adapted, weights)
        except RuntimeError as error:
            raise ValueError(f"{misfit}: {str(error).splitlines()[-1].strip()}") from error
        # PEFT saves spare copies of some of the base's layers, so only the method's own tensors count.
        prefix = peft.mapping.PEFT_TYPE_TO_PREFIX_MAPPING.get(adapted.peft_type)
        unused = [key for key in report.unexpected_keys if prefix and prefix in key]
        unfilled = [key for key in report.missing_keys if ".lora_" in key]
        if unused or unfilled:
            raise ValueError(f"{misfit}: only one of them has a place for {listed([*unused, *unfilled])}")

    def _fit_vocabulary(self, model: tf.PreTrainedModel) -> None:
        """To the size of the embeddings that were saved with it, or else up to that of its tokenizer."""
        embeddings = model.get_input_embeddings()
        name = next(name for name, module in model.named_modules() if module is embeddings)
        keys = [f"{name}.{key}" for key in ("weight", "base_layer.weight", "token_adapter.base_layer.weight")]
        saved = [self.shapes[key][0] for key in keys if key in self.shapes]
        rows = len(embeddings.weight)
        size = saved[0] if saved else max(rows, len(self.location.tokenizer() or ()))
        if size != rows:
            for module in filter(compat.has_offloaded_weights, (embeddings, model.get_output_embeddings())):
                _bring_in(module)
            model.resize_token_embeddings(size, mean_resizing=not saved)


def _is_plain_lora(config: Any) -> bool:
    return config.peft_type == "LORA" and not config.use_dora and config.init_lora_weights in (True, False, "gaussian")


def _bring_in(module: torch.nn.Module) -> None:
    """End the offload of one layer."""
    device = compat.compute_device(module)
    weights = {name: compat.stored_weight(module, name) for name, _ in module.named_parameters(recurse=False)}
    remove_hook_from_module(module)
    for name, weight in weights.items():
        setattr(module, name, torch.nn.Parameter(weight.to(device, getattr(module, name).dtype)))


def _materialise(module: torch.nn.Module, offloaded: dict[torch.nn.Module, torch.device], device: torch.device) -> None:
    """Give memory to the adapter's weights, which PEFT leaves without any beside an offloaded module."""
    if module in offloaded:
        return
    if compat.has_offloaded_weights(module):  # a trained copy, which must not read the original's weights
        remove_hook_from_module(module)
    if any(weight.is_meta for weight in module.parameters(recurse=False)):
        module.to_empty(device=device, recurse=False)
    device = next((offloaded[child] for child in module.children() if child in offloaded), device)
    for child in module.children():
        _materialise(child, offloaded, device)
