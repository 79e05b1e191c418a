import importlib.metadata
import subprocess
import sys

import pytest

from hf_specsample.tools.cli import generate
from hf_specsample.tools.cli.main import COMMANDS, main

REQUEST = ["generate", "Hi", "--target", "unused"]


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ([], "required: command"),
        (["chat"], "invalid choice"),
        (["generate", "Hi"], "required: --target"),
        ([*REQUEST, "--beams", "2"], "unrecognized arguments: --beams"),
        ([*REQUEST, "--top-p", "1.5"], "--top-p: expected a number from 0 to 1"),
        ([*REQUEST, "--temperature", "nan"], "--temperature: expected a number >= 0"),
        ([*REQUEST, "--draft-length", "many"], "--draft-length: expected auto or an integer"),
        ([*REQUEST, "--max-new-tokens", "0"], "--max-new-tokens: expected an integer > 0"),
        ([*REQUEST, "--max-memory", "lots"], "--max-memory: expected sizes"),
        ([*REQUEST, "--device-map", "cuda:99"], "--device-map: expected a device of this machine"),
    ],
)
def test_bad_usage_is_one_line(argv, cause, capsys):
    assert main(argv) == 2
    out, err = capsys.readouterr()
    assert not out and err.count("\n") == 1 and cause in err


@pytest.mark.parametrize(
    ("error", "status", "line"),
    [
        (OSError("no such\n  model"), 1, "no such model"),
        (KeyError("rope"), 1, "KeyError: 'rope'"),
        (KeyboardInterrupt(), 130, "interrupted"),
    ],
)
def test_a_failure_is_one_line(error, status, line, monkeypatch, capsys):
    def fail(args):
        raise error

    monkeypatch.setattr(generate, "run", fail)
    assert main(REQUEST) == status
    assert capsys.readouterr().err == f"hf-specsample: error: {line}\n"


def test_the_traceback_can_be_asked_for(monkeypatch):
    monkeypatch.setattr(generate, "run", lambda args: 1 / 0)
    monkeypatch.setenv("HF_SPECSAMPLE_TRACEBACK", "1")
    with pytest.raises(ZeroDivisionError):
        main(REQUEST)


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help_and_needs_no_other(command, monkeypatch, capsys):
    for other in COMMANDS.keys() - {command}:
        monkeypatch.setitem(sys.modules, f"hf_specsample.tools.cli.{other}", None)
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"usage: hf-specsample {command}" in capsys.readouterr().out


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out.startswith(f"hf-specsample {importlib.metadata.version('hf_specsample')} (")


def test_the_package_runs_as_a_program(tmp_path):
    command = [sys.executable, "-m", "hf_specsample.tools.cli", "generate", "Hi", "--target", tmp_path / "missing"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and not result.stdout
    assert result.stderr.count("\n") == 1 and "missing' is neither a folder nor a model" in result.stderr
