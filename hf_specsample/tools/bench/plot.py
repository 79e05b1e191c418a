"""Speed-up, acceptance and time per round against the draft length, after Figure 1 of Chen et al. (2023)."""

import io
import math
from typing import Any

from ..text.escaping import one_line

FORMATS = (".png", ".svg", ".pdf")
_HEADROOM = 1.05
_MOST_LEGEND_COLUMNS = 5

Row = dict[str, Any]


def new_figure() -> Any:
    """Without pyplot, so that no display is needed."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("a plot needs matplotlib, which the `plot` extra installs") from error
    return Figure(figsize=(13, 4.4), dpi=120, layout="constrained")


def image(report: dict[str, Any], suffix: str) -> bytes:
    out = io.BytesIO()
    draw(report).savefig(out, format=suffix.removeprefix(".").lower())
    return out.getvalue()


def draw(report: dict[str, Any]) -> Any:
    """K = 0 is "off", so the curves show what speculation adds and leave the kernels out."""
    figure = new_figure()
    speed, acceptance, duration = figure.subplots(1, 3, sharex=True)
    modes = report["modes"]
    off = next(mode for mode in modes if mode["kind"] == "off")

    for index, draft in enumerate(report["drafts"]):
        colour = f"C{index}"
        own = [mode for mode in modes if mode["draft"] == draft["name"]]
        fixed = [mode for mode in own if mode["kind"] == "fixed"]
        lengths = [mode["draft_length"] for mode in fixed]
        gains = [mode["over_off"] for mode in [off, *fixed]]
        milliseconds = [1000 * mode["round_seconds"] for mode in [off, *fixed]]
        style = dict(color=colour, marker="o")
        speed.plot([0, *lengths], gains, label=_literal(f"fixed K ({draft['name']})"), **style)
        acceptance.plot(lengths, [_percent_accepted(mode) for mode in fixed], clip_on=False, **style)
        duration.plot([0, *lengths], milliseconds, **style)
        for mode in own:
            if mode["kind"] != "fixed":
                _level(speed, mode, off, color=colour, linestyle=":" if mode["stock"] else "--")
    for mode in modes:
        if mode["draft"] is None and mode is not off:
            colour, dashes = ("black", ":") if mode["stock"] else ("grey", "-.")
            _level(speed, mode, off, color=colour, linestyle=dashes)

    speed.set(title="Speed-up from speculation", ylabel="decode speed / that with no drafting (K = 0)")
    acceptance.set(title="Acceptance", ylabel="drafted tokens accepted (%)", ylim=(0, 100))
    duration.set(title="Time per round", ylabel="milliseconds")
    for axes in (speed, duration):
        axes.set_ylim(0, _HEADROOM * axes.get_ylim()[1])
    for axes in (speed, acceptance, duration):
        axes.set(xlabel="draft length K", xticks=sorted({mode["draft_length"] or 0 for mode in modes}))
        axes.grid(alpha=0.3)
    figure.suptitle(_literal(report["setup"]["target"]))
    figure.legend(loc="outside lower center", ncols=min(len(speed.lines), _MOST_LEGEND_COLUMNS), frameon=False)
    return figure


def _level(axes: Any, mode: Row, off: Row, **style: Any) -> None:
    """A mode with no fixed length is a horizontal line."""
    gain = mode["tokens_per_second"] / off["tokens_per_second"]
    axes.axhline(gain, label=_literal(mode["name"]), linewidth=1.2, **style)


def _percent_accepted(mode: Row) -> float:
    return math.nan if mode["acceptance_rate"] is None else 100 * mode["acceptance_rate"]


def _literal(name: str) -> str:
    """matplotlib reads what is between dollar signs as a formula."""
    return one_line(name).replace("$", r"\$")
