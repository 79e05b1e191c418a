"""Telling a saved head from an ordinary draft, and loading it as a `Checkpoint` would."""

import os
import re
from dataclasses import dataclass
from typing import Any

import torch
import transformers as tf

from ...drafters.heads import dflash_layouts, eagle3_layouts
from ...drafters.heads.files import Saved, listed
from ...location import Location
from ...runners import compat
from .checkpoint import Checkpoint

_SIGNS = ("draft_vocab_size", "eagle_config", "dflash_config", "speculators_model_type", "medusa_num_heads")
_HEAD_CLASS = re.compile("eagle(?!.*generation)|dflash|speculator", re.IGNORECASE)  # not the Eagle vision models


@dataclass(frozen=True)
class HeadCheckpoint:
    location: Saved
    layouts: Any  # the module that reads its kind; None for a Gemma 4 assistant, which transformers reads

    def skeleton(self, dtype: torch.dtype | str) -> Any:
        """The head with no memory behind its weights."""
        if self.layouts is None:
            return Checkpoint.at(self.location).skeleton(dtype)
        return self.layouts.skeleton(self.location).to(self.location.dtype if dtype == "auto" else dtype)

    def load(self, *, device_map: dict[str, Any], dtype: torch.dtype | str) -> torch.nn.Module:
        saved = self.location
        if self.layouts is not None:
            head = self.layouts.load(saved, None if dtype == "auto" else dtype).to(device_map[""])
            head.name_or_path = saved.name
            return head
        kind = compat.head_class(compat.GEMMA_ASSISTANTS[saved.config["model_type"]])
        head, report = saved.load(kind, device_map=device_map, dtype=dtype, output_loading_info=True)
        if missing := report["missing_keys"]:
            raise ValueError(f"the head {saved.name!r} lacks weights: {listed(missing)}")
        return head


def find_head(location: Location) -> HeadCheckpoint | None:
    """None for an ordinary model. Raises for a head that is not whole."""
    saved = Saved.at(location)
    if saved.file(tf.CONFIG_NAME) is None:
        return None
    config = saved.config
    if (assistant := compat.GEMMA_ASSISTANTS.get(config.get("model_type", ""))) is not None:
        compat.head_class(assistant)
        return HeadCheckpoint(saved, None)
    is_declared = any(sign in config for sign in _SIGNS) or config.get("model_type") == compat.DFLASH_TYPE
    is_named = any(_HEAD_CLASS.search(kind) for kind in config.get("architectures") or ())
    if not (is_declared or is_named) and not _has_fc(saved):
        return None
    if eagle3_layouts.is_eagle3(saved):
        return HeadCheckpoint(saved, eagle3_layouts)
    if dflash_layouts.is_dflash(saved):
        return HeadCheckpoint(saved, dflash_layouts)
    if not saved.shapes:
        raise OSError(f"the head {saved.name!r} lacks weights: it has no model.safetensors or pytorch_model.bin")
    raise ValueError(
        f"the head {saved.name!r} has an unknown layout, or lacks weights: EAGLE-3 and DFlash heads have fc.weight "
        f"and a hidden_norm.weight, and this has {listed(saved.shapes)}. EAGLE-1, EAGLE-2 and Medusa are not supported"
    )


def _has_fc(saved: Saved) -> bool:
    """The sign of a head whose config does not say that it is one."""
    # To see the tensors of a Hub repository is to download them. One with a tokenizer is spared that for now.
    if not os.path.isdir(saved.name) and saved.has_tokenizer():
        return False
    try:
        return "fc.weight" in saved.shapes or dflash_layouts.is_dflash(saved)
    except OSError:  # transformers may yet read them, or will say why not
        return False
