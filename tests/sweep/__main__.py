"""`python -m tests.sweep PAGE` rewrites the results in PAGE; `python -m tests.sweep KIND...` prints a few."""

import sys
import textwrap
import warnings
from collections import defaultdict
from pathlib import Path

import transformers as tf
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from .judging import FALLS_BACK, SPECULATES, UNBUILT, WRONG, judge

MARKER = "<!-- The rest is written by `make sweep`. -->"


def report(results):
    kinds = defaultdict(lambda: defaultdict(list))
    for kind, (verdict, reason) in results.items():
        kinds[verdict][reason].append(f"`{kind}`")
    counts = {verdict: sum(map(len, kinds[verdict].values())) for verdict in (SPECULATES, FALLS_BACK, WRONG, UNBUILT)}
    built = len(results) - counts[UNBUILT]
    lines = [
        f"With transformers {tf.__version__}, {built} architectures could be built small and run by plain `generate`:",
        f"{counts[SPECULATES]} ({counts[SPECULATES] / built:.0%}) speculate and are equal, "
        f"{counts[FALLS_BACK]} fall back and are equal, and {counts[WRONG]} are wrong or crash.",
    ]
    for verdict, title in ((WRONG, "Wrong"), (FALLS_BACK, "Falls back and equal")):
        if counts[verdict]:
            lines += ["", f"### {title}", "", "| Cause | Architectures |", "|---|---|"]
            lines += [f"| {reason} | {', '.join(names)} |" for reason, names in sorted(kinds[verdict].items())]
    for verdict, title in ((SPECULATES, "Speculates and equal"), (UNBUILT, "Not covered")):
        lines += ["", f"### {title}", "", textwrap.fill(", ".join(kinds[verdict][""]), 120, break_on_hyphens=False)]
    return "\n".join(lines)


def main(arguments):
    warnings.simplefilter("ignore")
    tf.logging.set_verbosity(tf.logging.CRITICAL)
    page = Path(arguments[0]) if arguments and arguments[0].endswith(".md") else None
    results = {}
    for kind in arguments if arguments and not page else sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        results[kind] = judge(kind)
        print(kind, *results[kind], sep="\t", flush=True)
    if page:
        page.write_text(f"{page.read_text().split(MARKER)[0]}{MARKER}\n\n{report(results)}\n")
    return any(verdict == WRONG for verdict, _ in results.values())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
