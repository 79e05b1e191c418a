"""Where saved files are: a folder, or one revision of a Hub repository."""

import os
from dataclasses import dataclass, field
from typing import Any

import transformers as tf

Name = str | os.PathLike[str]

# Options of `from_pretrained`: those that hold for any repository, and those that choose a part of one.
_ACCESS = ("token", "cache_dir", "local_files_only", "proxies")
HUB_OPTIONS = (*_ACCESS, "revision", "subfolder")
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.json", "tokenizer.model", "spiece.model")
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


@dataclass(frozen=True)
class Location:
    """Every file of a model is read through one of these, so that all come from the same revision."""

    name: str
    trust_remote_code: bool = False
    options: dict[str, Any] = field(default_factory=dict, repr=False)  # of `HUB_OPTIONS`; may hold a token

    @classmethod
    def of(cls, name: Name, trust_remote_code: bool = False, **options: Any) -> "Location":
        if not isinstance(name, str | os.PathLike):
            raise TypeError(f"expected the name or folder of a model, not {type(name).__name__}")
        given = {option: value for option, value in options.items() if value is not None}
        return cls(os.path.expanduser(name), trust_remote_code, given)

    def other(self, name: Name, **options: Any) -> "Location":
        """Another repository, reached with the same token and cache."""
        access = {option: self.options.get(option) for option in _ACCESS}
        return Location.of(name, self.trust_remote_code, **access, **options)

    def file(self, *names: str) -> str | None:
        """The local path of the first of these that exists."""
        for name in names:
            try:
                if path := tf.utils.cached_file(self.name, name, **self.options):
                    return path
            except OSError:
                continue
        return None

    def weights_file(self) -> str | None:
        """A whole model's weights, or the index of their shards."""
        return self.file(*(name + ending for name in _WEIGHT_FILES for ending in ("", ".index.json")))

    def load(self, kind: Any, **options: Any) -> Any:
        return kind.from_pretrained(self.name, trust_remote_code=self.trust_remote_code, **self.options, **options)

    def has_tokenizer(self) -> bool:
        return self.file(*_TOKENIZER_FILES) is not None

    def tokenizer(self) -> Any:
        """None if there is none, where transformers would make up an empty one."""
        return self.load(tf.AutoTokenizer) if self.has_tokenizer() else None

    def __str__(self) -> str:
        parts = [f"{option} {self.options[option]!r}" for option in ("revision", "subfolder") if option in self.options]
        return f"{self.name!r} ({', '.join(parts)})" if parts else repr(self.name)
