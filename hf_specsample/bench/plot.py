"""Speed-up, acceptance and time per round against the draft length, after Figure 1 of Chen et al. (2023)."""

from typing import Any


def new_figure() -> Any:
    """Without pyplot, so that no display is needed."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("a plot needs matplotlib, which the `plot` extra installs") from error
    return Figure(figsize=(13, 4.4), dpi=120, layout="constrained")


def draw(report: dict[str, Any]) -> Any:
    """K = 0 is "off", so the curves show what speculation adds and leave the kernels out."""
    figure = new_figure()
    speed, acceptance, duration = figure.subplots(1, 3, sharex=True)
    modes = report["modes"]
    off = next(mode for mode in modes if mode["kind"] == "off")

    def level(mode: dict[str, Any], **style: Any) -> None:
        speed.axhline(mode["tokens_per_second"] / off["tokens_per_second"], label=mode["name"], linewidth=1.2, **style)

    for index, draft in enumerate(report["drafts"]):
        own = [mode for mode in modes if mode["draft"] == draft["name"]]
        fixed = [mode for mode in own if mode["kind"] == "fixed"]
        lengths, style = [mode["draft_length"] for mode in fixed], dict(color=f"C{index}", marker="o")
        gains = [mode["over_off"] for mode in [off, *fixed]]
        speed.plot([0, *lengths], gains, label=f"fixed K ({draft['name']})", **style)
        rates = [float("nan") if mode["acceptance_rate"] is None else 100 * mode["acceptance_rate"] for mode in fixed]
        acceptance.plot(lengths, rates, clip_on=False, **style)
        duration.plot([0, *lengths], [1000 * mode["round_seconds"] for mode in [off, *fixed]], **style)
        for mode in own:
            if mode["kind"] != "fixed":
                level(mode, color=f"C{index}", linestyle=":" if mode["stock"] else "--")
    for mode in modes:
        if mode["draft"] is None and mode is not off:
            level(mode, color="black" if mode["stock"] else "grey", linestyle=":" if mode["stock"] else "-.")

    speed.set(title="Speed-up from speculation", ylabel="decode speed / that with no drafting (K = 0)")
    acceptance.set(title="Acceptance", ylabel="drafted tokens accepted (%)", ylim=(0, 100))
    duration.set(title="Time per round", ylabel="milliseconds")
    for axes in (speed, acceptance, duration):
        axes.set(xlabel="draft length K", xticks=sorted({mode["draft_length"] or 0 for mode in modes}))
        axes.set_ylim(0, None if axes is acceptance else 1.05 * axes.get_ylim()[1])
        axes.grid(alpha=0.3)
    figure.suptitle(report["setup"]["target"])
    figure.legend(loc="outside lower center", ncols=min(len(speed.lines), 5), frameon=False)
    return figure
