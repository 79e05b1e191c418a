"""`hf-specsample export`. Uploads go to a stand-in on loopback."""

import functools
import importlib.metadata

import huggingface_hub
import pytest
from packaging.requirements import Requirement

from hf_specsample.tools.cli.main import main
from hf_specsample.tools.hub import publish

from ...disks import full_disk
from ..hub import stand_in


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    with stand_in.serving() as hub:
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(publish, "HfApi", functools.partial(huggingface_hub.HfApi, hub.url, token="stand-in"))
        yield hub


def export(*args):
    return main(["export", *map(str, args)])


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def requirements(path):
    return [Requirement(line) for line in path.read_text().splitlines()]


def test_a_repository_has_tags_a_version_and_only_the_packages_own_requirements(tmp_path, hub):
    assert export(tmp_path) == 0
    card = huggingface_hub.ModelCard.load(tmp_path / "README.md")
    assert card.data.library_name == "transformers" and "custom_generate" in card.data.tags
    version = importlib.metadata.version("hf_specsample")
    assert f'__version__ = "{version}"' in (tmp_path / "custom_generate/generate.py").read_text()
    listed = requirements(tmp_path / "custom_generate/requirements.txt")
    assert {each.name for each in listed} == {"torch", "transformers", "accelerate"}
    assert [len(each.specifier) for each in listed if each.name == "transformers"] == [1, 1]
    assert not hub.created


def test_a_space_has_its_settings_and_asks_for_the_kernels(tmp_path):
    assert export(tmp_path, "--space") == 0
    card = huggingface_hub.SpaceCard.load(tmp_path / "README.md")
    assert card.data.sdk == "gradio" and (tmp_path / card.data.app_file).is_file()
    names = {each.name for each in requirements(tmp_path / "requirements.txt")}
    assert names == {"torch", "transformers", "accelerate", "numba"}


def test_a_users_file_stops_the_export_unless_forced(tmp_path, capsys):
    mine = {"README.md": b"mine", "notes.txt": b"mine too"}
    for name, data in mine.items():
        (tmp_path / name).write_bytes(data)
    assert export(tmp_path) == 1
    assert "already has README.md; to replace, pass --overwrite" in capsys.readouterr().err
    assert files_in(tmp_path) == mine
    assert export(tmp_path, "--overwrite") == 0
    assert files_in(tmp_path)["README.md"] != b"mine" and files_in(tmp_path)["notes.txt"] == b"mine too"
    assert export(tmp_path) == 0  # nothing would change


def test_a_full_disk_leaves_the_earlier_export_whole_and_can_be_tried_again(tmp_path, capsys):
    (tmp_path / "custom_generate").mkdir()
    earlier = dict.fromkeys(["README.md", "custom_generate/generate.py", "custom_generate/sources.py"], b"earlier")
    for name, data in earlier.items():
        (tmp_path / name).write_bytes(data)
    with full_disk(50_000):
        status = export(tmp_path, "--overwrite")
    assert status == 1 and "sources.py" in capsys.readouterr().err
    assert files_in(tmp_path) == earlier
    assert export(tmp_path, "--overwrite") == 0


def test_force_replaces_a_link_and_not_the_file_behind_it(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "original").write_text("mine")
    (tmp_path / "out/README.md").symlink_to(tmp_path / "original")
    assert export(tmp_path / "out", "--overwrite") == 0
    assert (tmp_path / "original").read_text() == "mine"


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["file"], "file is a file"),
        (["folder", "--overwrite"], "README.md is a folder"),
        ([""], "DIR is empty"),
        (["out", "--push", "name"], "needs the owner"),
        (["out", "--push", "a/b/c"], "a/b/c"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(tmp_path, monkeypatch, capsys, hub, args, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_text("mine")
    (tmp_path / "folder/README.md").mkdir(parents=True)
    assert export(*args) == 1
    assert message in capsys.readouterr().err
    assert files_in(tmp_path) == {"file": b"mine"} and not hub.created


@pytest.mark.parametrize(("flags", "kind", "sdk"), [([], "models", None), (["--space"], "spaces", "gradio")])
def test_push_uploads_the_export_and_nothing_else_in_the_folder(tmp_path, capsys, hub, flags, kind, sdk):
    (tmp_path / "notes.txt").write_text("private")
    assert export(tmp_path, *flags, "--push", "someone/fast") == 0
    (tmp_path / "notes.txt").unlink()
    assert hub.repositories == {f"{kind}/someone/fast": files_in(tmp_path)}
    assert hub.created[0].get("sdk") == sdk
    assert f"Pushed to {hub.url}/" in capsys.readouterr().out


def test_push_leaves_a_repositorys_own_files_unless_forced(tmp_path, capsys, hub):
    mine = {"README.md": b"mine", "config.json": b"{}"}
    remote = hub.repositories["models/someone/fast"] = dict(mine)
    assert export(tmp_path, "--push", "someone/fast") == 1
    assert "someone/fast already has README.md" in capsys.readouterr().err
    assert remote == mine
    assert export(tmp_path, "--push", "someone/fast", "--overwrite") == 0
    assert remote == mine | files_in(tmp_path)
    assert b"custom_generate='someone/fast'" in remote["README.md"]


def test_a_new_spaces_own_card_is_replaced_but_not_one_that_was_there_before(tmp_path, capsys, hub):
    assert export(tmp_path, "--space", "--push", "someone/demo") == 0
    remote = hub.repositories["spaces/someone/demo"]
    assert remote["README.md"] == (tmp_path / "README.md").read_bytes()
    remote["README.md"] = b"mine"
    assert export(tmp_path, "--space", "--push", "someone/demo") == 1
    assert "already has README.md" in capsys.readouterr().err and remote["README.md"] == b"mine"
