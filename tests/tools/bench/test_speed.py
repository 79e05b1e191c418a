"""The benchmarks behind docs/performance.md, on tiny models."""

import json
import re

import pytest

from benchmarks import costs, one_text, speed
from benchmarks.peers import Timing

from ... import toys
from ...kernels.samples import llama
from ..hub import saved


def cells(output, heading):
    return [[float(cell) for cell in row.split("|")] for row in re.findall(rf"^\| {heading} +\|(.*)\|$", output, re.M)]


@pytest.fixture(scope="module")
def wide_pair(tmp_path_factory):
    """The flags for a pair that takes the kernels."""
    folder, target = tmp_path_factory.mktemp("pair"), llama(vocab_size=256).bfloat16()
    for name, model in dict(target=target, draft=toys.perturbed(target)).items():
        model.save_pretrained(folder / name)
        toys.tokenizer(chat=True).save_pretrained(folder / name)
    return ["--target", str(folder / "target"), "--draft", str(folder / "draft")]


def test_the_whole_call_counts_the_first_token():
    timings = {"plain": {"a": Timing(2, 1), "b": Timing(2, 1)}, "auto": {"a": Timing(1, 4), "b": Timing(4, 4)}}
    summary, by_prompt = cells(speed.report(timings, tokens=9, rows=1), "auto")
    assert by_prompt == [3.0, 1.5]
    assert summary == [2.0, 4.0, 4.0, 2.12, 2.36]


@pytest.mark.parametrize("flags", [[], ["--batch-size=2", "--top-p=0.8", "--random-draft", "--ways", "off", "paper"]])
def test_each_way_is_timed(flags, tmp_path, capsys):
    target, draft = saved.chat_pair(tmp_path)
    rows = [dict(question_id=81, turns=["Why?"]), dict(task_id="HumanEval/3", prompt="def f():")]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    prompts = ["--prompts", str(tmp_path / "rows.jsonl"), "--ids", "81,HumanEval/3"]
    speed.main(["--target", target, "--draft", draft, *prompts, "--tokens=12", *flags])
    output = capsys.readouterr().out
    assert all(len(cells(output, way)) == 2 for way in flags[-2:] or ["plain", "assisted", "off", "auto"])


def test_one_text_is_found_with_the_kernels_and_its_absence_is_too(wide_pair, capsys, monkeypatch):
    flags = [*wide_pair, "--count=1", "--tokens=12"]
    assert one_text.main(flags) == 0
    (ours, _), (plain, _) = cells(capsys.readouterr().out, "(?:hf_specsample|plain)")
    assert 0 < ours < 0.1 and 0 < plain < 0.1
    stock = one_text.speculative

    def moved(*args):
        reply = stock(*args)
        return reply._replace(logits=reply.logits + (args[-1] == 7))

    monkeypatch.setattr(one_text, "speculative", moved)
    assert one_text.main(flags) == 1


def test_the_costs_of_the_parts(wide_pair, capsys, monkeypatch):
    monkeypatch.setattr("hf_specsample.drafters.draft_model.SMALLEST", 0)
    for name, value in dict(WIDTHS=(1, 5), CONTEXTS=(10, 20), REPEATS=1).items():
        monkeypatch.setattr(costs, name, value)
    costs.main(["start", "passes", "context", "memory", *wide_pair])
    output = capsys.readouterr().out
    assert all(0 < float(share) < 100 for share in re.findall(r"([\d.]+)%", output)) and output.count("%") == 2
    assert len(cells(output, "A draft step")[0]) == 2
