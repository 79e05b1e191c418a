"""The output folder: work in progress stays in folders of its own until there is a whole model to move in."""

import json
import os
import shutil
from pathlib import Path

from .cache import write_atomically

VERSION = 1
_OURS = ("_training", "_answers")  # uploads by `Trainer` skip names that begin with an underscore
_MODEL_FILES = (
    *("model*.safetensors", "model.safetensors.index.json", "pytorch_model*.bin", "pytorch_model.bin.index.json"),
    *("config.json", "generation_config.json", "adapter_config.json", "adapter_model.*", "chat_template.jinja"),
    *("tokenizer.json", "tokenizer.model", "special_tokens_map.json", "added_tokens.json"),
)


class Output:
    def __init__(self, folder: str, *, overwrite: bool, inputs: list[str]) -> None:
        """Raises if writing to `folder` could lose something."""
        self.folder, self._overwrite = Path(folder).expanduser(), overwrite
        self.training, self.answers = (self.folder / name for name in _OURS)
        self.staging = self.training / "final"
        nearest = next(path for path in (self.folder, *self.folder.absolute().parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise ValueError(f"cannot write to {folder}: {nearest} is not a folder that you may write in")
        for path in (Path(name).expanduser().resolve() for name in inputs):
            if path == self.folder.resolve() or path.is_relative_to(self.training.resolve()):
                raise ValueError(f"{folder} holds a model that this run reads: choose another --output")
        taken = sorted(path.name for path in self.folder.glob("[!.]*") if path.name not in _OURS)
        if taken and not overwrite:
            raise ValueError(
                f"{folder} already holds {', '.join(taken[:3])}: choose another --output, or add --overwrite"
            )

    def claim(self, key: str) -> None:
        """Checkpoints are resumed only by the run, named by `key`, that wrote them."""
        path, run = self.training / "run.json", json.dumps({"version": VERSION, "key": key}).encode()
        if any(self.training.glob("checkpoint-*")) and not (path.is_file() and path.read_bytes() == run):
            if not self._overwrite:
                raise ValueError(
                    f"{self.folder} holds an unfinished run with other models, data or settings: repeat its command "
                    "to resume it, or add --overwrite to discard it"
                )
            shutil.rmtree(self.training)
        shutil.rmtree(self.staging, ignore_errors=True)
        write_atomically(path, run)

    def publish(self) -> None:
        new = sorted(self.staging.iterdir(), key=lambda path: path.name.endswith("config.json"))
        # What is left of an earlier model could be loaded in place of this one.
        stale = {path for pattern in _MODEL_FILES for path in self.folder.glob(pattern)}
        for path in new:
            if path.is_dir():
                shutil.copytree(path, self.folder / path.name, dirs_exist_ok=True)
            else:
                stale.discard(path.replace(self.folder / path.name))
        for path in stale:
            path.unlink()
        shutil.rmtree(self.training)
