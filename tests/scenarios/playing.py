"""A scenario played twice, by plain `generate` and with speculation. Any difference is an AssertionError."""

import contextlib
import logging
import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import transformers as tf

import hf_specsample

from .. import families, toys
from ..clocks import priced
from ..logs import swallowed_errors
from ..oracle import CACHE, INEXACT, REWINDS_EVERY_CACHE, runner_of
from . import cast
from .drawing import ENCODER_DECODERS

STATIC_LENGTH = 192
SLIDING = ("mistral", "gemma3_text", "wide mistral", "gemma4", "wide gemma2", "wide gemma4")
RECURRENT = ("qwen3_5_text", "mamba", "mtp-qwen", "wide qwen3_5", "wide qwen3_next")
ATTEND_LATE = ("qwen3_5_text", "lfm2", "wide qwen3_5", "wide qwen3_next")


@dataclass
class Call:
    output: Any  # None after an interrupt
    witness: cast.Witness
    random_state: torch.Tensor

    def sequences(self):
        if self.output is None:
            prompt, *columns = map(torch.tensor, self.witness.chunks)
            return torch.column_stack([prompt.long(), *columns])  # an empty prompt would be float
        return getattr(self.output, "sequences", self.output)


def play(scenario, tell=print):
    """Returns counts of what happened. `tell` gets the setting, and then each turn as it starts."""
    tell(replace(scenario, turns=()))
    target = cast.target_of(scenario)
    drafting = cast.drafting_of(scenario, target)
    theirs, ours = (_cache_arguments(scenario, target) for _ in range(2))
    history, counts = None, Counter()
    for number, turn in enumerate(scenario.turns):
        tell(turn)
        with cast.altered(target, turn):
            if turn.batch_size:
                _play_batch(scenario, turn, target, ours, drafting, number, counts)
                continue
            inputs = _inputs(scenario, turn, target, history, seed=scenario.seed + number)
            try:
                expected = _call(target.generate, turn, inputs | theirs, number)
            except Exception:
                return counts + Counter(["refused by plain generate"])
            if turn.speculates:
                predicted = cast.prediction_of(turn, _replies(scenario, inputs, expected), number)
                actual = _speculative_call(scenario, turn, target, inputs | ours | drafting | predicted, number, counts)
            else:
                actual = _call(target.generate, turn, inputs | ours, number)
            _compare(actual, expected, turn)
            counts["had rows end apart"] += _ends_apart(turn, expected)
            if CACHE not in ours:
                if _returns_a_cache(scenario, expected):
                    caches = ({CACHE: call.output[CACHE]} for call in (actual, expected))
                    _compare_caches(target, _history(inputs, expected.sequences()), _adapter_names(turn), *caches)
                continue
            history = _history(inputs, expected.sequences())
            # When a processor raises, plain's cache holds the last token already, and ours need not.
            may_lag = expected.output is None and turn.interrupt[0] == "processor"
            if turn is scenario.turns[-1] or may_lag:
                if not (may_lag and turn.hook):  # the hook would meet that token in another pass
                    _compare_caches(target, history, _adapter_names(turn), ours, theirs)
                break
    return counts


def _cache_arguments(scenario, target):
    if scenario.cache == "own dynamic":
        return {CACHE: tf.DynamicCache(config=target.config)}
    if scenario.cache == "own static":
        return {CACHE: tf.StaticCache(target.config, STATIC_LENGTH)}
    return {"default": {}, "static": dict(cache_implementation="static"), "none": dict(use_cache=False)}[scenario.cache]


def _prompts(scenario, turn, seed):
    start = toys.prompts(32, seed=scenario.seed + 100)["input_ids"][0, : turn.start].tolist()
    prompts = [start + ids[ids > 0].tolist() for ids in toys.prompts(*turn.lengths, seed=seed)["input_ids"]]
    return [*prompts[:-1], prompts[0]] if turn.repeats else prompts


def _inputs(scenario, turn, target, history, seed):
    prompts = _prompts(scenario, turn, seed)
    ids = torch.tensor([[0] * (max(map(len, prompts)) - len(prompt)) + prompt for prompt in prompts])
    inputs = dict(input_ids=ids, attention_mask=(ids > 0).long())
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


def _returns_a_cache(scenario, call):
    """One that has room for more, and goes on from text alone."""
    is_text = scenario.prompt != "embeddings" and scenario.family not in (*ENCODER_DECODERS, "llava")
    return is_text and scenario.cache == "default" and isinstance(call.output, dict) and CACHE in call.output


def _replies(scenario, inputs, call):
    prompt = 1 if scenario.family in ENCODER_DECODERS else inputs["input_ids"].shape[1] if "input_ids" in inputs else 0
    return call.sequences()[:, prompt:].tolist()


