"""`hf-specsample bench`, on tiny models saved to disk."""

import json
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import soundfile
import transformers as tf

import hf_specsample
from hf_specsample.tools.bench import report as reporting
from hf_specsample.tools.bench import runner
from hf_specsample.tools.cli.main import main
from tests import toys
from tests.disks import full_disk
from tests.tools.hub.saved import whisper_pair

QUICK = ["--max-new-tokens", "8", "--repeats", "1", "--limit", "1", "--draft-length", "2"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    sizes = dict(vocab_size=toys.VOCAB, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4, eos_token_id=None)
    t5 = toys.seeded(lambda: tf.T5ForConditionalGeneration(tf.T5Config(**sizes, decoder_start_token_id=0)))
    target, draft = toys.pair()
    whisper, whisper_draft = whisper_pair()
    wider = toys.causal_lm(vocab_size=toys.VOCAB + 8)
    models = {"target": target, "draft": draft, "padded": wider, "other": wider, "t5": t5, "t5d": toys.perturbed(t5)}
    models |= {"whisper": whisper, "whisper-draft": whisper_draft, "wide": toys.causal_lm(**toys.WIDE)}
    tf.WhisperFeatureExtractor(chunk_length=1).save_pretrained(root / "whisper")
    for name, model in models.items():
        model.save_pretrained(root / name)
        toys.tokenizer().save_pretrained(root / name)
    other = json.loads((root / "other" / "tokenizer.json").read_text())
    vocab = other["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (root / "other" / "tokenizer.json").write_text(json.dumps(other))
    return root


@pytest.fixture
def bench(saved, tmp_path, monkeypatch, capsys):
    """Runs the command, and returns its report's modes by name, the report and what it printed."""
    monkeypatch.chdir(saved)

    def run(*flags):
        path = tmp_path / "report.json"
        status = main(["bench", "--target", "target", *QUICK, "--json", str(path), *map(str, flags)])
        output = capsys.readouterr()
        assert status == 0, output.err
        report = json.loads(path.read_text())
        return {mode["name"]: mode for mode in report["modes"]}, report, output.out

    return run


def after_calls(monkeypatch, count, action):
    """Do something in the middle of a measurement."""
    calls, time_call = [], runner.time_call

    def counted(*args):
        if len(calls) == count:
            action()
        calls.append(args)
        return time_call(*args)

    monkeypatch.setattr(runner, "time_call", counted)


def test_it_prints_a_table_and_writes_the_report_and_the_plot(bench, tmp_path):
    modes, report, text = bench("--draft", "draft", "--repeats", 2, "--plot", tmp_path / "plot.png")
    assert list(modes) == ["plain", "off", "lookup", "assisted (draft)", "auto (draft)", "K=2 (draft)"]
    assert [mode["matches_plain"] for mode in modes.values()] == [None] + [True] * 5
    assert all(re.search(rf"^{re.escape(name)} +\d", text, re.MULTILINE) for name in modes)
    verdict, winner, code = text.splitlines()[-3:]
    assert (verdict, code) == (report["drafts"][0]["verdict"], report["winner"]["code"])
    assert report["winner"]["mode"] in winner
    assert (report["version"], len(report["runs"]), report["notes"]) == (1, 12, [])
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")

    manual = (Path(__file__).parents[3] / "docs" / "api.md").read_text()
    assert not [name for name in (*report, *modes["off"], *report["drafts"][0]) if f"`{name}`" not in manual]


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        (["--early-exit", 1], "early exit 1"),
        (["--draft", "other", "--other-tokenizer"], "other"),
        (["--target", "t5", "--draft", "t5d"], "t5d"),
    ],
)
def test_every_kind_of_draft_is_measured(bench, flags, name):
    modes, report, _ = bench("--modes", "plain,assisted,auto", "--max-new-tokens", 24, *flags)
    assert list(modes) == ["plain", "off", *(f"{kind} ({name})" for kind in ("assisted", "auto", "K=2"))]
    assert modes[f"K=2 ({name})"]["acceptance_rate"] is not None
    assert modes[f"K=2 ({name})"]["matches_plain"]
    assert report["notes"] == []


