"""One architecture against plain `generate`."""

from typing import NamedTuple
from unittest import mock

import torch
import transformers as tf

import hf_specsample
from benchmarks.tape import taped
from hf_specsample.runners.cuda import pool

from .. import toys
from ..clocks import priced
from ..oracle import CACHE
from .shrink import candidates

SPECULATES, FALLS_BACK, WRONG, UNBUILT = "speculates", "falls back", "wrong", "not built"
COMMON = dict(max_new_tokens=16, return_dict_in_generate=True, output_logits=True)
# With few tokens to choose from the text repeats itself, so lookup has something to copy in some rounds.
REPEATING = torch.tensor([[5, 9, 7, 5, 9, 8]])
UNPADDED = dict(input_ids=REPEATING, attention_mask=torch.ones_like(REPEATING), do_sample=False)
UNPADDED |= dict(suppress_tokens=[token for token in range(toys.VOCAB) if not 3 <= token < 15])
PADDED = dict(do_sample=True, **toys.prompts(3, 11, 6))
STATIC = dict(cache_implementation="static")
DRAFTING = {
    "fixed": dict(draft_length=4, verification="coupled"),
    "tuned": dict(),
    "lookup": dict(draft_length=3, verification="coupled", lookup=True),
}
CASES = {
    "unpadded": (UNPADDED, ("fixed", "tuned", "lookup")),
    "padded": (PADDED, ("fixed", "tuned")),
    "unpadded, static": (UNPADDED | STATIC, ("fixed", "tuned", "lookup")),
    "padded, static": (PADDED | STATIC, ("tuned",)),
}


class Result(NamedTuple):
    verdict: str
    reason: str = ""
    static: str = ""  # why a target that speculates does not with a static cache
    runner: str = ""  # with the default cache, and why nothing faster ran
    graphed: str = ""  # the same where graphs are on, with tapes in their place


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
        if plain(model, max_new_tokens=4, **UNPADDED):
            if plain(model, max_new_tokens=2, **PADDED):
                return model
            fallback = fallback or model
    return fallback


def speculative(target, draft, drafting, case, **settings):
    torch.manual_seed(0)
    config = DRAFTING[drafting] | settings
    options = dict(assistant_model=None if drafting == "lookup" else draft, speculative_config=config)
    with priced(step=0.15, column=0.05, jitter=0.3):
        return hf_specsample.generate(target, **options, **COMMON | case)


def judge(kind):
    target = working_model(kind)
    if target is None:
        return Result(UNBUILT)
    draft, default, static = toys.perturbed(target, 0.03), [], []
    for name, (case, draftings) in CASES.items():
        if (expected := plain(target, **case)) is None:
            continue
        carried_on = next_turn(target, expected) if case is UNPADDED else None
        for drafting in draftings:
            try:
                actual = speculative(target, draft, drafting, case)
            except Exception as error:
                return Result(WRONG, f"{name}, {drafting}: {type(error).__name__}: {error}")
            if fault := difference(actual, expected):
                return Result(WRONG, f"{name}, {drafting}: {fault}")
            if carried_on:
                following = next_turn(target, actual)
                if following is None or difference(following, carried_on):
                    return Result(WRONG, f"{name}, {drafting}: the returned cache differs")
            (static if "cache_implementation" in case else default).append(actual.speculative_stats)
    if not default:
        return Result(UNBUILT)
    runner = default[0].runner or "stock"
    if reason := first_fallback(default):
        return Result(FALLS_BACK, reason, runner=runner)
    if not any(stats.accepted for stats in default):
        return Result(WRONG, "no draft token was accepted")
    with_static = first_fallback(static) if static else "plain `generate` fails with one"
    if runner.startswith("stock"):
        return Result(SPECULATES, static=with_static, runner=runner, graphed=runner)
    return on_tapes(target, draft)._replace(static=with_static, runner=runner)


def on_tapes(target, draft):
    """The buffers are so small that each reply outgrows them."""
    with taped(), mock.patch.multiple(pool, _FEWEST_SLOTS=16, _HEADROOM=2):
        for case, drafting in ((UNPADDED, "fixed"), (PADDED, "tuned")):
            if (expected := plain(target, **case)) is not None:
                actual = speculative(target, draft, drafting, case, fast_kernels=False)  # a tape cannot record those
                if fault := difference(actual, expected) or actual.speculative_stats.fallback:
                    return Result(WRONG, f"on tapes, {drafting}: {fault}")
    return Result(SPECULATES, graphed=hf_specsample.last_stats(target).runner)


def first_fallback(calls):
    return next((stats.fallback.partition(" (")[0] for stats in calls if stats.fallback), "")
