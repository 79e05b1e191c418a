"""`generate`, `bench` and `serve` each take the target's own drafts, and a head's folder."""

import json
import re

import pytest
import torch

from hf_specsample import last_stats
from hf_specsample.runners import compat
from hf_specsample.tools.cli import serve
from hf_specsample.tools.cli.main import main

from ... import toys
from ...drafters.heads import toys as heads
from ...oracle import plain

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
def test_serve(command, monkeypatch):
    sources = []
    monkeypatch.setattr(compat, "require_server", lambda: None)
    monkeypatch.setattr(compat, "run_server", lambda source, listener, **settings: sources.append(source))
    monkeypatch.setattr(serve.terminal, "show", lambda log: None)
    monkeypatch.setattr(serve.terminal, "shorten_warnings", lambda: None)
    assert command("serve", "--port", 0) == 0
    model = sources[0].model()
    ids = plain(model, **toys.prompts())
    stats = last_stats(model._target)
    assert stats.drafted and stats.fallback is None
    assert torch.equal(ids, plain(model, **toys.prompts(), speculative_config=dict(draft_length=0)))