@pytest.mark.parametrize(
    "flags",
    [
        ["--draft", "draft"],
        ["--early-exit", 1],
        ["--draft", "other", "--other-tokenizer"],
        ["--target", "wide", "--draft", "self"],
    ],
    ids=lambda flags: str(flags[-1]),
)
def test_the_line_to_paste_makes_the_call_that_was_timed(bench, flags, monkeypatch):
    monkeypatch.setattr(reporting, "judge", lambda modes, *_: ([], modes[-1]))  # whatever the clock says
    *_, text = bench("--modes", "off", *flags)
    model = tf.AutoModelForCausalLM.from_pretrained("wide" if "wide" in flags else "target")
    names = dict(hf_specsample=hf_specsample, transformers=tf, model=model, tokenizer=toys.tokenizer())
    exec(text.splitlines()[-1], names | dict(inputs=toys.prompts() | dict(max_new_tokens=24)))
    stats = hf_specsample.last_stats(model)
    assert stats.fallback is None and len(stats.accepted_by_position) == 2 and stats.drafted > stats.rounds


def test_with_no_draft_it_compares_lookup_and_auto(bench):
    modes, report, text = bench("--target", "wide", "--max-new-tokens", 24)
    ours = ["auto (lookup)", "K=2 (lookup)", "auto (auto)", "K=2 (auto)"]
    assert list(modes) == ["plain", "off", "assisted (lookup)", *ours]
    assert [draft["name"] for draft in report["drafts"]] == ["lookup", "auto"] and report["notes"] == []
    assert modes["K=2 (auto)"]["tokens_per_round"] > 1.3 and all(modes[name]["matches_plain"] for name in ours)
    assert re.search(r"^Expect about \d+ s", text, re.MULTILINE)


@pytest.mark.parametrize("size", [1, 2])
def test_whisper_is_measured_on_audio_files(bench, tmp_path, size):
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, (50_000, 2))
    soundfile.write(tmp_path / "long stereo.FLAC", noise, 44_100)
    soundfile.write(tmp_path / "short.wav", noise[:4000, 0], 8000)
    (tmp_path / "._short.wav").write_bytes(b"macOS")
    flags = ["--target", "whisper", "--draft", "whisper-draft", "--limit", 2, "--batch-size", size]
    modes, report, text = bench(*flags, "--audio", tmp_path, "--modes", "plain,auto")
    assert "2 of 2 prompts" in text and report["notes"] == []
    assert modes["K=2 (whisper-draft)"]["acceptance_rate"] and modes["K=2 (whisper-draft)"]["matches_plain"]
    assert all(0 < run["decode_tokens"] < 8 * size for run in report["runs"])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--target whisper", "give it files with --audio"),
        ("--target target --audio target/config.json", "--audio is for Whisper"),
        ("--target whisper --audio target/config.json", "config.json: cannot read it as WAV"),
        ("--target whisper --audio missing.wav", "missing.wav: no such file"),
        ("--target whisper --audio target", "no file in it ends in"),
        ("--target whisper --audio a.wav --prompts b.txt", "neither --prompts"),
        ("--target whisper --audio a.wav --sample", "add --temperature"),
        ("--target whisper --audio a.wav --json a.wav", "different files"),
    ],
)
def test_bad_audio_is_refused_before_any_model_loads(flags, cause, saved, monkeypatch, capsys):
    monkeypatch.chdir(saved)
    monkeypatch.delattr("hf_specsample.tools.cli.loading.load")
    assert main(["bench", *flags.split()]) == 1 and cause in capsys.readouterr().err


def test_several_drafts_each_get_a_verdict_though_stock_refuses_one(bench):
    modes, report, text = bench("--draft", "draft", "padded", "--modes", "assisted")
    assert list(modes) == ["off", "assisted (draft)", "K=2 (draft)", "K=2 (padded)"]
    assert [draft["name"] for draft in report["drafts"]] == ["draft", "padded"]
    assert "assisted (padded) is left out" in text
    assert "kernels not measured" in text


@pytest.mark.parametrize(("seconds", "words"), [(0.1, "1 s"), (59, "59 s"), (600, "10 min")])
def test_the_expected_time_is_in_words(bench, monkeypatch, seconds, words):
    monkeypatch.setattr(runner.Benchmark, "_seconds_a_repeat", lambda *_: seconds)
    assert f"Expect about {words}," in bench("--modes", "off", "--draft", "draft")[2]


