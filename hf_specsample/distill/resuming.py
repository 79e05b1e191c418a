"""Finding the last checkpoint that a stopped run can go on from."""

import json
import zipfile
from pathlib import Path

import safetensors

from .. import notices

_WEIGHTS = ("*model*.safetensors", "*model*.bin")
_ALSO_READ = ("config.json", "adapter_config.json", "*.index.json", "*.pt", "rng_state*.pth")
_STATE = "trainer_state.json"
_OPTIMISER = ("optimizer.pt", "scheduler.pt")


def last_checkpoint(folder: Path, *, with_optimiser: bool = True) -> str | None:
    """Warns of each later one, which is damaged."""
    steps = {path: path.name.removeprefix("checkpoint-") for path in folder.glob("checkpoint-*")}
    for _, path in sorted(((int(step), path) for path, step in steps.items() if step.isdigit()), reverse=True):
        if (fault := checkpoint_fault(path, with_optimiser=with_optimiser)) is None:
            return str(path)
        notices.warn(f"{path} is passed over, and its steps are taken again: {fault}")
    return None


def checkpoint_fault(folder: Path, *, with_optimiser: bool = False) -> str | None:
    """Why training cannot go on from it. Files that `Trainer` does not read again are not looked at."""
    required = [folder / name for name in (_STATE, *(_OPTIMISER if with_optimiser else ()))]
    if fault := _file_fault([*required, *_files(folder, _ALSO_READ)]) or _weights_fault(folder):
        return fault
    # The run ends by loading the best checkpoint, which may be an earlier one.
    best = json.loads((folder / _STATE).read_bytes()).get("best_model_checkpoint")
    return _weights_fault(Path(best)) if best and Path(best).is_dir() else None


def _weights_fault(folder: Path) -> str | None:
    weights = _files(folder, _WEIGHTS)
    return _file_fault(weights) if weights else f"{folder} has no weights"


def _files(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return [path for pattern in patterns for path in folder.rglob(pattern)]


def _file_fault(paths: list[Path]) -> str | None:
    return next((f"{path} is missing or cut short" for path in paths if not _is_whole(path)), None)


def _is_whole(path: Path) -> bool:
    """No tensor is read: a safetensors header gives the file's length, and torch's files end in a zip index."""
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            safetensors.safe_open(path, "pt")
        else:
            zipfile.ZipFile(path).close()
    except (OSError, ValueError, safetensors.SafetensorError, zipfile.BadZipFile):
        return False
    return True
