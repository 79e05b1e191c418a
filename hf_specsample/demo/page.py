"""The demo's results as HTML."""

import html
from collections.abc import Iterator
from typing import Any

from ..differences import shared_length
from ..stats import Origin
from ..tools.text.pieces import Pieces
from .runs import Run, Runs

# Each origin has its own underline too, for readers who cannot tell the colours apart.
CSS = """
.runs { display: grid; grid-template-columns: repeat(auto-fit, minmax(280px, 1fr)); gap: 16px; }
.run { border: 1px solid var(--border-color-primary); border-radius: 8px; padding: 12px 16px; min-width: 0; }
.run .title { font-weight: 600; }
.run .speed { font-size: 24px; font-weight: 600; }
.run .note { font-size: 13px; min-height: 42px; margin-bottom: 8px; opacity: 0.8; }
.run .text { font: 13px/1.6 var(--font-mono); white-space: pre-wrap; overflow-wrap: anywhere; min-height: 120px; }
.summary { display: flex; flex-wrap: wrap; justify-content: space-between; gap: 8px 24px; margin-top: 12px; }
.accepted { background: #009e7338; }
.recovered { background: #e69f0055; border-bottom: 2px solid #d55e00; }
.bonus { background: #56b4e944; border-bottom: 2px dotted #0072b2; }
"""
_LEGEND = (
    '<span class="accepted">accepted</span> from the draft &emsp;'
    '<span class="recovered">recovered</span> by the target after a rejection &emsp;'
    '<span class="bonus">bonus</span> from the target, with nothing rejected'
)
# Gradio runs HTML through template engines, which give these characters a meaning.
_TEMPLATE_SYNTAX = {ord(character): f"&#{ord(character)};" for character in "${}`\\"}


def render(runs: Runs, tokenizer: Any) -> str:
    plain, kernels, speculative = runs.plain, runs.kernels, runs.speculative
    gains = [_gain(speculative, kernels, "from speculation"), _gain(speculative, plain, "in all")]
    panels = (
        _panel("Plain generate", plain, [], _uncoloured(plain, tokenizer)),
        _panel(
            "hf_specsample, no draft",
            kernels,
            [_gain(kernels, plain, "from the loop and kernels")],
            _uncoloured(kernels, tokenizer),
        ),
        _panel("hf_specsample, speculative", speculative, gains, _coloured(speculative, tokenizer)),
    )
    summary = f'<div class="summary"><div>{_LEGEND}</div><b class="verdict">{_verdict(runs)}</b></div>'
    return f'<div class="runs">{"".join(panels)}</div>{summary}'


def _panel(title: str, run: Run, gains: list[str], text: str) -> str:
    speed = f"{run.speed:.1f} tokens/s" if run.tokens else "&nbsp;"
    notes = [", ".join(filter(None, gains)), _counts(run)]
    return (
        f'<div class="run"><div class="title">{title}</div><div class="speed">{speed}</div>'
        f'<div class="note">{"<br>".join(map(_escape, filter(None, notes)))}</div><div class="text">{text}</div></div>'
    )


def _gain(run: Run, baseline: Run, cause: str) -> str:
    return f"{run.speed / baseline.speed:.2f}\N{MULTIPLICATION SIGN} {cause}" if run.done and baseline.speed else ""


def _counts(run: Run) -> str:
    stats = run.stats
    if stats is not None and stats.fallback:
        return f"Fell back: {stats.fallback}"
    if stats is not None and stats.drafted:
        accepted = f"{stats.accepted} of {stats.drafted} accepted ({stats.acceptance_rate:.0%})"
        return f"{accepted}, {stats.tokens_per_round:.1f} tokens a round"
    return f"{len(run.tokens)} tokens in {run.seconds:.1f} s" if run.tokens else ""


def _verdict(runs: Runs) -> str:
    if not runs.speculative.done:
        return ""
    texts = [runs.plain.ids, runs.kernels.ids, runs.speculative.ids]
    if all(ids == texts[0] for ids in texts):
        return "All three texts are the same."
    shared = shared_length(*texts)
    return f"The texts part at token {shared + 1}. Rounding can flip a near tie, above all in 16-bit."


def _uncoloured(run: Run, tokenizer: Any) -> str:
    return _escape("".join(text for text, _ in _pieces(run, tokenizer)))


def _coloured(run: Run, tokenizer: Any) -> str:
    pieces = [(text, origin) for text, origin in _pieces(run, tokenizer) if text]
    return "".join(f'<span class="{origin or ""}">{_escape(text)}</span>' for text, origin in pieces)


def _pieces(run: Run, tokenizer: Any) -> Iterator[tuple[str, Origin | None]]:
    pieces = Pieces(tokenizer)
    origin = None
    for token, origin in list(run.tokens):  # a copy, as another thread is adding to them
        yield pieces.add(token), origin
    yield pieces.flush(), origin


def _escape(text: str) -> str:
    return html.escape(text).translate(_TEMPLATE_SYNTAX)
