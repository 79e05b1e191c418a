"""`python -m tests.sweep PAGE` rewrites the results in PAGE; `python -m tests.sweep KIND...` prints a few."""

import sys
import textwrap
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import transformers as tf
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import hf_specsample

from .. import toys
from .shrink import candidates

MARKER = "<!-- The rest is written by `make sweep`. -->"
SPECULATES, FALLS_BACK, WRONG, UNBUILT = "speculates", "falls back", "wrong", "not built"
COMMON = dict(max_new_tokens=20, return_dict_in_generate=True, output_logits=True)
CASES = {
    "greedy": dict(do_sample=False, **toys.prompts(6)),
    "sampled batch": dict(do_sample=True, **toys.prompts(3, 11, 6)),
    "static cache": dict(do_sample=True, cache_implementation="static", **toys.prompts(5)),
}


def plain(model, **kwargs):
    """None where plain `generate` itself fails."""
    torch.manual_seed(0)
    try:
        output = model.generate(**COMMON | kwargs)
    except Exception:
        return None
    return output if all(logits.isfinite().any(-1).all() for logits in output.logits) else None


def difference(actual, expected):
    if not torch.equal(actual.sequences, expected.sequences):
        return "other tokens"
    actual, expected = torch.stack(actual.logits), torch.stack(expected.logits)
    scale = float(expected[expected.abs() < 1e4].std())
    return None if torch.allclose(actual, expected, rtol=1e-3, atol=2e-3 * scale) else "other logits"


def next_turn(model, output):
    """Plain `generate` carrying on from a returned cache."""
    cache = output.get("cache", output.get("past_key_values"))
    ids = torch.cat([output.sequences, toys.prompts(3)["input_ids"]], 1)
    arguments = dict(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=4, do_sample=False)
    return plain(model, past_key_values=cache, **arguments) if isinstance(cache, tf.Cache) else None


def working_model(kind):
    """One that plain `generate` can run in a batch, or failing that on one prompt."""
    fallback = None
    for model in candidates(kind):
        if plain(model, **CASES["greedy"]):
            if plain(model, max_new_tokens=2, **CASES["sampled batch"]):
                return model
            fallback = fallback or model
    return fallback


def judge(kind):
    target = working_model(kind)
    if target is None:
        return UNBUILT, ""
    draft, stats = toys.perturbed(target, 0.03), []
    for name, case in CASES.items():
        if (expected := plain(target, **case)) is None:
            continue
        torch.manual_seed(0)
        config = dict(draft_length=4, verification="coupled")
        try:
            actual = hf_specsample.generate(target, assistant_model=draft, speculative_config=config, **COMMON | case)
        except Exception as error:
            return WRONG, f"{name}: {type(error).__name__}: {error}"
        if fault := difference(actual, expected):
            return WRONG, f"{name}: {fault}"
        if name == "greedy" and (expected := next_turn(target, expected)):
            following = next_turn(target, actual)
            if following is None or difference(following, expected):
                return WRONG, "the returned cache differs"
        if name != "static cache":
            stats.append(actual.speculative_stats)
    if reasons := [each.fallback for each in stats if each.fallback]:
        return FALLS_BACK, reasons[0].splitlines()[0]
    return (SPECULATES, "") if sum(each.accepted for each in stats) else (WRONG, "no draft token was accepted")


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
