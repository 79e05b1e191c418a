"""benchmarks/gpu.py, gpu_check.py and scaling.py, which run on scripted models."""

import json

import pytest
import torch

import hf_specsample
from benchmarks import gpu, gpu_check, scaling
from benchmarks.memory import PeakBytes
from benchmarks.scripted import PERIOD, scripted_pair
from hf_specsample.tools.bench.modes import plan

from .clock import FakeClock, trusting


@pytest.mark.parametrize(("agreement", "dtype"), [(0.3, torch.float32), (0.8, torch.bfloat16)])
def test_the_draft_agrees_as_often_as_scripted_and_cannot_tell_when(agreement, dtype):
    ids = torch.arange(2 * PERIOD)[None]
    target, draft = (
        model(ids).logits[0].detach().float() for model in scripted_pair(*gpu.TINY, agreement, dtype=dtype)
    )
    assert torch.equal(target.argmax(-1), ids[0] + 1)
    right, confidence = draft.argmax(-1) == ids[0] + 1, draft.softmax(-1).amax(-1)
    assert right.float().mean() == pytest.approx(agreement)
    assert abs(confidence[right].mean() - confidence[~right].mean()) < 0.02


def test_the_gpu_check_passes_in_its_tiny_mode_and_says_what_it_is(tmp_path, capsys):
    assert gpu_check.main(["--tiny", f"--json={tmp_path / 'out.json'}"]) == 0
    tests, speed = json.loads((tmp_path / "out.json").read_text())["parts"].values()
    assert {case["outcome"] for case in tests["results"]} <= {"passed", "skipped"}
    assert any(case["measured"].get("waits a round") == "1" for case in tests["results"])
    modes = {mode["name"]: mode for mode in speed["results"]["modes"]}
    assert modes.keys() >= {"plain", "compiled plain", "assisted (eager)", "off"}
    assert all(mode["matches_plain"] for name, mode in modes.items() if name != "plain")
    assert len({modes[f"K=4 ({name})"]["acceptance_rate"] for name in ("eager", "draft", "head")}) == 1
    assert speed["results"]["first_call_extra_seconds"].keys() == {"off", "auto (head)", "auto (draft)"}
    text = capsys.readouterr().out
    assert "SCRIPTED" in text and "not GPU figures" in text and "without a CUDA graph" not in text


def test_a_part_that_crashes_or_hangs_loses_nothing_else(tmp_path, monkeypatch):
    programs = dict(crash="import os; os.abort()", hang="import time; time.sleep(60)")
    programs["fine"] = "import sys; open(sys.argv[1], 'w').write('{\"modes\": []}')"
    parts = [gpu_check.Part(name, 1 if name == "hang" else 60, ["-c", code]) for name, code in programs.items()]
    monkeypatch.setattr(gpu_check, "TINY", parts)
    assert gpu_check.main(["--tiny", f"--json={tmp_path / 'out.json'}"]) == 1
    parts = json.loads((tmp_path / "out.json").read_text())["parts"].values()
    assert [part["outcome"] for part in parts] == ["failed", "timed out", "passed"]


def test_the_parts_share_one_time_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(
        gpu_check, "TINY", [gpu_check.Part(name, 60, ["-c", "import time; time.sleep(30)"]) for name in "ab"]
    )
    monkeypatch.setattr(gpu_check, "SECONDS", 1)
    assert gpu_check.main(["--tiny", f"--json={tmp_path / 'out.json'}"]) == 1
    parts = json.loads((tmp_path / "out.json").read_text())["parts"].values()
    assert [part["outcome"] for part in parts] == ["timed out"] * 2


def test_the_gpu_benchmark_does_not_build_8b_weights_on_a_cpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit):
        gpu.main([])
    assert "no CUDA device" in capsys.readouterr().err


def test_the_peak_counts_what_is_held_at_once_and_not_views():
    weight = torch.zeros(5000)
    with PeakBytes() as meter:
        kept = weight[:100].clone()
        for _ in range(3):
            torch.zeros(250).add_(kept[0])
    assert meter.peak == 4 * (100 + 250)


@pytest.mark.parametrize("growth", [0, 0.05])
def test_the_time_check_notices_a_draft_step_that_slows_with_length(growth, monkeypatch):
    target, draft = scripted_pair(*gpu.TINY, agreement=1)
    clock, read = FakeClock(monkeypatch), []
    draft.model.rotary_emb.register_forward_hook(
        lambda module, args, kwargs, output: read.append(int([*args, *kwargs.values()][1].max())), with_kwargs=True
    )
    clock.charge(target, 1)
    clock.charge(draft, lambda tokens: 0.1 + growth * (read[-1] if read else 0))
    monkeypatch.setattr(scaling, "_pair", lambda vocab: (target, draft))
    monkeypatch.setattr(scaling, "plan", lambda *args, **kwargs: trusting(plan(*args, **kwargs)))
    *_, fixed = scaling.time_per_token(short=11, long=41, repeats=1)
    assert fixed.holds == (not growth)


@pytest.mark.parametrize("leaky", [False, True])
def test_the_memory_checks_notice_kept_logits(leaky, monkeypatch):
    kept, generate = [], hf_specsample.generate

    def keeping(*args, **kwargs):
        kept.append(generate(*args, **kwargs, output_logits=leaky, return_dict_in_generate=leaky))

    monkeypatch.setattr(hf_specsample, "generate", keeping)
    tensors, _ = scaling.memory_over_calls(calls=2, warm_up=2)
    assert tensors.holds == (not leaky)
    assert next(scaling.memory_of_a_round(vocab=8000, short=(4, 11), long=(16, 41))).holds == (not leaky)