def _history(inputs, ids):
    mask = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"]))
    mask = mask.repeat_interleave(len(ids) // len(mask), 0)
    return dict(input_ids=ids, attention_mask=torch.nn.functional.pad(mask, (0, ids.shape[1] - mask.shape[1]), value=1))


def _call(generate, turn, arguments, seed):
    witness = cast.Witness(turn.interrupt)
    torch.manual_seed(seed)
    try:
        output = generate(**arguments, **witness.arguments(turn))
    except cast.Interrupt:
        output = None
    return Call(output, witness, torch.get_rng_state())


def _play_batch(scenario, turn, target, cache, drafting, number, counts):
    prompts = _prompts(scenario, turn, scenario.seed + number)
    arguments = cache | turn.settings | cast.Witness(None).arguments(turn)
    copies, expected = arguments.pop("num_return_sequences", 1), []
    for place, prompt in enumerate(prompt for prompt in prompts for _ in range(copies)):
        torch.manual_seed(int(np.random.SeedSequence([turn.config["seed"], place]).generate_state(1, np.uint64)[0]))
        ids = torch.tensor([prompt])
        try:
            output = target.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **arguments)
        except Exception:
            counts["refused by plain generate"] += 1
            return
        expected.append(output[0, len(prompt) :].tolist())
    arguments |= dict(speculative_config=turn.config, num_return_sequences=copies, max_batch_size=turn.batch_size)
    arguments |= cast.prediction_of(turn, expected, number)
    with _judging_errors(scenario, turn, number):
        model = hf_specsample.enable(target) if scenario.enabled else target
        results = hf_specsample.generate_batch(model, prompts, progress_bar=False, **arguments, **drafting)
    assert [result.error or result.generated_tokens for result in results.values()] == expected, "other replies"
    _judge_stats(scenario, turn, target, counts)
    counts[f"batches {'padded' if runner_of(target) == 'stock' else 'scheduled'}"] += 1


@contextlib.contextmanager
def _judging_errors(scenario, turn, seed):
    with priced(**turn.prices, seed=seed), swallowed_errors([]) as errors:
        yield
    for record in errors:
        is_planted = scenario.draft == "raises" and record.exc_info[0] is ZeroDivisionError
        assert is_planted, logging.Formatter().format(record)


def _speculative_call(scenario, turn, target, arguments, seed, counts):
    def generate(**arguments):
        if scenario.enabled:
            return hf_specsample.enable(target).generate(speculative_config=turn.config, **arguments)
        return hf_specsample.generate(target, speculative_config=turn.config, **arguments)

    with _judging_errors(scenario, turn, seed):
        call = _call(generate, turn, arguments, seed)
    assert call.witness.ends == turn.streamer
    counts["calls"] += 1
    if call.output is None:
        counts["interrupted"] += 1
    else:
        _judge_stats(scenario, turn, target, counts)
    return call


def _judge_stats(scenario, turn, target, counts):
    stats = hf_specsample.last_stats(target)
    if stats.cached_tokens and not scenario.cache.startswith("own"):
        rows = len(turn.lengths) * turn.settings.get("num_return_sequences", 1)
        is_unread = turn.start and not turn.repeats and rows == len(turn.lengths) <= stats.cached_tokens / turn.start
        counts["reused an earlier call's start" if is_unread else "shared a start"] += 1
    if turn.config.get("prefix_cache") and turn.start and turn is not scenario.turns[0]:
        counts["asked for prefixes after a change"] += turn.retrains or scenario.adapters
    if stats.fallback:
        assert any(re.search(excuse, stats.fallback) for excuse in _excuses(scenario, turn)), stats.fallback
    counts.update({"fell back": bool(stats.fallback), "kept draft tokens": bool(stats.accepted)})
    counts.update(f"kept tokens of {drafter}" for drafter in stats.drafters)
    if stats.runner:
        counts[f"on {runner_of(target)}"] += 1
    if turn.hook and not turn.config["trust_hooks"]:
        assert not stats.drafted, "a draft went through a hook that was not trusted"
    elif turn.hook:
        counts["kept tokens through a trusted hook"] += bool(stats.accepted)
    if scenario.draft in ("head", "self", "auto") and not (
        stats.fallback or turn.config["lookup"] or turn.edits is not None
    ):
        counts[f"kept tokens of {scenario.draft}"] += bool(stats.accepted)


def _ends_apart(turn, call):
    padding = (call.sequences()[:, -1] == 0).tolist()
    return "eos_token_id" in turn.settings and any(padding) and not all(padding)


def _excuses(scenario, turn):
    """Patterns for the fallbacks that docs/faster.md allows this call."""
    if "prefill_chunk_size" in turn.settings:
        yield "reads a cache's tokens again"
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
    if scenario.draft == "early exit" and scenario.family == "wide gemma4":
        yield "an early exit cannot cut layers"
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
