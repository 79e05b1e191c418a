"""Judge architectures against plain `generate`."""

import argparse
import json
import sys
import textwrap
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import transformers as tf
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from .judging import FALLS_BACK, SPECULATES, UNBUILT, WRONG, Result, judge

KINDS = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
MARKER = "<!-- The rest is written by `make sweep`. -->"


def table(title, causes):
    """`causes` has a reason for each architecture."""
    kinds = defaultdict(list)
    for kind, cause in causes.items():
        kinds[cause].append(f"`{kind}`")
    rows = [f"| {cause} | {', '.join(names)} |" for cause, names in sorted(kinds.items())]
    return ["", f"### {title}", "", "| Cause | Architectures |", "|---|---|", *rows] if rows else []


def report(results):
    counts = Counter(result.verdict for result in results.values())
    built = len(results) - counts[UNBUILT]
    lines = [
        f"With transformers {tf.__version__}, {built} architectures could be built small and run by plain `generate`:",
        f"{counts[SPECULATES]} ({counts[SPECULATES] / built:.0%}) speculate and are equal, "
        f"{counts[FALLS_BACK]} fall back and are equal, and {counts[WRONG]} are wrong or crash.",
    ]
    for verdict, title in ((WRONG, "Wrong"), (FALLS_BACK, "Falls back and equal")):
        lines += table(title, {kind: result.reason for kind, result in results.items() if result.verdict == verdict})
    static = {kind: result.static for kind, result in results.items() if result.static}
    lines += table("Speculates, but not with a static cache", static)
    speculating = {kind: result for kind, result in results.items() if result.verdict == SPECULATES}
    on_stock = {kind: last_reason(one.runner) for kind, one in speculating.items() if one.runner.startswith("stock")}
    on_modules = {kind: one.graphed for kind, one in speculating.items() if kind not in on_stock}
    eager = {kind: last_reason(runner.split("; not cpu")[0]) for kind, runner in on_modules.items() if runner != "cuda"}
    lines += listing("Speculates on the modules runner, and can be captured", sorted(on_modules.keys() - eager.keys()))
    lines += table(f"Speculates on the modules runner, with no graph ({len(eager)})", eager)
    lines += table(f"Speculates on the stock runner ({len(on_stock)})", on_stock)
    lines += listing("Not covered", [kind for kind, result in results.items() if result.verdict == UNBUILT])
    return "\n".join(lines)


def listing(title, kinds):
    names = ", ".join(f"`{kind}`" for kind in kinds)
    return ["", f"### {title} ({len(kinds)})", "", textwrap.fill(names, 120, break_on_hyphens=False)]


def last_reason(runner):
    return runner.rpartition("; not ")[2].partition(": ")[2].partition(" (")[0]


def read(journal):
    rows = map(json.loads, journal.read_text().splitlines()) if journal and journal.exists() else ()
    return {kind: Result(*result) for kind, *result in rows}


def main():
    parser = argparse.ArgumentParser("python -m tests.sweep", description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help="model types (default: all that the journal lacks)")
    parser.add_argument("--journal", type=Path, help="keep each result in this file, so that a run can resume")
    parser.add_argument("--page", type=Path, help="rewrite the results in this page, once all kinds have one")
    options = parser.parse_args()
    if unknown := set(options.kinds) - set(KINDS):
        parser.error(f"no such causal LM: {', '.join(sorted(unknown))}")
    warnings.simplefilter("ignore")
    tf.logging.set_verbosity(tf.logging.CRITICAL)

    results = read(options.journal)
    for kind in options.kinds or [kind for kind in KINDS if kind not in results]:
        results[kind] = judge(kind)
        print(kind, *results[kind], sep="\t", flush=True)
        if options.journal:
            with options.journal.open("a") as journal:
                print(json.dumps([kind, *results[kind]]), file=journal)
    if options.page and results.keys() >= set(KINDS):
        introduction = options.page.read_text().split(MARKER)[0]
        options.page.write_text(f"{introduction}{MARKER}\n\n{report({kind: results[kind] for kind in KINDS})}\n")
    return any(result.verdict == WRONG for result in results.values())


if __name__ == "__main__":
    sys.exit(main())
