"""Warnings and log lines as a command shows them. Both can quote a file or a name."""

import logging
import sys
import warnings

import transformers as tf

from ... import notices
from ..text.escaping import one_line, printable

TRACEBACK = "HF_SPECSAMPLE_TRACEBACK"  # an environment variable


class _PrintableFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def set_verbosity(verbose: bool) -> None:
    if verbose:
        handler = logging.StreamHandler()
        handler.setFormatter(_PrintableFormatter())
        logging.basicConfig(handlers=[handler])
        notices.log.setLevel(logging.INFO)
        tf.logging.disable_default_handler()
        tf.logging.enable_propagation()
    else:
        tf.logging.set_verbosity_error()
        tf.logging.disable_progress_bar()
        logging.getLogger("accelerate").setLevel(logging.ERROR)


def show(log: logging.Logger) -> None:
    """Print all of this log's lines, whatever the verbosity."""
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False


def shorten_warnings() -> None:
    """One line each: someone who typed a command has no line of code to be pointed at."""
    warnings.showwarning = lambda message, *_, **__: print(one_line(f"warning: {message}"), file=sys.stderr)
