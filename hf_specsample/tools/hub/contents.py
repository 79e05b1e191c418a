"""The files of an export, as a mapping from path to text."""

import importlib.metadata
from pathlib import Path

from huggingface_hub import ModelCardData, SpaceCardData
from packaging.requirements import Requirement

from ...demo.app import DRAFT, TARGET
from . import templates

_DISTRIBUTION = "hf_specsample"
_PACKAGE = Path(__file__).parents[2]
_FOR_COMMANDS_ONLY = {"filelock", "rich"}  # an export runs none
_LICENSE = "apache-2.0"
_TAGS = ["speculative-decoding", "speculative-sampling"]


def repository_files(name: str) -> dict[str, str]:
    """A `custom_generate` repository, which the card's examples load as `name`."""
    sources = _sources()
    fields = _fields()
    metadata = ModelCardData(library_name="transformers", license=_LICENSE, tags=["custom_generate", *_TAGS])
    return {
        "README.md": templates.CARD.format(metadata=metadata.to_yaml(), name=name, **fields),
        "custom_generate/generate.py": templates.SHIM.format(**fields),
        "custom_generate/unpack.py": sources["tools/hub/unpack.py"],
        "custom_generate/sources.py": _bundle(sources),
        "custom_generate/requirements.txt": _requirements(),
    }


def space_files() -> dict[str, str]:
    """A Space is checked out whole, so the package goes in as an ordinary folder."""
    fields = _fields()
    metadata = SpaceCardData(
        title="Exact speculative sampling",
        sdk="gradio",
        sdk_version="6.34.0",
        python_version="3.11",
        app_file="app.py",
        license=_LICENSE,
        models=[TARGET, DRAFT],
        tags=_TAGS,
    )
    return {
        "README.md": templates.SPACE_CARD.format(metadata=metadata.to_yaml(), **fields),
        "app.py": templates.APP.format(**fields),
        "requirements.txt": _requirements(extra="cpu"),
    } | {f"hf_specsample/{path}": text for path, text in _sources().items()}


def _fields() -> dict[str, str]:
    return dict(version=importlib.metadata.version(_DISTRIBUTION), target=TARGET, draft=DRAFT)


def _sources() -> dict[str, str]:
    paths = sorted(_PACKAGE.rglob("*.py"))
    return {path.relative_to(_PACKAGE).as_posix(): path.read_text(encoding="utf-8") for path in paths}


def _bundle(sources: dict[str, str]) -> str:
    """A literal for each line: open to review, yet hidden from the loader's search for lines that import."""
    lines = ['"""The source of hf_specsample, file by file."""', "", "SOURCES = {"]
    for path, text in sources.items():
        quoted = [f"        {line!r}" for line in text.splitlines(keepends=True) or [""]]
        lines += [f"    {path!r}: (", *quoted, "    ),"]
    return "\n".join([*lines, "}", ""])


def _requirements(extra: str = "") -> str:
    """One bound a line, since transformers checks only the first on each."""
    lines = []
    for requirement in map(Requirement, importlib.metadata.requires(_DISTRIBUTION) or ()):
        applies = requirement.marker is None or requirement.marker.evaluate({"extra": extra})
        if applies and requirement.name not in _FOR_COMMANDS_ONLY:
            bounds = sorted(map(str, requirement.specifier)) or [""]
            lines += [f"{requirement.name}{bound}\n" for bound in bounds]
    return "".join(lines)
