"""One architecture against plain `generate`."""

import torch
import transformers as tf

import hf_specsample

from .. import toys
from ..oracle import CACHE
from .shrink import candidates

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
    cache = output.get(CACHE)
    ids = torch.cat([output.sequences, toys.prompts(3)["input_ids"]], 1)
    arguments = dict(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=4, do_sample=False)
    return plain(model, **{CACHE: cache}, **arguments) if isinstance(cache, tf.Cache) else None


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
        carried_on = next_turn(target, expected) if name == "greedy" else None
        torch.manual_seed(0)
        config = dict(draft_length=4, verification="coupled")
        try:
            actual = hf_specsample.generate(target, assistant_model=draft, speculative_config=config, **COMMON | case)
        except Exception as error:
            return WRONG, f"{name}: {type(error).__name__}: {error}"
        if fault := difference(actual, expected):
            return WRONG, f"{name}: {fault}"
        if carried_on:
            following = next_turn(target, actual)
            if following is None or difference(following, carried_on):
                return WRONG, "the returned cache differs"
        if name != "static cache":
            stats.append(actual.speculative_stats)
    if reasons := [each.fallback for each in stats if each.fallback]:
        return FALLS_BACK, reasons[0].partition(" (")[0]
    return (SPECULATES, "") if sum(each.accepted for each in stats) else (WRONG, "no draft token was accepted")
