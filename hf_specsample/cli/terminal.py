"""Warnings and log lines as a command shows them. Both can quote a file or a name."""

import contextlib
import logging
import sys
import warnings
from collections.abc import Iterator

import transformers as tf

from .. import notices
from ..text.escaping import one_line, printable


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


@contextlib.contextmanager
def short_warnings() -> Iterator[None]:
    """One line each: someone who typed a command has no line of code to be pointed at."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(one_line(f"warning: {message}"), file=sys.stderr)
        yield
