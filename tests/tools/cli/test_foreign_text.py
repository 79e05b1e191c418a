"""What a file or a name says reaches the terminal, a plot and a card as text."""

import json
import logging
import shutil
import sys
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from hf_specsample import notices
from hf_specsample.tools.cli import loading
from hf_specsample.tools.cli.main import main
from hf_specsample.tools.cli.terminal import set_verbosity
from tests import toys
from tests.distill import helpers

CLEAR = "\x1b[2J"
NAME = f"a{CLEAR}[bold]`<img src=x>`$\\nope$"
BENCH = [
    "bench",
    "--target",
    "target",
    "--repeats=1",
    "--limit=2",
    "--draft-length=2",
    "--modes=off",
    "--max-new-tokens=8",
]
DISTILL = ["distill", "--target", "target", "--max-new-tokens=4", "--epochs=1", "--timed-prompts=0"]


@pytest.fixture(autouse=True)
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    helpers.saved_pair(tmp_path, count=4)
    shutil.copytree("draft", NAME)


@pytest.fixture
def shown(capsys, monkeypatch):
    """Runs a command on a terminal, and returns all that it printed."""

    def run(*argv, status=0):
        for stream in (sys.stdout, sys.stderr):
            monkeypatch.setattr(stream, "isatty", lambda: True)
        result = main(argv)
        text = "".join(capsys.readouterr())
        assert result == status and CLEAR not in text, text
        return text

    return run


def test_bench_shows_categories_and_names_as_they_are(shown):
    rows = [dict(prompt="abc", category=f"[/b]{CLEAR}\ud83d"), dict(prompt="abd", category="a\nb")]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    text = shown(*BENCH, "--draft", NAME, "--prompts", "rows.jsonl", "--plot", "plot.svg")
    assert "1 [/b]" in text and "2 a b" in text and "[bold]`<img src=x>`$\\nope$ is " in text
    assert "$\\nope$" in Path("plot.svg").read_text()


def test_distill_shows_a_name_as_text_in_warnings_and_in_its_card(shown):
    Path(f"{NAME}.txt").write_text("abc\nbcd\ncde\n" + "a" * 20)
    text = shown(*DISTILL, "--draft", NAME, "--prompts", f"{NAME}.txt", "--max-prompt-length=9", f"--output={NAME}.out")
    assert "warning: 1 of 4 prompts are longer" in text
    card = ModelCard.load(Path(f"{NAME}.out", "README.md"))
    assert card.data.base_model is None and CLEAR not in card.text
    assert "`&lt;img src=x&gt;`" in MarkdownIt().render(card.text)


def test_an_error_and_an_export_show_a_name_as_text(shown):
    assert "[bold]" in shown(*BENCH, "--prompts", f"{NAME}.txt", status=1)
    assert "[bold]" in shown("export", f"{NAME}.out")


def test_a_log_line_shows_a_name_as_text(monkeypatch, capsys, caplog):
    caplog.set_level(logging.WARNING, notices.log.name)  # so that it is put back
    library = logging.getLogger("transformers")
    with monkeypatch.context() as patch:
        patch.setattr(logging.root, "handlers", [])
        patch.setattr(library, "handlers", list(library.handlers))
        patch.setattr(library, "propagate", library.propagate)
        set_verbosity(True)
        notices.log.info("ours: %s", NAME)
        library.error("theirs: %s", NAME)
    text = capsys.readouterr().err
    assert text.count("[bold]") == 2 and CLEAR not in text


@pytest.mark.parametrize("argv", [[*BENCH, "--prompts"], [*DISTILL, "--draft=draft", "--output=out", "--prompts"]])
def test_a_prompt_that_the_template_refuses_is_named_before_a_model_loads(argv, shown, monkeypatch):
    tokenizer = toys.tokenizer()
    tokenizer.chat_template = "{{ raise_exception(messages[0].content) if messages[0].role == 'system' else 'a' }}"
    tokenizer.save_pretrained("target")
    Path("rows.jsonl").write_text('{"prompt": "a"}\n' + json.dumps(dict(system=CLEAR, prompt="b")))
    monkeypatch.setattr(loading, "load", lambda args: pytest.fail("a model was loaded"))
    assert "rows.jsonl, line 2: the chat template refuses" in shown(*argv, "rows.jsonl", status=1)
