"""Seeing the errors that calls survive."""

import contextlib
import logging


@contextlib.contextmanager
def swallowed_errors(records):
    """Adds to `records` whatever the package logs with a traceback."""
    log, handler = logging.getLogger("hf_specsample"), logging.Handler()
    handler.addFilter(lambda record: bool(record.exc_info))
    handler.emit = records.append
    level = log.level
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        yield records
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
