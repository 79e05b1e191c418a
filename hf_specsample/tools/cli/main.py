"""Choosing a subcommand, and turning any failure into one line."""

import argparse
import importlib
import importlib.metadata
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from ..text.escaping import one_line
from .terminal import TRACEBACK, shorten_warnings

# Each is a module of this package with `add_arguments(parser)` and `run(args)`.
COMMANDS = {
    "generate": "Stream a reply or answer a file of prompts, and print how speculation went.",
    "serve": "Run an OpenAI-compatible server that speculates.",
    "bench": "Measure drafts against plain and assisted generation.",
    "distill": "Train a draft to agree with a target.",
    "export": "Write a custom_generate repository or a Space for the Hub.",
}
_PROGRAM = "hf-specsample"
_SELF_EXPLAINING = (ValueError, TypeError, OSError, ImportError, MemoryError)
_FAILED, _BAD_USAGE = 1, 2
_INTERRUPTED, _BROKEN_PIPE = 130, 141  # as a shell reports SIGINT and SIGPIPE


class _UsageError(Exception):
    pass


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise _UsageError(f"{message} (see {self.prog} --help)")


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 2 for bad usage, 1 for any other failure."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model may write what the terminal's encoding lacks
    try:
        with warnings.catch_warnings():
            shorten_warnings()
            _run(list(sys.argv[1:] if argv is None else argv))
    except _UsageError as error:
        return _fail(str(error), _BAD_USAGE)
    except KeyboardInterrupt:
        return _fail("interrupted", _INTERRUPTED)
    except BrokenPipeError:
        # The reader has gone, as under `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except Exception as error:
        if os.environ.get(TRACEBACK):
            raise
        clear = isinstance(error, _SELF_EXPLAINING) and str(error)
        return _fail(clear or f"{type(error).__name__}: {error}", _FAILED)
    return 0


def _run(argv: list[str]) -> None:
    parser = _Parser(
        prog=_PROGRAM,
        description="Exact speculative sampling for Hugging Face transformers.",
        epilog=f"Set {TRACEBACK}=1 to see where an error came from.",
    )
    ours, transformers, torch = map(importlib.metadata.version, ("hf_specsample", "transformers", "torch"))
    version = f"{_PROGRAM} {ours} (transformers {transformers}, torch {torch})"
    parser.add_argument("--version", action="version", version=version, help="show the versions in use and exit")
    commands = parser.add_subparsers(dest="command", required=True)
    chosen = next((word for word in argv if not word.startswith("-")), None)
    for name, summary in COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=summary)
        if name == chosen:  # the others may need extras that are not installed
            module = importlib.import_module(f".{name}", __package__)
            module.add_arguments(subparser)
    args = parser.parse_args(argv)
    module.run(args)


def _fail(message: str, status: int) -> int:
    print(f"{_PROGRAM}: error: {one_line(message)}", file=sys.stderr)
    return status
