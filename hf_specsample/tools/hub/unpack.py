"""Importing hf_specsample from its bundled sources. An export carries this file as it is, beside `generate.py`.

transformers fetches only files that lie side by side, and insists on every library that they import, optional or
not. So the package travels as text. It is imported from real files because Numba caches compiled code next to them.
"""

import hashlib
import importlib
import importlib.util
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType


def import_bundled(module: str, sources: Mapping[str, str], cache: Path) -> ModuleType:
    """`module` of the package in `sources`, which gets a name of its own so that different copies can coexist."""
    name = "hf_specsample_" + hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()[:16]
    if name not in sys.modules:
        if not (cache / name).exists():
            _write(sources, cache / name)
        _import(name, cache / name)
    return importlib.import_module(f"{name}.{module}")


def _write(sources: Mapping[str, str], folder: Path) -> None:
    """All or nothing, as the ranks of one job may get here together."""
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        staged = Path(scratch, folder.name)
        for path, text in sources.items():
            (staged / path).parent.mkdir(parents=True, exist_ok=True)
            (staged / path).write_bytes(text.encode())
        try:
            staged.rename(folder)
        except OSError:
            if not folder.exists():
                raise


def _import(name: str, folder: Path) -> None:
    spec = importlib.util.spec_from_file_location(name, folder / "__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules[name] = package = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(package)
    except BaseException:
        del sys.modules[name]
        raise
