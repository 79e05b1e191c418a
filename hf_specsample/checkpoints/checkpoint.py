"""A saved model or PEFT adapter, and what can be known about it before its weights are read."""

import copy
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers as tf

from .adapters import import_peft, with_adapter

_ADAPTER_CONFIG = "adapter_config.json"
TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.json", "tokenizer.model", "spiece.model")


@dataclass(frozen=True)
class Checkpoint:
    name: str
    base: str  # where the weights are: `name`, unless that is an adapter
    config: tf.PreTrainedConfig
    trust_remote_code: bool

    @classmethod
    def find(cls, name: str | os.PathLike[str], trust_remote_code: bool = False) -> "Checkpoint":
        if not isinstance(name, str | os.PathLike):
            raise TypeError(f"expected the name or folder of a model, not {type(name).__name__}")
        name = os.path.expanduser(name)
        base = _base_of(name)
        if _file(base, "config.json") is None:
            what = repr(name) if base == name else f"{base!r}, the base model of the adapter {name!r},"
            if os.path.isdir(base):
                raise OSError(f"{what} has no config.json, so it holds no model")
            raise OSError(f"{what} is neither a folder nor a model that can be fetched from the Hugging Face Hub")
        config = tf.AutoConfig.from_pretrained(base, trust_remote_code=trust_remote_code)
        return cls(name, base, config, trust_remote_code)

    def tokenizer(self) -> Any:
        """An adapter's own or else its base's. None if neither has one: transformers would make up an empty one."""
        for place in dict.fromkeys([self.name, self.base]):
            if any(_file(place, name) for name in TOKENIZER_FILES):
                return tf.AutoTokenizer.from_pretrained(place, trust_remote_code=self.trust_remote_code)
        return None

    def required_tokenizer(self) -> Any:
        if (tokenizer := self.tokenizer()) is None:
            raise OSError(f"{self.name!r} has no tokenizer; save one beside it with tokenizer.save_pretrained")
        return tokenizer

    def reads_audio(self) -> bool:
        return type(self.config) in tf.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING

    def skeleton(self, dtype: torch.dtype | str) -> tf.PreTrainedModel:
        """The model with no memory behind its weights."""
        dtype = (self.config.dtype or torch.float32) if dtype == "auto" else dtype
        with torch.device("meta"):
            return self._auto_class().from_config(
                copy.deepcopy(self.config), dtype=dtype, trust_remote_code=self.trust_remote_code
            )

    def load(self, **options: Any) -> torch.nn.Module:
        model = self._auto_class().from_pretrained(self.base, trust_remote_code=self.trust_remote_code, **options)
        return model if self.base == self.name else with_adapter(model, self.name)

    def _auto_class(self) -> Any:
        # Whole models first: Whisper, BART and some vision models also have a causal LM that is only their decoder.
        kinds = [
            (tf.AutoModelForSpeechSeq2Seq, tf.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING),
            (tf.AutoModelForImageTextToText, tf.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING),
            (tf.AutoModelForSeq2SeqLM, tf.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING),
            (tf.AutoModelForCausalLM, tf.MODEL_FOR_CAUSAL_LM_MAPPING),
        ]
        config = type(self.config)
        known = {auto: mapping[config].__name__ for auto, mapping in kinds if config in mapping}
        saved_as = [auto for auto, name in known.items() if name in (self.config.architectures or ())]
        remote = [auto for auto, _ in kinds if auto.__name__ in getattr(self.config, "auto_map", {})]
        if not (candidates := [*saved_as, *known, *remote]):
            raise ValueError(f"{self.name!r} is a {self.config.model_type} model, which cannot generate text")
        return candidates[0]


def _file(place: str, name: str) -> str | None:
    try:
        return tf.utils.cached_file(place, name)
    except OSError:
        return None


def _base_of(name: str) -> str:
    if (path := _file(name, _ADAPTER_CONFIG)) is None or _file(name, "config.json"):
        return name
    import_peft(name)  # before the base's weights are read for nothing
    if not (base := json.loads(Path(path).read_bytes()).get("base_model_name_or_path")):
        raise ValueError(f"the adapter {name!r} does not name its base model in {_ADAPTER_CONFIG}")
    return base
