"""The progress bar of the copy. It is shown in the middle of a reply, which may be streaming to the same terminal."""

import sys
from typing import Any

import transformers as tf

_SAVE_CURSOR, _RESTORE_CURSOR = "\x1b7", "\x1b8"
_FORMAT = "{desc} {percentage:3.0f}% |{bar:20}| {remaining}"


def progress_bar(total: int) -> Any:
    """One of transformers' own, so `transformers.logging.disable_progress_bar()` hides it."""
    stream = _AtTheCursor() if sys.stderr is not None and sys.stderr.isatty() else None
    settings = dict(desc="Making the 4-bit copy", bar_format=_FORMAT, leave=False, file=stream)
    return tf.logging.tqdm(total=total, **settings)


class _AtTheCursor:
    """Standard error, written to at the cursor, where tqdm would go back to the start of the line."""

    def write(self, text: str) -> None:
        if line := text.strip("\r\n"):
            sys.stderr.write(f"{_SAVE_CURSOR} {line}{_RESTORE_CURSOR}")

    def flush(self) -> None:
        sys.stderr.flush()
