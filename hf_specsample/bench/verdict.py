"""Whether a draft is worth it, from the summaries of the modes."""

from typing import Any

_SMALLEST_GAIN = 0.05  # anything less is within the noise of most machines, whatever a few repeats show
_UNKNOWN_SPREAD = 0.15  # assumed after a single repeat

Row = dict[str, Any]


def judge(draft: str, modes: list[Row], kernel_gain: float | None) -> dict[str, Any]:
    """Gains are over "off", which has the same kernels, so a draft gets no credit for those."""
    own = [row for row in modes if row["draft"] == draft and not row["stock"]]
    fixed = [row for row in own if row["kind"] == "fixed"]
    best = max(own, key=_gain)
    worth_it, reason = _weigh(best, modes)
    if kernel_gain is None:
        kernels = "kernels not measured, as plain did not run"
    else:
        kernels = f"kernels {kernel_gain:.2f}x, together {best['over_plain']:.2f}x plain generate"
    setting = f"K={best['draft_length']}" if best["kind"] == "fixed" else "a tuned length"
    return {
        "name": draft,
        "best_mode": best["name"],
        "speculation_gain": _gain(best),
        "best_length": max(fixed, key=_gain)["draft_length"] if fixed else None,
        "break_even_length": max((row["draft_length"] for row in fixed if _gain(row) >= 1), default=None),
        "worth_it": worth_it,
        "verdict": f"{draft} is {reason}: speculation {_gain(best):.2f}x at {setting}, {kernels}.",
    }


def _weigh(best: Row, modes: list[Row]) -> tuple[bool, str]:
    off = next(row for row in modes if row["kind"] == "off")
    lookup = next((row for row in modes if _is_lookup_alone(row)), None)
    if min(_gain(best), best["over_plain"] or _gain(best)) <= 1:
        return False, "not worth it"
    # With no token accepted, a gain can only be noise.
    if best["tokens_per_round"] <= 1 or not _clearly_faster(best, off):
        return False, "not clearly worth it (within the noise)"
    # A tuned length also drafts by lookup, which needs no draft at all.
    if lookup and best["draft"] != "lookup" and not _clearly_faster(best, lookup):
        return False, f"not clearly better than lookup alone ({_gain(lookup):.2f}x)"
    return True, "worth it"


def _is_lookup_alone(row: Row) -> bool:
    return row["kind"] == "lookup" or (row["kind"], row["draft"]) == ("auto", "lookup")


def _clearly_faster(row: Row, other: Row) -> bool:
    noise = sum(_UNKNOWN_SPREAD if mode["spread"] is None else mode["spread"] for mode in (row, other)) / 2
    return _gain(row) / _gain(other) > 1 + max(_SMALLEST_GAIN, noise)


def _gain(row: Row) -> float:
    return row["over_off"]