def test_a_batch_from_a_file_runs_without_stock_assisted(bench, tmp_path):
    path = tmp_path / "mine.txt"
    path.write_text("One prompt.\nA rather longer one.\nLeft over.\n")
    modes, _, text = bench(
        "--draft", "draft", "--prompts", path, "--batch-size", 2, "--limit", 3, "--draft-length", "none"
    )
    assert list(modes) == ["plain", "off", "lookup", "auto (draft)"]
    assert modes["auto (draft)"]["matches_plain"]
    assert "2 of 3 prompts" in text
    assert re.search(r"assisted \(draft\) is left out: .*batch", text)


def test_a_draft_is_judged_on_batches_by_every_rows_tokens_up_to_its_end(bench, tmp_path):
    toys.causal_lm(eos_token_id=list(range(0, toys.VOCAB, 9))).save_pretrained(tmp_path / "ending")
    toys.tokenizer().save_pretrained(tmp_path / "ending")
    (tmp_path / "mine.txt").write_text("One prompt.\nA rather longer one.\nWhy?\nAnd 4 more")
    flags = ["--prompts", tmp_path / "mine.txt", "--batch-size", 4, "--limit", 4, "--max-new-tokens", 24]
    _, report, _ = bench("--target", tmp_path / "ending", "--draft", "draft", *flags)
    (decoded,) = {run["decode_tokens"] for run in report["runs"]}
    assert report["drafts"][0]["speculation_gain"]
    for stats in (hf_specsample.SpeculativeStats(**run["stats"]) for run in report["runs"] if run["stats"]):
        assert stats.new_tokens < decoded + 4 < 4 * stats.new_tokens
        assert str(stats).startswith(f"{decoded + 4} tokens in")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--json nowhere/report.json", "there is no folder nowhere"),
        ("--json .", "it is a folder"),
        ("--json same.png --plot same.png", "different files"),
        ("--plot plot.doc", "end it in .png"),
        ("--plot plot.png --draft-length none", "needs some in --draft-length"),
        ("--plot plot.png", "needs matplotlib"),
        ("--draft-length 2,0", "lengths such as"),
        ("--modes plain,fast", "some of plain,assisted"),
        ("--prompts missing.jsonl", "no such file"),
        ("--column question", "need --prompts"),
        ("--batch-size 9", "give more with --prompts"),
        ("--batch-size 4 --limit 2", "raise --limit"),
    ],
)
def test_bad_input_is_refused_before_any_model_loads(flags, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert main(["bench", "--target", str(tmp_path / "no-model"), *flags.split()]) != 0
    assert cause in capsys.readouterr().err


def test_results_survive_a_folder_that_vanishes(saved, tmp_path, monkeypatch, capsys):
    folder = tmp_path / "out"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    after_calls(monkeypatch, 0, folder.rmdir)
    outputs = ["--json", str(folder / "report.json"), "--plot", str(tmp_path / "plot.svg")]
    assert main(["bench", "--target", str(saved / "target"), *QUICK, "--modes", "off", *outputs]) == 1
    output = capsys.readouterr()
    assert "K=2 (lookup)" in output.out
    assert json.loads(Path(re.search(r"saved as (.+) instead", output.err)[1]).read_text())["runs"]
    assert (tmp_path / "plot.svg").exists()


@pytest.mark.parametrize(("flag", "name"), [("--json", "report.json"), ("--plot", "plot.svg")])
def test_a_full_disk_keeps_the_earlier_file(flag, name, saved, tmp_path, capsys):
    pytest.importorskip("matplotlib.font_manager")  # which writes its cache on first use
    (tmp_path / name).write_text("earlier")
    with full_disk(200):
        status = main(["bench", "--target", str(saved / "target"), *QUICK, "--modes=off", flag, str(tmp_path / name)])
    assert status == 1 and f"could not write {tmp_path / name}" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_an_interrupted_run_reports_what_it_finished(saved, tmp_path, monkeypatch, capsys):
    def interrupt():
        raise KeyboardInterrupt

    after_calls(monkeypatch, 6, interrupt)  # two modes: a warm-up, the probe, one whole batch and half of the next
    flags = [
        "--draft",
        str(saved / "draft"),
        "--modes",
        "off",
        "--repeats",
        "3",
        "--json",
        str(tmp_path / "report.json"),
    ]
    assert main(["bench", "--target", str(saved / "target"), *QUICK, *flags]) == 130
    assert "stopped early, after 1 of 3 batches" in capsys.readouterr().out
    assert len(json.loads((tmp_path / "report.json").read_text())["runs"]) == 2
