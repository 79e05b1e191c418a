"""Putting an export in a folder or on the Hub, without replacing what is there unless told to."""

from collections.abc import Mapping
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi

from ... import atomic

_NAMES_SHOWN = 3


def write(files: Mapping[str, str], folder: Path, *, force: bool = False) -> None:
    """Writes nothing at all if any file is in the way, or the disk cannot hold them all."""
    changed = {name: text.encode() for name, text in files.items() if not _holds(folder / name, text.encode())}
    for name in changed:
        path = folder / name
        if path.is_dir():
            raise IsADirectoryError(f"{path} is a folder, where the export needs a file")
        if blocker := next((parent for parent in path.parents if parent.is_file()), None):
            raise NotADirectoryError(f"{blocker} is a file, where the export needs a folder")
    if not force:
        _refuse([name for name in changed if (folder / name).exists() or (folder / name).is_symlink()], str(folder))
    for name in changed:
        atomic.make_folder((folder / name).parent)
    atomic.write({folder / name: data for name, data in changed.items()})


def push(files: Mapping[str, str], repository: str, *, space: bool = False, force: bool = False) -> str:
    """Uploads `files` in one commit, creating the repository if need be. Returns its address."""
    api = HfApi()
    kind = "space" if space else "model"
    is_new = not api.repo_exists(repository, repo_type=kind)
    url = api.create_repo(repository, repo_type=kind, space_sdk="gradio" if space else None, exist_ok=True)
    if not (force or is_new):  # a new Space comes with a README.md of the Hub's making
        present = set(api.list_repo_files(url.repo_id, repo_type=kind))
        _refuse([name for name in files if name in present], f"the repository {url.repo_id}")
    additions = [CommitOperationAdd(name, text.encode()) for name, text in files.items()]
    api.create_commit(url.repo_id, additions, commit_message="Export hf_specsample", repo_type=kind)
    return str(url)


def _holds(path: Path, data: bytes) -> bool:
    return path.is_file() and path.read_bytes() == data


def _refuse(names: list[str], place: str) -> None:
    if names:
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        raise FileExistsError(
            f"{place} already has {', '.join(names[:_NAMES_SHOWN])}{more}; to replace, pass --overwrite"
        )
