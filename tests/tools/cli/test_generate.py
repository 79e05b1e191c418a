import io
import json
import logging
import re
import sys

import pytest
import torch
import transformers as tf

from hf_specsample import SpeculativeConfig
from hf_specsample.tools.bench.comparison import on_gain
from hf_specsample.tools.bench.modes import PLAIN
from hf_specsample.tools.cli.main import main
from hf_specsample.tools.cli.streaming import stream
from tests import toys
from tests.tools.text.tokenizers import byte_tokenizer

PROMPT, TOKENS = "Hello hello", 24
CHAT = f"<s>user: {PROMPT}</s><s>assistant: "


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, model in zip(["target", "draft"], toys.pair(), strict=True):
        model.save_pretrained(folder / name)
        toys.tokenizer(chat=True).save_pretrained(folder / name)
    toys.causal_lm(vocab_size=256).save_pretrained(folder / "other")
    byte_tokenizer().save_pretrained(folder / "other")
    return folder


@pytest.fixture
def command(folder, monkeypatch, capsys):
    """Runs in the models' folder, and undoes the command's settings for logging."""

    def run(flags, prompt=PROMPT):
        capsys.readouterr()
        fixed = ["generate", prompt, "--target", "target", "--device-map", "cpu", "--max-new-tokens", str(TOKENS)]
        return main([*fixed, *flags.split()]), *capsys.readouterr()

    monkeypatch.chdir(folder)
    levels = {logger: logger.level for logger in map(logging.getLogger, ["transformers", "accelerate"])}
    yield run
    for logger, level in levels.items():
        logger.setLevel(level)
    tf.logging.enable_progress_bar()


def plain(text=CHAT, seed=0, **settings):
    tokenizer = toys.tokenizer()
    ids = torch.tensor([tokenizer.encode(text)])
    torch.manual_seed(seed)
    output = toys.causal_lm().generate(ids, max_new_tokens=TOKENS, **settings)
    return tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)


@pytest.mark.parametrize(
    "flags",
    [
        "--draft draft",
        "--draft other --other-tokenizer",
        "--early-exit 1",
        "",
        "--draft draft --device-map auto --max-memory cpu=150KB --cache-tokens 0",
    ],
)
def test_every_kind_of_draft_streams_the_plain_reply_and_the_stats(command, flags):
    status, out, err = command(f"{flags} --draft-length 3")
    assert (status, err) == (0, "")
    assert out.startswith(plain() + "\n") and "\x1b" not in out and "fell back" not in out
    assert re.search(rf"{TOKENS} tokens in \d+ rounds .* of [1-9]\d* drafted", out.splitlines()[-1])


def test_a_raw_prompt_from_standard_input(command, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(PROMPT))
    assert command("--raw", prompt="-")[1].startswith(plain(PROMPT) + "\n")


def test_a_system_message_goes_before_the_prompt(command):
    assert command("--system Brief")[1].startswith(plain("<s>system: Brief</s>" + CHAT) + "\n")


def test_a_fallback_is_said_once_in_the_stats(command):
    status, out, err = command("--draft self --no-fast-kernels")
    assert (status, err) == (0, "") and "fell back: the 4-bit copy needs the CPU kernels" in out


def test_sampling_flags_and_the_seed_reach_generate(command):
    flags = "--draft draft --seed 5 --temperature 1.5 --top-k 30 --top-p 0.9 --min-p 0.1 --repetition-penalty 1.3"
    settings = dict(do_sample=True, temperature=1.5, top_k=30, top_p=0.9, min_p=0.1, repetition_penalty=1.3)
    assert command(flags)[1].startswith(plain(seed=5, **settings) + "\n")
    assert command("--draft draft --temperature 0 --top-k 30")[1].startswith(plain() + "\n")


def test_colours_follow_the_origins(command):
    _, out, _ = command("--draft draft --draft-length 3 --color always")
    *pieces, accepted, recovered, bonus = re.findall(r"\x1b\[(\d+)m(.*?)\x1b\[0m", out, re.DOTALL)
    assert "".join(text for _, text in pieces) == plain()
    assert {colour for colour, _ in pieces} == {accepted[0], recovered[0], bonus[0]}
    assert accepted[1] == "accepted" and f" {sum(colour == accepted[0] for colour, _ in pieces)} of " in out


