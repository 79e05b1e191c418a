"""The one way that a command writes a file: after a full disk or a kill, the path holds the old file or the new."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path


def write(files: Mapping[Path, bytes]) -> None:
    """No file is replaced until all are on the disk. A link is replaced itself, not written through."""
    partials = {path: path.with_name(f".{uuid.uuid4().hex}.partial") for path in files}
    try:
        for path, partial in partials.items():
            with naming(path):
                partial.write_bytes(files[path])
        move_in(partials)
    finally:
        for partial in partials.values():
            with contextlib.suppress(OSError):  # it has moved in, or was never made
                partial.unlink()


def move_in(finished: Mapping[Path, Path]) -> None:
    """Give each path the file that was finished for it elsewhere on the same disk, in the order given."""
    for path, new in finished.items():
        with naming(path):
            with new.open("rb+") as file:
                os.fsync(file.fileno())  # some file systems say only now that they are full
            if path.is_file():
                shutil.copymode(path, new)
    for path, new in finished.items():
        with naming(path):
            new.replace(path)


def make_folder(folder: Path) -> None:
    with naming(folder):
        folder.mkdir(parents=True, exist_ok=True)


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """For a block that only writes to `path`. safetensors, tokenizers and torch report a full disk without it."""
    try:
        yield
    except Exception as error:
        raise failure(path, error) from error


def failure(path: Path, error: Exception) -> OSError:
    return OSError(f"could not write {path} ({getattr(error, 'strerror', None) or error})")
