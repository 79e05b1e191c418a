import datetime
import decimal
import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from accelerate import PartialState

from hf_specsample.tools.answer_file import AnswerFile
from hf_specsample.tools.cli.main import main
from tests import toys
from tests.disks import full_disk

from .test_generate import command, folder  # noqa: F401

TOKENS = 8
RECORDS = [{"id": place, "prompt": f"Say {place}" + "!" * (place % 5)} for place in range(6)]
FLAGS = f"generate --target target --device-map cpu --max-new-tokens {TOKENS} --prompts in.jsonl --output out.jsonl"
OUT = Path("out.jsonl")


@pytest.fixture
def answer(command, folder, tmp_path, monkeypatch, capsys):  # noqa: F811
    def run(flags=""):
        capsys.readouterr()
        return main(f"{FLAGS} {flags}".split()), *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(PartialState, "_shared_state", {})
    for name in ("target", "draft"):
        Path(name).symlink_to(folder / name)
    save(RECORDS)
    return run


def save(records):
    Path("in.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


def lines():
    return [json.loads(line, parse_constant=pytest.fail) for line in OUT.read_bytes().splitlines()]


def plain(text):
    tokenizer = toys.tokenizer()
    ids = torch.tensor([tokenizer.encode(text)])
    output = toys.causal_lm().generate(ids, max_new_tokens=TOKENS)
    return tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)


@pytest.mark.parametrize(
    ("flags", "form"),
    [
        ("--draft draft --draft-length 3 --batch-size 4", "<s>user: {}</s><s>assistant: "),
        ("--system Brief --early-exit 1", "<s>system: Brief</s><s>user: {}</s><s>assistant: "),
        ("--raw", "{}"),
    ],
)
def test_each_record_gets_the_plain_reply_in_order(answer, flags, form):
    status, out, err = answer(flags)
    assert (status, err) == (0, "") and f"{6 * TOKENS} tokens in" in out and "6 of 6 prompts answered" in out
    for record, line in zip(RECORDS, lines(), strict=True):
        assert line.pop("hf_specsample").items() >= {"version": 1, "index": record["id"]}.items()
        assert line == record | {
            "reply": plain(form.format(record["prompt"])),
            "finish_reason": "length",
            "error": None,
        }
    assert sorted(os.listdir()) == ["draft", "in.jsonl", "out.jsonl", "target"]


def test_the_stats_have_the_speed_and_a_rule_only_if_something_was_drafted(answer):
    assert re.match(r"[\d.]+ tokens/s; .* accepted .*, rule coupled", answer("--draft draft --draft-length 2")[1])
    out = answer("--overwrite --draft-length 0")[1]
    assert "nothing drafted" in out and "rule" not in out


def test_a_reply_that_ends_says_so(answer):
    toys.causal_lm(eos_token_id=list(range(toys.VOCAB))).save_pretrained("brief")
    toys.tokenizer().save_pretrained("brief")
    assert answer("--target brief")[0] == 0
    assert {(line["reply"], line["finish_reason"]) for line in lines()} == {("", "stop")}


@pytest.mark.parametrize("torn", [0, 5, 60, -1])
def test_a_cut_file_is_continued_with_the_seed_that_it_drew(answer, torn):
    answer("--sample")
    whole = OUT.read_bytes()
    parts = whole.splitlines(keepends=True)
    OUT.write_bytes(parts[4] + parts[1] + parts[2][:torn])
    status, out, _ = answer("--sample --draft draft --batch-size 2")
    assert status == 0 and "of them earlier" in out and OUT.read_bytes() == whole
    assert "6 of them earlier" in answer("--sample")[1] and OUT.read_bytes() == whole
    replies = [line["reply"] for line in lines()]
    assert answer("--sample --overwrite")[0] == 0 and [line["reply"] for line in lines()] != replies


def test_the_draft_and_the_placement_may_change_between_runs(answer):
    assert answer()[0] == 0
    for flags in ("--draft self", "--device-map auto --max-memory cpu=150KB --cache-tokens 0 --draft draft"):
        OUT.write_bytes(OUT.read_bytes()[:-9])
        status, out, err = answer(flags)
        assert status == 0 and "5 of them earlier" in out, err


def test_a_full_disk_is_named_and_loses_nothing(answer):
    with full_disk(700):
        status, _, err = answer()
    assert status == 1 and "could not write" in err
    assert "of them earlier" in answer()[1] and len(lines()) == 6


def test_bad_records_fail_alone_and_can_be_mended(answer):
    save([RECORDS[0], {"prompt": "a" * 600}, {"id": 2}, 7, {"prompt": "\ud800"}, "bare"])
    status, _, err = answer()
    assert status == 1 and "4 of 6 prompts failed" in err and "line 2 of out.jsonl" in err
    for line, cause in zip(lines(), ["", "context is 512", "no prompt column", "not int", "half of", ""], strict=True):
        assert cause in line["error"] and line["reply"] is None if cause else line["reply"]
    save([*RECORDS[:5], "bare", "one more"])
    status, out, _ = answer()
    assert status == 0 and "7 of 7 prompts answered, 2 of them earlier" in out


