"""benchmarks/quality.py and its scores."""

import json

import pytest

from benchmarks import quality, scores
from benchmarks.tasks import HumanEval
from tests import toys

PROBLEM = dict(
    prompt='def double(x):\n    """Twice x."""\n', entry_point="double", test="def check(f): assert f(3) == 6"
)
ARTICLE = dict(category="summarization", turns=["Summarize: it rained all day."], reference=["It rained."])


def write(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    root = tmp_path_factory.mktemp("quality")
    for name, model in zip(("target", "draft"), toys.pair(), strict=True):
        model.save_pretrained(root / name)
        toys.tokenizer().save_pretrained(root / name)
    summaries = write(root / "summaries.jsonl", ARTICLE, dict(category="qa", turns=["Why?"]), ARTICLE, ARTICLE)
    problems = write(root / "problems.jsonl", PROBLEM)
    paths = dict(target=root / "target", draft=root / "draft", summaries=summaries, humaneval=problems)
    return [f"--{name}={path}" for name, path in paths.items()] + ["--summary-tokens=8", "--code-tokens=8"]


def test_rouge_2_counts_each_pair_of_words_no_more_often_than_the_reference_has_it():
    assert scores.rouge_2("The cat, the cat sat.", "the cat sat down") == pytest.approx(2 * 2 / (4 + 3))
    assert scores.rouge_2("", "word") == 0


def test_the_intervals_for_rates_are_those_of_newcombes_worked_example():
    first, _, difference = scores.compare_rates([1] * 48 + [0] * 32, [1] * 56 + [0] * 14)
    assert first == pytest.approx((0.6, 0.4905, 0.7004), abs=1e-4)
    assert difference == pytest.approx((0.2, 0.0524, 0.3339), abs=1e-4)


def test_the_interval_for_a_difference_of_means_is_paired():
    first, _, difference = scores.compare_means([0, 1] * 50, [0.25, 1.25] * 50)
    assert first == pytest.approx((0.5, 0.5 - 1.96 * 0.05, 0.5 + 1.96 * 0.05), abs=0.015)
    assert difference == (0.25, 0.25, 0.25)


@pytest.mark.parametrize(
    ("completion", "seconds", "score"),
    [
        ("\n    return 2 * x\nprint(unfinished", 60, 1),
        ("\n    return x", 60, 0),
        ("\n    raise SystemExit(0)", 60, 0),
        ("\n    while True: pass", 0.2, 0),
    ],
)
def test_a_program_passes_only_if_its_tests_run_to_their_end(completion, seconds, score, tmp_path):
    task = HumanEval(write(tmp_path / "problems.jsonl", PROBLEM), 8, seconds)
    assert task.score(task.rows[0], completion) == score


@pytest.mark.parametrize(("limit", "summaries"), [([], 3), (["--minutes=1e-12"], 2)])
def test_both_tasks_are_scored_in_both_modes(flags, limit, summaries, tmp_path, capsys):
    quality.main([*flags, *limit, "--run-code", "--batch-size=2", f"--json={tmp_path / 'out.json'}"])
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [(row["measure"], row["problems"]) for row in results] == [
        ("ROUGE-2", summaries),
        ("HumanEval pass rate", 1),
    ]
    assert all(sample["plain"]["text"] != sample["rejection"]["text"] for sample in results[0]["samples"])
    assert "0.000 [0.000, 0.793]" in capsys.readouterr().out


def test_code_runs_only_on_request(flags, capsys):
    with pytest.raises(SystemExit):
        quality.main(flags)
    assert "allow it with --run-code" in capsys.readouterr().err


def test_a_summary_with_no_reference_is_named(flags, tmp_path, capsys):
    path = write(tmp_path / "bare.jsonl", ARTICLE, dict(turns=["Summarize: nothing."]))
    with pytest.raises(SystemExit):
        quality.main([*flags, "--run-code", f"--summaries={path}"])
    assert "bare.jsonl, line 2: no text in 'reference'" in capsys.readouterr().err
