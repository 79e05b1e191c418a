"""Tables. The first row holds the headings; the first column is set to the left, and the others to the right."""

import io
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from .escaping import one_line

_UNLIMITED_WIDTH = 1_000_000  # rich would cut figures short to fit a narrow terminal


def aligned(rows: Sequence[Sequence[str]]) -> str:
    return _rendered(Table(box=None, pad_edge=False), rows)


def markdown(rows: Sequence[Sequence[str]]) -> str:
    """For a table that goes into a card or a page too."""
    return _rendered(Table(box=box.MARKDOWN), rows)


def _rendered(table: Table, rows: Sequence[Sequence[str]]) -> str:
    # rich reads markup in a string, but not in a Text.
    headings, *body = ([Text(one_line(cell)) for cell in row] for row in rows)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="right" if index else "left")
    for row in body:
        table.add_row(*row)
    out = io.StringIO()
    Console(file=out, width=_UNLIMITED_WIDTH, force_terminal=False, force_jupyter=False, color_system=None).print(table)
    return "\n".join(line.rstrip() for line in out.getvalue().splitlines() if line.strip())
