"""Writing results so that a bad path costs no measurement."""

import json
import os
import tempfile
import uuid
from pathlib import Path
from typing import Any

from ... import atomic


def require_writable(path: Path) -> None:
    """Call it before measuring. Leaves an existing file as it is."""
    if path.is_dir():
        raise ValueError(f"cannot write {path}: it is a folder")
    folder = _behind_link(path).parent
    if not _is_stream(path) and not folder.is_dir():
        raise ValueError(f"cannot write {path}: there is no folder {folder}")
    if path.exists() and not os.access(path, os.W_OK):
        raise ValueError(f"cannot write {path}: permission denied")
    if not _is_stream(path) and not os.access(folder, os.W_OK):
        raise ValueError(f"cannot write {path}: permission denied in {folder}")


def save(path: Path, data: bytes) -> None:
    """If `path` has gone bad since it was checked, write a temporary file, and raise an error that names both."""
    try:
        if _is_stream(path):
            with atomic.naming(path):
                path.write_bytes(data)
        else:
            atomic.write({_behind_link(path): data})
    except OSError as error:
        try:
            spare = Path(tempfile.gettempdir(), f"{path.stem}-{uuid.uuid4().hex}{path.suffix}")
            atomic.write({spare: data})
        except OSError:
            raise error from None
        raise OSError(f"{error}; saved as {spare} instead") from error


def save_json(path: Path, data: Any) -> None:
    save(path, f"{json.dumps(data, indent=1)}\n".encode())


def _is_stream(path: Path) -> bool:
    """A pipe or a device, such as /dev/stdout, holds no old file and must not be replaced by one."""
    return path.exists() and not path.is_file()


def _behind_link(path: Path) -> Path:
    return path.resolve() if path.is_symlink() else path