def test_columns_that_clash_with_ours_are_kept(answer):
    save([{"prompt": "Hi", "reply": 1, "input_reply": 2, "error": 3, "hf_specsample": 4}])
    assert answer()[0] == 0
    kept = {"input_input_reply": 1, "input_reply": 2, "input_error": 3, "input_hf_specsample": 4, "error": None}
    assert lines()[0].items() >= kept.items()


def test_values_that_json_lacks(answer):
    datasets = pytest.importorskip("datasets")
    row = dict(ask="Hi", day=datetime.date(2024, 2, 1), data=b"\xff", cost=decimal.Decimal("1.50"), gap=float("nan"))
    datasets.Dataset.from_list([row]).to_parquet("in.parquet")
    for _ in range(2):
        assert answer("--prompts in.parquet --column ask")[0] == 0
    assert lines()[0].items() >= {"day": "2024-02-01", "data": "/w==", "cost": "1.50", "gap": None}.items()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--target draft", "another model"),
        ("--dtype bfloat16", "another model"),
        ("--seed 2", "another --seed"),
        ("--top-k 3", "other settings"),
        ("--system Brief", "other settings"),
        ("--prompts other.txt", "other prompts"),
    ],
)
def test_another_runs_answers_are_not_mixed_in(answer, flags, cause):
    Path("other.txt").write_text("Hi")
    answer("--sample --seed 1")
    before = OUT.read_bytes()
    status, _, err = answer(f"--sample {flags}")
    assert status == 1 and cause in err and "--overwrite" in err and OUT.read_bytes() == before
    assert answer(f"--sample {flags} --overwrite")[0] == 0 and OUT.read_bytes() != before


@pytest.mark.parametrize("text", ["notes", '{"reply": "a"}\n', "[1]", '{"hf_specsample": {"version": 2}}', "{\n}"])
def test_a_file_that_is_not_ours_is_left_alone(answer, text):
    OUT.write_text(text)
    assert "--overwrite" in answer("--target missing")[2]
    assert answer("--target missing --overwrite")[0] == 1 and OUT.read_text() == text


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--output in.jsonl --overwrite", "would change --prompts"),
        ("--output link.jsonl --overwrite", "would change --prompts"),
        ("--prompts .", "would change --prompts"),
        ("--output nowhere/out.jsonl", "no folder"),
        ("--output pipe", "must be a file"),
        ("--prompts missing.csv", "no such file"),
        ("--column ask", "no column 'ask'"),
        ("--split test", "no split"),
        ("--compare", "--compare is for one prompt"),
        ("--color always", "--color is for one prompt"),
        ("--verification block", "--verification coupled"),
        ("Hi", "either a prompt or --prompts"),
    ],
)
def test_bad_flags_are_refused_before_any_model_loads(answer, flags, cause):
    os.link("in.jsonl", "link.jsonl")
    os.mkfifo("pipe")
    status, _, err = answer(f"--target missing {flags}")
    assert status == 1 and cause in err and not OUT.exists()


@pytest.mark.parametrize(
    ("flags", "cause"), [("Hi --output a", "--output needs"), ("--prompts a", "needs --output"), ("", "either")]
)
def test_flags_that_go_together(flags, cause, capsys):
    assert main(["generate", "--target", "missing", *flags.split()]) == 1 and cause in capsys.readouterr().err


def test_one_run_at_a_time(answer):
    with AnswerFile(OUT, []).claimed(0):
        assert "another run is writing" in answer()[2]


def test_a_killed_run_is_continued_by_two_processes_and_theirs_by_one(answer):
    save([*RECORDS * 10, {"prompt": ""}])
    flags = "--sample --draft draft --batch-size 2 --max-new-tokens 32"
    program = ["-m", "hf_specsample.tools.cli", *f"{FLAGS} {flags}".split()]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(__file__).parents[3])}
    with subprocess.Popen([sys.executable, *program], env=environment) as process:
        while process.poll() is None and not (OUT.exists() and OUT.read_bytes().count(b"\n") > 3):
            time.sleep(0.005)
        process.kill()
    assert 3 < OUT.read_bytes().count(b"\n") < 60

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # Without MPI, this is the flag that makes accelerate start several processes, on a CPU too.
    launch = f"-m accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port {port}".split()
    done = subprocess.run([sys.executable, *launch, *program], env=environment, capture_output=True, timeout=300)
    assert done.returncode and b"1 of 61 prompts failed" in done.stderr, done.stderr.decode()[-3000:]
    assert done.stdout.count(b" tokens in ") == 2
    shared, seed = OUT.read_bytes(), lines()[0]["hf_specsample"]["seed"]
    assert len({line["reply"] for line in lines()}) > 50
    assert "60 of them earlier" in answer(flags)[1] and OUT.read_bytes() == shared
    answer(f"{flags} --seed {seed} --overwrite")
    assert OUT.read_bytes() == shared
