"""Writing results so that a bad path costs no measurement."""

import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any


def require_writable(path: Path) -> None:
    """Call it before measuring. Leaves an existing file as it is."""
    if path.is_dir():
        raise ValueError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise ValueError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"cannot write {path}: permission denied")


def save(path: Path, write: Callable[[Path], object]) -> None:
    """If `path` has gone bad since it was checked, write a temporary file, and raise an error that names it."""
    try:
        write(path)
    except OSError as error:
        handle, spare = tempfile.mkstemp(prefix=f"{path.stem}-", suffix=path.suffix)
        os.close(handle)
        write(Path(spare))
        raise OSError(f"could not write {path} ({error.strerror}); saved as {spare} instead") from error


def save_json(path: Path, data: Any) -> None:
    save(path, lambda place: place.write_text(json.dumps(data, indent=1) + "\n", encoding="utf-8"))
