"""The demo's results as HTML."""

import html

from ..tools.bench.comparison import PLAIN, SPECULATIVE, UNDRAFTED, on_gain, on_text
from .runs import CONFIG, Run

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
_TITLES = {PLAIN: "Plain generate", UNDRAFTED: "hf_specsample, no draft", SPECULATIVE: "hf_specsample, speculative"}
_LEGEND = (
    '<span class="accepted">accepted</span> from the draft &emsp;'
    '<span class="recovered">recovered</span> by the target after a rejection &emsp;'
    '<span class="bonus">bonus</span> from the target, with nothing rejected'
)
# Gradio runs HTML through template engines, which give these characters a meaning.
_TEMPLATE_SYNTAX = {ord(character): f"&#{ord(character)};" for character in "${}`\\"}


def render(runs: dict[str, Run]) -> str:
    # Another thread is adding to them. Read backwards, a run that has begun finds the earlier ones whole.
    speeds = {way: len(run.tokens) / run.seconds for way, run in reversed(runs.items()) if run.tokens}
    panels = "".join(_panel(way, run, speeds) for way, run in runs.items())
    texts = [[token for token, _, _ in run.tokens] for run in runs.values()]
    verdict = _escape(on_text(texts, CONFIG, sampled=True)) if runs[SPECULATIVE].done else ""
    summary = f'<div class="summary"><div>{_LEGEND}</div><b class="verdict">{verdict}</b></div>'
    return f'<div class="runs">{panels}</div>{summary}'


def _panel(way: str, run: Run, speeds: dict[str, float]) -> str:
    speed = f"{speeds[way]:.1f} tokens/s" if way in speeds else "&nbsp;"
    notes = [on_gain(way, speeds, CONFIG) if run.done and way in speeds else "", _counts(run)]
    spans = [(origin if way == SPECULATIVE else None, _escape(text)) for _, text, origin in run.tokens if text]
    text = "".join(f'<span class="{origin}">{text}</span>' if origin else text for origin, text in spans)
    return (
        f'<div class="run"><div class="title">{_TITLES[way]}</div><div class="speed">{speed}</div>'
        f'<div class="note">{"<br>".join(map(_escape, filter(None, notes)))}</div><div class="text">{text}</div></div>'
    )


def _counts(run: Run) -> str:
    stats = run.stats
    if stats is not None and stats.fallback:
        return f"Fell back: {stats.fallback}"
    if stats is not None and stats.drafted:
        accepted = f"{stats.accepted} of {stats.drafted} accepted ({stats.acceptance_rate:.0%})"
        return f"{accepted}, {stats.tokens_per_round:.1f} tokens a round"
    return f"{len(run.tokens)} tokens in {run.seconds:.1f} s" if run.tokens else ""


def _escape(text: str) -> str:
    return html.escape(text).translate(_TEMPLATE_SYNTAX)
