"""The bundle gives back the package, whatever modules it has."""

import sys
from pathlib import Path

import pytest
from transformers.dynamic_module_utils import get_imports, get_relative_imports

import hf_specsample
from hf_specsample.tools.hub import contents
from hf_specsample.tools.hub.unpack import import_bundled


def test_the_bundle_holds_every_module_unchanged():
    package = Path(hf_specsample.__file__).parent
    names = {}
    exec(contents.repository_files("speculate")["custom_generate/sources.py"], names)
    sources = names["SOURCES"]
    assert {package / name for name in sources} == set(package.rglob("*.py"))
    assert all((package / name).read_text(encoding="utf-8") == text for name, text in sources.items())


def test_the_loader_sees_no_import_in_the_bundle(exported):
    bundle = exported / "custom_generate/sources.py"
    assert get_imports(bundle) == get_relative_imports(bundle) == []


def test_new_modules_travel_and_are_imported_from_real_files(tmp_path, monkeypatch):
    modules = {"__init__.py": "", "a.py": "WORD = '''é\\n\"\"\"'''", "new/__init__.py": "from ..a import WORD\n"}
    for name, text in modules.items():
        (tmp_path / "package" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "package" / name).write_text(text, encoding="utf-8")
    monkeypatch.setattr(contents, "_PACKAGE", tmp_path / "package")
    names = {}
    exec(contents._bundle(contents._sources()), names)
    module = import_bundled("new", names["SOURCES"], tmp_path)
    assert module.WORD == 'é\n"""'
    assert Path(module.__file__).read_text() == modules["new/__init__.py"]


def test_a_failed_import_leaves_no_half_made_package(tmp_path):
    before = set(sys.modules)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            import_bundled("a", {"__init__.py": "1 / 0", "a.py": ""}, tmp_path)
    assert not [name for name in sys.modules.keys() - before if name.startswith("hf_specsample")]
