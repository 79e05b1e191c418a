"""`generate`, `bench` and `serve` each take the target's own drafts, and a head's folder."""

import json
import re

import pytest

from hf_specsample.tools.cli.main import main

from ... import toys
from ...drafters.heads import toys as heads
from ..serving.running import assert_served_with_drafts

DRAFTS = pytest.mark.parametrize(("target", "draft"), [("wide", "self"), ("glm", "mtp"), ("llama", "eagle")])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    toys.causal_lm(**toys.WIDE).save_pretrained(folder / "wide")
    heads.llama().save_pretrained(folder / "llama")
    heads.save_eagle3(heads.eagle3(), folder / "eagle")
    glm = toys.causal_lm("glm4_moe", **heads.MTP_TARGETS["glm4_moe"], num_nextn_predict_layers=1)
    heads.save_with_mtp(glm, folder / "glm")
    for name in ("wide", "llama", "glm"):
        toys.tokenizer(chat=True).save_pretrained(folder / name)
    return folder


@pytest.fixture
def command(folder, monkeypatch, target, draft):
    """At a fixed length, where lookup is off, so whatever is drafted comes from `draft`."""
    monkeypatch.chdir(folder)
    return lambda *words: main([*map(str, words), "--target", target, "--draft", draft, "--draft-length", "2"])


@DRAFTS
def test_generate(command, capsys):
    assert command("generate", "Hello", "--max-new-tokens", 8, "--compare") == 0
    out = capsys.readouterr().out
    assert re.search(r"of [1-9]\d* drafted", out) and "fell back" not in out and "The text is the same" in out


@DRAFTS
def test_bench(command, draft, tmp_path):
    path = tmp_path / "report.json"
    assert command("bench", "--max-new-tokens", 8, "--limit", 1, "--repeats", 1, "--json", path) == 0
    report = json.loads(path.read_text())
    (fixed,) = (mode for mode in report["modes"] if mode["name"] == f"K=2 ({draft})")
    assert fixed["acceptance_rate"] is not None and fixed["matches_plain"]
    assert not [note for note in report["notes"] if not note.startswith("assisted (mtp)")]  # stock's own trouble


@DRAFTS
def test_serve(folder, target, draft, monkeypatch):
    monkeypatch.chdir(folder)
    assert_served_with_drafts("--target", target, "--draft", draft)
