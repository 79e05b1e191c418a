"""A saved model or PEFT adapter, and what can be known about it before its weights are read."""

import copy
import os
from dataclasses import dataclass
from typing import Any

import torch
import transformers as tf

from ...location import Location, Name
from .adapters import Adapter

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


@dataclass(frozen=True)
class Checkpoint:
    location: Location
    adapter: Adapter | None
    config: tf.PreTrainedConfig
    auto_class: Any

    @classmethod
    def find(cls, name: Name, trust_remote_code: bool = False) -> "Checkpoint":
        return cls.at(Location.of(name, trust_remote_code))

    @classmethod
    def at(cls, location: Location) -> "Checkpoint":
        adapter = Adapter.at(location)
        weights = location if adapter is None else adapter.base
        if weights.file(tf.CONFIG_NAME) is None:
            what = weights if adapter is None else f"{weights}, the base model of the adapter {location},"
            if os.path.isdir(weights.name):
                raise OSError(f"{what} has no config.json, so it holds no model")
            raise OSError(f"{what} is neither a folder nor a model that can be fetched from the Hugging Face Hub")
        config = weights.load(tf.AutoConfig)
        choices = [cls(location, adapter, config, auto_class) for auto_class in _auto_classes(config)]
        if not choices:
            raise ValueError(f"{location} is a {config.model_type} model, which cannot generate text")
        if adapter is None or len(choices) == 1:
            return choices[0]
        # An adapter may have been trained on the text half alone, whose layers have other names.
        skeletons = {choice.auto_class: choice.skeleton("auto") for choice in choices}
        best = max(skeletons, key=lambda auto_class: adapter.matches(skeletons[auto_class]))
        return cls(location, adapter, skeletons[best].config, best)

    @property
    def name(self) -> str:
        return self.location.name

    @property
    def weights(self) -> Location:
        return self.location if self.adapter is None else self.adapter.base

    def tokenizer(self) -> Any:
        """An adapter's own or else its base's. None if neither has one."""
        return (self.location if self.location.has_tokenizer() else self.weights).tokenizer()

    def required_tokenizer(self) -> Any:
        if (tokenizer := self.tokenizer()) is None:
            raise OSError(f"{self.location} has no tokenizer; save one beside it with tokenizer.save_pretrained")
        return tokenizer

    def processor(self) -> Any:
        """The tokenizer, if the model reads only text. What an adapter brings goes before its base's."""
        tokenizer = self.required_tokenizer()
        if self.adapter is not None and self.auto_class is tf.AutoModelForCausalLM and not self.config.sub_configs:
            return tokenizer
        is_whole = self.location.has_tokenizer() and self.location.file(*_PROCESSOR_FILES)
        processor = (self.location if is_whole else self.weights).load(tf.AutoProcessor)
        if not isinstance(processor, tf.ProcessorMixin):
            return tokenizer
        if self.adapter is not None and not is_whole:
            # The base's tokenizer may have a template for text alone, which an adapter only carries along.
            if tokenizer.chat_template not in (None, processor.tokenizer.chat_template):
                processor.chat_template = tokenizer.chat_template
            processor.tokenizer = tokenizer
        return processor

    def generation_config(self) -> tf.GenerationConfig:
        try:
            return tf.GenerationConfig.from_pretrained(self.weights.name, **self.weights.options)
        except OSError:  # none was saved
            return tf.GenerationConfig.from_model_config(self.config)

    def reads_audio(self) -> bool:
        return type(self.config) in tf.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING

    def skeleton(self, dtype: torch.dtype | str) -> tf.PreTrainedModel:
        """The model with no memory behind its weights."""
        dtype = (self.config.dtype or torch.float32) if dtype == "auto" else dtype
        with torch.device("meta"):
            return self.auto_class.from_config(
                copy.deepcopy(self.config), dtype=dtype, trust_remote_code=self.location.trust_remote_code
            )

    def load(self, **options: Any) -> torch.nn.Module:
        model = self.weights.load(self.auto_class, **options)
        return model if self.adapter is None else self.adapter.put_on(model)


def _auto_classes(config: tf.PreTrainedConfig) -> list[Any]:
    """Those that can load it, starting with the one that it was saved as."""
    # Whole models first: Whisper, BART and some vision models also have a causal LM that is only their decoder.
    kinds = [
        (tf.AutoModelForSpeechSeq2Seq, tf.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING),
        (tf.AutoModelForImageTextToText, tf.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING),
        (tf.AutoModelForSeq2SeqLM, tf.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING),
        (tf.AutoModelForCausalLM, tf.MODEL_FOR_CAUSAL_LM_MAPPING),
    ]
    known = {auto: mapping[type(config)].__name__ for auto, mapping in kinds if type(config) in mapping}
    saved_as = [auto for auto, name in known.items() if name in (config.architectures or ())]
    remote = [auto for auto, _ in kinds if auto.__name__ in getattr(config, "auto_map", {})]
    return list(dict.fromkeys([*saved_as, *known])) or remote
