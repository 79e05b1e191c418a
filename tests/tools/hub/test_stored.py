"""Exports that earlier releases wrote still run beside this one."""

import io
import subprocess
import zipfile
from pathlib import Path

import pytest

import hf_specsample
from hf_specsample.tools.hub import publish
from hf_specsample.tools.hub.unpack import import_bundled

from ... import toys
from .test_loader import FIXED, assert_speculated_exactly, carrying, sample, through


@pytest.fixture(scope="module", params=["e5a4060", "198e17a"])
def stored(request, tmp_path_factory):
    """Written by that commit's own code."""
    command = ["git", "archive", "--format=zip", f"{request.param}:hf_specsample"]
    try:
        done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("this checkout lacks the history")
    with zipfile.ZipFile(io.BytesIO(done.stdout)) as archive:
        sources = {name: archive.read(name).decode() for name in archive.namelist() if name.endswith(".py")}
    contents = import_bundled("hub.contents", sources, tmp_path_factory.mktemp("release"))
    folder = tmp_path_factory.mktemp("stored")
    publish.write(contents.repository_files("stored"), folder)
    return folder


@pytest.mark.parametrize("way", ["named in the call", "enabled", "carried"])
def test_a_stored_export_speculates(stored, way, tmp_path):
    (target, draft), inputs = toys.pair(), toys.prompts()
    plain, route = sample(target, **inputs), through(stored)
    if way == "enabled":
        hf_specsample.enable(target, None)
    elif way == "carried":
        target, route = carrying(target, stored, tmp_path), {}
    assert_speculated_exactly(sample(target, **inputs, **route, assistant_model=draft, speculative_config=FIXED), plain)
