"""A scenario played twice, by plain `generate` and with speculation. Any difference is an AssertionError."""

import logging
import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers as tf

import hf_specsample

from .. import families, toys
from ..clocks import priced
from ..logs import swallowed_errors
from ..oracle import CACHE, INEXACT, REWINDS_EVERY_CACHE, runner_of
from . import cast

STATIC_LENGTH = 128
SLIDING = ("mistral", "gemma3_text", "wide mistral", "gemma4")
RECURRENT = ("qwen3_5_text", "mamba", "mtp-qwen")
ATTEND_LATE = ("qwen3_5_text", "lfm2")


@dataclass
class Call:
    output: Any  # None after an interrupt
    witness: cast.Witness
    random_state: torch.Tensor

    def sequences(self):
        if self.output is None:
            prompt, *columns = map(torch.tensor, self.witness.chunks)
            return torch.column_stack([prompt, *columns])
        return getattr(self.output, "sequences", self.output)


def play(scenario, tell=print):
    """Returns counts of what happened. `tell` gets the setting, and then each turn as it starts."""
    tell(replace(scenario, turns=()))
    target = cast.target_of(scenario)
    drafting = cast.drafting_of(scenario, target)
    theirs, ours = (_cache_arguments(scenario, target) for _ in range(2))
    history, counts = None, Counter()
    for number, turn in enumerate(scenario.turns):
        inputs = _inputs(scenario, turn, target, history, seed=scenario.seed + number)
        tell(turn)
        with cast.altered(target, turn):
            try:
                expected = _call(target.generate, turn, inputs | theirs, number)
            except Exception:
                return counts + Counter(["refused by plain generate"])
            if turn.speculates:
                actual = _speculative_call(scenario, turn, target, inputs | ours | drafting, number, counts)
            else:
                actual = _call(target.generate, turn, inputs | ours, number)
            _compare(actual, expected, turn)
            if CACHE not in ours:
                continue
            history = _history(inputs, expected.sequences())
            # When a processor raises, plain's cache holds the last token already, and ours need not.
            if turn is scenario.turns[-1] or (expected.output is None and turn.interrupt[0] == "processor"):
                _compare_caches(target, history, _adapter_names(turn), ours, theirs)
                break
    return counts


def _cache_arguments(scenario, target):
    if scenario.cache == "own dynamic":
        return {CACHE: tf.DynamicCache(config=target.config)}
    if scenario.cache == "own static":
        return {CACHE: tf.StaticCache(target.config, STATIC_LENGTH)}
    return {"default": {}, "static": dict(cache_implementation="static"), "none": dict(use_cache=False)}[scenario.cache]


def _inputs(scenario, turn, target, history, seed):
    inputs = toys.prompts(*turn.lengths, seed=seed)
    rows = len(turn.lengths)
    if history:
        inputs = {name: torch.cat([history[name], inputs[name]], 1) for name in inputs}
    if scenario.family == "llava":
        image = dict(input_ids=torch.full((rows, 4), families.IMAGE), attention_mask=torch.ones(rows, 4, dtype=int))
        inputs = {name: torch.cat([inputs[name], image[name], inputs[name][:, -1:]], 1) for name in inputs}
        inputs["pixel_values"] = families.picture()["pixel_values"].repeat(rows, 1, 1, 1)
    if scenario.prompt == "embeddings":
        inputs["inputs_embeds"] = target.get_input_embeddings()(inputs.pop("input_ids")).detach()
    elif scenario.prompt == "ids" and inputs["input_ids"].all() and inputs["attention_mask"].all():
        del inputs["attention_mask"]
    return inputs | _adapter_names(turn) | turn.settings


def _adapter_names(turn):
    rows = len(turn.lengths) * turn.settings.get("num_return_sequences", 1)
    names = [("second", "__base__", "first")[row % 3] for row in range(rows)]
    return dict(adapter_names=names) if turn.adapter == "by row" else {}


def _history(inputs, ids):
    mask = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"]))
    return dict(input_ids=ids, attention_mask=torch.nn.functional.pad(mask, (0, ids.shape[1] - mask.shape[1]), value=1))


def _call(generate, turn, arguments, seed):
    witness = cast.Witness(turn.interrupt)
    torch.manual_seed(seed)
    try:
        output = generate(**arguments, **witness.arguments(turn))
    except cast.Interrupt:
        output = None
    return Call(output, witness, torch.get_rng_state())


