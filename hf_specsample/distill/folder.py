"""The output folder: work in progress stays in folders of its own until there is a whole model to move in."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

from .. import atomic
from ..config import is_count

VERSION = 1
_TRAINING, _ANSWERS = "_training", "_answers"  # uploads by `Trainer` skip names that begin with an underscore
_MODEL_FILES = (
    *("model*.safetensors", "model.safetensors.index.json", "pytorch_model*.bin", "pytorch_model.bin.index.json"),
    *("config.json", "generation_config.json", "adapter_config.json", "adapter_model.*", "chat_template.jinja"),
    *("tokenizer.json", "tokenizer.model", "special_tokens_map.json", "added_tokens.json"),
)
_NAMES_SHOWN = 3


class OutputFolder:
    """`run.json` in `training` holds the key of the run there, its answers a prompt, and the names that it has begun
    to move in."""

    def __init__(self, path: str, *, overwrite: bool, inputs: list[str], cache_dir: str | None) -> None:
        """Raises if writing to `path` could lose something."""
        self.path = Path(path).expanduser()
        self.training = self.path / _TRAINING
        self.answers = Path(cache_dir).expanduser() if cache_dir else self.path / _ANSWERS
        self.staging = self.training / "final"
        self._run_file = self.training / "run.json"
        self._overwrite = overwrite

        nearest = next(folder for folder in (self.path, *self.path.absolute().parents) if folder.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise ValueError(f"cannot write to {path}: {nearest} is not a folder that you may write in")
        for model in (Path(name).expanduser().resolve() for name in inputs):
            if model == self.path.resolve() or model.is_relative_to(self.training.resolve()):
                raise ValueError(f"{path} holds a model that this run reads: choose another --output")
        own = {_TRAINING, _ANSWERS, *self._run().get("moving", ())}
        if (answers := self.answers.resolve()).is_relative_to(self.path.resolve()):
            own.update(answers.relative_to(self.path.resolve()).parts[:1])
        taken = sorted(entry.name for entry in self.path.glob("[!.]*") if entry.name not in own)
        if taken and not overwrite:
            shown = ", ".join(taken[:_NAMES_SHOWN])
            raise ValueError(f"{path} already holds {shown}: choose another --output, or add --overwrite")

    def unfinished(self) -> tuple[str | None, int]:
        """The key of the run that is here, if any, and its answers a prompt. A run that noted none took 1."""
        run = self._run()
        count = run.get("answers_per_prompt")
        return run.get("key"), count if is_count(count) and count else 1

    def claim(self, key: str, answers_per_prompt: int) -> None:
        """Checkpoints are resumed, and files moved in again, only by the run, named by `key`, that wrote them."""
        run = self._run()
        if run.get("key") == key:
            return
        if run.get("moving") or any(self.training.glob("checkpoint-*")):
            if not self._overwrite:
                raise ValueError(
                    f"{self.path} holds an unfinished run with other models, data or settings: repeat its command "
                    "to resume it, or add --overwrite to discard it"
                )
            self.discard_training()
        atomic.make_folder(self.training)
        self._record({"version": VERSION, "key": key, "answers_per_prompt": answers_per_prompt})

    def stage(self, *parts: Any) -> None:
        """Save a model and its tokenizer to `staging`, in place of what is there."""
        shutil.rmtree(self.staging, ignore_errors=True)
        with atomic.naming(self.staging):
            for part in parts:
                part.save_pretrained(self.staging)

    def publish(self, card: str) -> None:
        """Move the staged model in. Its configs go last, as they make a folder pass for a model."""
        atomic.write({self.staging / "README.md": card.encode()})
        staged = [path for path in self.staging.rglob("*") if path.is_file()]
        staged.sort(key=lambda path: path.name.endswith("config.json"))
        moves = {self.path / path.relative_to(self.staging): path for path in staged}
        # What is left of an earlier model could be loaded in place of this one.
        stale = {path for pattern in _MODEL_FILES for path in self.path.glob(pattern)} - moves.keys()
        run = self._run()
        names = {*run.get("moving", ()), *(path.name for path in self.staging.iterdir())}
        self._record(run | {"moving": sorted(names)})
        for path in moves:
            atomic.make_folder(path.parent)
        atomic.move_in(moves)
        for path in stale:
            path.unlink()

    def discard_training(self) -> None:
        """In an order that a kill cannot spoil: half a checkpoint is never resumed, and `run.json` goes last."""
        for state in self.training.glob("checkpoint-*/trainer_state.json"):
            state.unlink()
        for folder in self.training.iterdir():
            if folder.is_dir():
                shutil.rmtree(folder)
        shutil.rmtree(self.training)

    def _run(self) -> dict[str, Any]:
        """Empty if `run.json` is missing, damaged or of another version."""
        try:
            run = json.loads(self._run_file.read_bytes())
        except (OSError, ValueError):
            return {}
        return run if isinstance(run, dict) and run.get("version") == VERSION else {}

    def _record(self, run: dict[str, Any]) -> None:
        atomic.write({self._run_file: json.dumps(run).encode()})