def test_compare_times_three_ways_and_says_whether_the_text_is_the_same(command):
    _, out, _ = command("--draft draft --compare --sample")
    assert all(re.search(rf"{way} +[\d.]+ tokens/s", out) for way in ("generate", "drafting", "speculative"))
    assert out.endswith("The text is the same as plain generate's.\n")
    _, out, _ = command("--draft draft --compare --sample --seed 0 --draft-length 3")
    assert "the rejection rule draws another sample" in out
    assert "Too few tokens to time" in command("--draft draft --compare --max-new-tokens 1")[1]


def test_the_gain_from_speculation_is_taken_over_the_same_kernels():
    speeds = {"plain generate": 2.0, "without drafting": 4.0, "speculative": 6.0}
    lines = [on_gain(way, speeds, SpeculativeConfig()) for way in speeds]
    assert "2.00x from the kernels" in lines[1] and "1.50x from speculation, 3.00x in all" in lines[2]


def test_a_models_own_stop_strings_end_the_reply_in_every_command(command, tmp_path):
    whole, model = plain(), toys.causal_lm()
    model.generation_config.stop_strings = [whole[8:11]]
    model.save_pretrained(tmp_path)
    toys.tokenizer(chat=True).save_pretrained(tmp_path)
    assert command(f"--target {tmp_path} --draft draft --compare")[1].startswith(whole[:11] + "\n")
    (tmp_path / "in.txt").write_text(PROMPT)
    flags = f"--target {tmp_path} --device-map cpu --prompts {tmp_path}/in.txt --max-new-tokens {TOKENS}"
    assert main(f"bench {flags} --draft draft --repeats 1 --draft-length 2".split()) == 0
    assert main(f"generate {flags} --output {tmp_path}/out.jsonl".split()) == 0
    line = json.loads((tmp_path / "out.jsonl").read_text())
    assert (line["reply"], line["finish_reason"]) == (whole[:11], "stop")


def test_a_reply_stops_at_the_end_of_the_context(command):
    status, out, err = command("--raw", prompt="a" * 509)
    assert status == 0 and "Only 3 new tokens" in err and "3 tokens in" in out


@pytest.mark.parametrize(
    ("flags", "prompt", "cause"),
    [
        ("--draft other", PROMPT, "different tokenizers; --other-tokenizer"),
        ("--draft ./missing", PROMPT, "'./missing' is neither a folder"),
        ("--draft draft --early-exit 1", PROMPT, "not both"),
        ("--target missing --draft-length 999", PROMPT, "draft_length must be"),
        ("--early-exit 9", PROMPT, "from 1 to 2"),
        ("--device-map auto --max-memory 10KB", PROMPT, "kB short"),
        ("--raw --system Brief", PROMPT, "takes neither --system"),
        ("", "", "the prompt is empty"),
        ("--raw", "a" * 512, "no room in the target's context"),
    ],
    ids=lambda value: value[:24],
)
def test_bad_input_is_one_line(command, flags, prompt, cause):
    status, out, err = command(flags, prompt)
    assert status == 1 and not out and err.count("\n") == 1 and cause in err


def test_a_terminal_gets_whole_characters_and_no_control_codes(monkeypatch, capsys):
    tokenizer = byte_tokenizer()
    ids = [5, *tokenizer.encode("é 猫🙂\x1b[2J")]
    spelling = dict(prefix_allowed_tokens_fn=lambda _, text: [ids[len(text)]], max_new_tokens=len(ids) - 1)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    stream(toys.causal_lm(vocab_size=256), PLAIN, dict(spelling, inputs=torch.tensor([[5]])), 0, tokenizer, "never")
    assert capsys.readouterr().out.startswith("é 猫🙂\N{REPLACEMENT CHARACTER}[2J\n")