def _speculative_call(scenario, turn, target, arguments, seed, counts):
    def generate(**arguments):
        if scenario.enabled:
            return hf_specsample.enable(target).generate(speculative_config=turn.config, **arguments)
        return hf_specsample.generate(target, speculative_config=turn.config, **arguments)

    with priced(**turn.prices, seed=seed), swallowed_errors([]) as errors:
        call = _call(generate, turn, arguments, seed)
    for record in errors:
        is_planted = scenario.draft == "raises" and record.exc_info[0] is ZeroDivisionError
        assert is_planted, logging.Formatter().format(record)
    assert call.witness.ends == turn.streamer
    counts["calls"] += 1
    if call.output is None:
        counts["interrupted"] += 1
        return call
    stats = hf_specsample.last_stats(target)
    if stats.fallback:
        assert any(re.search(excuse, stats.fallback) for excuse in _excuses(scenario, turn)), stats.fallback
    counts.update({"fell back": bool(stats.fallback), "kept draft tokens": bool(stats.accepted)})
    if stats.runner:
        counts[f"on {runner_of(target)}"] += 1
    if turn.hook and not turn.config["trust_hooks"]:
        assert not stats.drafted, "a draft went through a hook that was not trusted"
    elif turn.hook:
        counts["kept tokens through a trusted hook"] += bool(stats.accepted)
    if scenario.draft in ("head", "self") and not (stats.fallback or turn.config["lookup"]):
        counts[f"kept tokens of {scenario.draft}"] += bool(stats.accepted)
    return call


def _excuses(scenario, turn):
    """Patterns for the fallbacks that docs/compatibility.md allows this call."""
    static = "static" in scenario.cache
    if turn.hook and not turn.config["trust_hooks"]:
        yield "a hook"
    if turn.hook not in (None, "scales"):
        yield INEXACT
    if scenario.draft == "self" and (static or scenario.cache == "none" or not turn.config["fast_kernels"]):
        yield "the 4-bit copy"
    if scenario.draft in ("raises", "nan"):
        yield "the draft"
    if scenario.draft == "early exit" and scenario.family in ATTEND_LATE:
        yield "an early exit needs an attention layer"
    if static and scenario.family in SLIDING:
        yield "cannot be rewound"
    if not REWINDS_EVERY_CACHE and (static or {scenario.family, scenario.draft} & {*RECURRENT}):
        yield "the target|the draft"
    if turn.settings.get("output_attentions") and (static or scenario.family in (*SLIDING, *RECURRENT, "lfm2")):
        yield "attentions"
    records = turn.settings.get("output_attentions") or turn.settings.get("output_hidden_states")
    if scenario.cache == "none" and (records or scenario.prompt == "embeddings" or scenario.family == "llava"):
        yield "use_cache=False"


def _compare(actual, expected, turn):
    assert (actual.output is None) == (expected.output is None), "only one was interrupted"
    assert actual.sequences().tolist() == expected.sequences().tolist(), "other tokens"
    assert actual.witness.calls == expected.witness.calls, "the callbacks saw other calls"
    if turn.config["verification"] == "coupled" or not turn.settings["do_sample"]:
        assert torch.equal(actual.random_state, expected.random_state), "the generator is left in another state"
    if isinstance(expected.output, dict):
        assert list(actual.output) == list(expected.output), "other outputs"
        for name in expected.output.keys() - {CACHE, "sequences"}:
            _assert_close(actual.output[name], expected.output[name], name)


def _compare_caches(target, history, adapters, ours, theirs):
    """By what plain `generate` makes of each."""
    more = toys.prompts(*[2] * len(history["input_ids"]))
    inputs = {name: torch.cat([history[name], more[name]], 1) for name in more}
    inputs |= dict(max_new_tokens=1, return_dict_in_generate=True, output_logits=True, **adapters)
    try:
        expected = target.generate(**inputs, **theirs).logits
    except RuntimeError:  # Mamba cannot carry on with a mask
        return
    _assert_close(target.generate(**inputs, **ours).logits, expected, "the cache")


def _assert_close(actual, expected, name):
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=2e-3, msg=lambda message: f"{name}: {message}")
