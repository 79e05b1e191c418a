"""A report as text."""

from typing import Any

from ..text.escaping import one_line
from ..text.tables import aligned

# Heading, field and format.
_COLUMNS = (
    ("mode", "name", "{}"),
    ("tokens/s", "tokens_per_second", "{:.1f}"),
    ("spread", "spread", "{:.0%}"),
    ("x plain", "over_plain", "{:.2f}"),
    ("x off", "over_off", "{:.2f}"),
    ("first token", "first_token_seconds", "{:.2f} s"),
    ("accepted", "acceptance_rate", "{:.0%}"),
    ("tokens/round", "tokens_per_round", "{:.2f}"),
)
_MATCHES = {True: "yes", False: "no", None: "-"}
_TIES = {True: "a harmless near tie, which rounding flipped", False: "not a near tie", None: "not judged"}
_MOST_BATCHES = 8  # more would not fit a terminal; the JSON has them all


def render(report: dict[str, Any]) -> str:
    modes = report["modes"]
    sections = [_overview(modes), _by_batch(modes), _remarks(report), _conclusions(report)]
    return "\n\n".join(section for section in sections if section)


def _overview(modes: list[dict[str, Any]]) -> str:
    rows = [[heading for heading, _, _ in _COLUMNS] + ["same text"]]
    for mode in modes:
        cells = ["-" if mode[field] is None else form.format(mode[field]) for _, field, form in _COLUMNS]
        rows.append([*cells, _same_text(mode)])
    return aligned(rows)


def _same_text(mode: dict[str, Any]) -> str:
    is_harmless = mode["differences"] and all(entry.get("near_tie") for entry in mode["differences"])
    return "near tie" if is_harmless else _MATCHES[mode["matches_plain"]]


def _by_batch(modes: list[dict[str, Any]]) -> str:
    """By category, as a draft that pays on code may not on chat."""
    labels = list(modes[0]["tokens_per_second_by_batch"])
    if not 1 < len(labels) <= _MOST_BATCHES:
        return ""
    rows = [["tokens/s on", *labels]]
    for mode in modes:
        speeds = mode["tokens_per_second_by_batch"].values()
        rows.append([mode["name"], *(f"{speed:.1f}" for speed in speeds)])
    return aligned(rows)


def _remarks(report: dict[str, Any]) -> str:
    modes_by_remark: dict[str, list[str]] = {}
    for mode in report["modes"]:
        for entry in mode["differences"]:
            row = f", row {entry['row'] + 1}" if entry["row"] else ""
            token = f"token {entry['position'] + 1} ({_closeness(entry)})"
            remark = f"'{entry['batch']}'{row} first differs from plain at {token}"
            modes_by_remark.setdefault(remark, []).append(mode["name"])
    differences = [f"{remark} in {', '.join(names)}" for remark, names in modes_by_remark.items()]
    return "\n".join(map(one_line, [*differences, *report["notes"]]))


def _closeness(entry: dict[str, Any]) -> str:
    """`near_tie` may be None or missing in a stored report."""
    gap = [] if entry["logit_gap"] is None else [f"logit gap {entry['logit_gap']:.3g}"]
    return ": ".join([*gap, _TIES[entry.get("near_tie")]])


def _conclusions(report: dict[str, Any]) -> str:
    lines = []
    for draft in report["drafts"]:
        tried = [mode["draft_length"] or 0 for mode in report["modes"] if mode["draft"] == draft["name"]]
        if draft["best_length"] is not None:
            even = draft["break_even_length"]
            pays = "none breaks even" if even is None else f"breaks even up to K={even}"
            pays += ", the longest tried" if even == max(tried) else ""
            lines.append(f"Fixed lengths for {draft['name']}: best K={draft['best_length']}; {pays}.")
    lines += [draft["verdict"] for draft in report["drafts"]]
    if not report["drafts"] and report["kernel_gain"] is not None:
        lines.append(f"The kernels alone give {report['kernel_gain']:.2f}x plain generate.")
    if winner := report.get("winner"):  # stored reports may have none
        lines += [f"Winner: {winner['mode']}. To use it:", winner["code"]]
    return "\n".join(map(one_line, lines))
