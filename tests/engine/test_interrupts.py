"""Wherever a call is cut short, the caller's cache holds streamed tokens only, and serves the next call."""

import contextlib
import itertools
import sys

import pytest
import torch
import transformers as tf

from hf_specsample.runners.store import KVStore

from .. import families, toys
from ..oracle import (
    CACHE,
    COUPLED,
    GREEDY,
    TRUSTING,
    Tape,
    before_each_pass,
    plain,
    rewinds_every_cache,
    runner_of,
    speculative,
)

CACHES = [
    ("llama", "dynamic"),
    ("mistral", "dynamic"),
    ("gemma3_text", "dynamic"),
    ("lfm2", "dynamic"),
    pytest.param("qwen3_5_text", "dynamic", marks=rewinds_every_cache),
    pytest.param("llama", "static", marks=rewinds_every_cache),
    pytest.param("qwen3_5_text", "static", marks=rewinds_every_cache),
]
# Each raises when its module has run, so that none, some or all of the layers have written to the cache.
PLACES = {
    "before the layers": lambda target, draft: target.get_input_embeddings(),
    "between the layers": lambda target, draft: target.model.layers[0],
    "after the layers": lambda target, draft: target.lm_head,
    "in the draft": lambda target, draft: draft.model.layers[0],
}


def assert_carries_on(target, draft, cache, tape):
    prompt, *columns = map(torch.tensor, tape.chunks)
    ids = torch.column_stack([prompt, *columns, toys.prompts(3, seed=1)["input_ids"]])
    call = dict(input_ids=ids, attention_mask=torch.ones_like(ids), return_dict_in_generate=True, output_logits=True)
    actual = speculative(target, draft, config=TRUSTING, max_new_tokens=6, **{CACHE: cache}, **call)
    torch.testing.assert_close(actual.logits, plain(target, max_new_tokens=6, **call).logits, atol=1e-3, rtol=1e-3)


def new_cache(target, kind):
    return tf.StaticCache(target.config, 64) if kind == "static" else tf.DynamicCache(config=target.config)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("kind", "cache"), CACHES)
def test_ctrl_c_in_a_pass(kind, cache, place):
    interrupt_a_pass(kind, cache, place)


@pytest.mark.parametrize("runner", ["stock"], indirect=True)
@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma3_text"])
def test_ctrl_c_in_a_pass_that_would_otherwise_be_over_our_store(kind, runner):
    interrupt_a_pass(kind, "dynamic", "between the layers")


def interrupt_a_pass(kind, cache, place):
    target = families.decoder(kind)
    draft, tape = toys.perturbed(target), Tape()
    cache = new_cache(target, cache)

    def interrupt(*_):
        if len(tape.chunks) > 4:
            raise KeyboardInterrupt

    with PLACES[place](target, draft).register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        speculative(target, draft, config=TRUSTING, streamer=tape, **{CACHE: cache}, **toys.prompts(), **GREEDY)
    assert tape.ends == 1
    assert_carries_on(target, draft, cache, tape)


@pytest.mark.parametrize(
    ("moment", "place", "config"),
    [
        ("first prompt", "between the layers", COUPLED),
        ("second prompt", "between the layers", COUPLED),
        ("second prompt", "after the layers", TRUSTING),
        ("single step", "between the layers", COUPLED),  # as the hook is not trusted
        ("single step", "between the layers", dict(draft_length=0, trust_hooks=True)),
    ],
)
@pytest.mark.parametrize(("kind", "cache"), CACHES)
def test_ctrl_c_outside_a_draft(kind, cache, place, moment, config):
    target = families.decoder(kind)
    draft, tape, cache = toys.perturbed(target), Tape(), new_cache(target, cache)
    ids = toys.prompts(9)["input_ids"]
    if moment == "second prompt":
        plain(target, input_ids=ids[:, :4], max_new_tokens=1, **{CACHE: cache})

    def interrupt(*_):
        if len(tape.chunks) > (4 if moment == "single step" else 0):
            raise KeyboardInterrupt

    call = dict(input_ids=ids, attention_mask=torch.ones_like(ids), streamer=tape, **{CACHE: cache})
    with PLACES[place](target, draft).register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        speculative(target, draft, config=config, **call)
    assert cache.get_seq_length() == {"first prompt": 0, "second prompt": 4, "single step": 12}[moment]
    assert_carries_on(target, draft, cache, tape)


@contextlib.contextmanager
def ctrl_c(function, when):
    """Before the first line of `function` at which `when()` holds, as a signal would. The model is left as it is."""

    def on_line(frame, event, argument):
        if event == "line" and when():
            raise KeyboardInterrupt  # which also ends the tracing
        return on_line

    before = sys.gettrace()
    sys.settrace(lambda frame, *_: on_line if frame.f_code is function.__code__ else None)
    try:
        yield
    finally:
        sys.settrace(before)


def nth(count):
    numbers = itertools.count()
    return lambda: next(numbers) == count


@torch.no_grad()
def each_line(target, draft, function):
    """Interrupts a second turn at each line that `function` runs. Returns how many those are."""
    ids = toys.prompts(12)["input_ids"]
    call = dict(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=2)
    speculative(target, draft, **call)  # so that the self-check is over
    for line in itertools.count():
        tape, cache = Tape(), tf.DynamicCache(config=target.config)
        target(ids[:, :8], **{CACHE: cache})
        try:
            with ctrl_c(function, nth(line)):
                speculative(target, draft, streamer=tape, **{CACHE: cache}, **call)
        except KeyboardInterrupt:
            assert len({layer.get_seq_length() for layer in cache.layers}) == 1, line
            text = torch.column_stack([*map(torch.tensor, tape.chunks), ids[:, :1]])
            length = cache.get_seq_length()
            assert 8 <= length < text.shape[1], line
            actual = target(text[:, length:], **{CACHE: cache}).logits
            torch.testing.assert_close(actual, target(text).logits[:, length:], atol=1e-3, rtol=1e-3)
        else:
            return line


@pytest.mark.parametrize(("kind", "runner"), [("mistral", "modules"), ("llama", "cpu")], indirect=["runner"])
@pytest.mark.parametrize("function", [KVStore.adopt, KVStore.to_cache], ids=["adopt", "to_cache"])
def test_ctrl_c_while_the_cache_changes_hands(kind, function, runner, sizes):
    assert each_line(*toys.pair(kind, **families.DECODERS[kind], **sizes), function) > 10


@pytest.mark.parametrize("runner", ["cpu"], indirect=True)
@pytest.mark.parametrize("kind", ["llama", "mistral"])
@pytest.mark.parametrize(("chunks", "length"), [(1, 4), (4, 0), (4, 4)], ids=["prompt", "single step", "draft"])
def test_ctrl_c_once_the_kernels_have_written_their_keys(chunks, length, kind, runner, sizes):
    from hf_specsample.runners.cpu.decoder import FusedDecoder

    target, draft = toys.pair(kind, **families.DECODERS[kind], **sizes)
    tape, cache, ids, passes = Tape(), tf.DynamicCache(config=target.config), toys.prompts(12)["input_ids"], []
    speculative(target, draft, input_ids=ids[:, :8], max_new_tokens=1, **{CACHE: cache})
    assert runner_of(target) == runner
    call = dict(input_ids=ids, attention_mask=torch.ones_like(ids), streamer=tape, **{CACHE: cache})
    with (
        before_each_pass(target, lambda _: passes.append(len(tape.chunks))),
        ctrl_c(FusedDecoder.finish, lambda: passes and passes[-1] >= chunks),
        pytest.raises(KeyboardInterrupt),
    ):
        speculative(target, draft, config=dict(draft_length=length), **call)
    assert [layer.get_seq_length() for layer in cache.layers] == [8 if chunks == 1 else 12 + len(tape.chunks) - 2] * 2
    assert_carries_on(target, draft, cache, tape)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, ValueError, SystemExit])
def test_the_targets_own_error_reaches_the_caller(error):
    (target, draft), tape, cache = toys.pair(), Tape(), tf.DynamicCache()

    def fail(*_):
        if len(tape.chunks) > 4:
            raise error("from the target")

    with target.model.layers[0].register_forward_hook(fail), pytest.raises(error, match="from the target"):
        speculative(target, draft, config=TRUSTING, streamer=tape, **{CACHE: cache}, **toys.prompts(7), **GREEDY)
    assert [layer.get_seq_length() for layer in cache.layers] == [7 + len(tape.chunks) - 2] * 2
    assert_carries_on(target, draft, cache, tape)


def test_a_token_at_which_a_criterion_raises_is_not_streamed():
    def cancel(ids, scores):
        if ids.shape[1] == 12:
            raise TimeoutError
        return ids[:, 0] < 0

    (target, draft), expected, actual = toys.pair(noise=0), Tape(), Tape()
    with pytest.raises(TimeoutError):
        plain(target, streamer=expected, stopping_criteria=[cancel], **toys.prompts(7))
    with pytest.raises(TimeoutError):
        speculative(target, draft, streamer=actual, stopping_criteria=[cancel], **toys.prompts(7))
    assert actual.chunks == expected.chunks


@pytest.mark.parametrize("passes_before", [1, 2, 4])
def test_ctrl_c_in_the_self_check_leaves_no_verdict_and_no_trace(passes_before):
    (target, draft), tape, cache, passes = toys.pair(), Tape(), tf.DynamicCache(), []

    def interrupt(*_):
        passes.append(None)
        if len(passes) == passes_before + 1:
            raise KeyboardInterrupt

    target.model.layers[0].register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        speculative(target, draft, config=TRUSTING, streamer=tape, **{CACHE: cache}, **toys.prompts(7), **GREEDY)
    assert (len(tape.chunks), cache.get_seq_length()) == (2, 7)
    assert_carries_on(target, draft, cache, tape)


@pytest.mark.parametrize("runner", ["modules", "cpu"], indirect=True)
def test_ctrl_c_at_the_first_token_leaves_what_the_cache_held(runner, sizes):
    class Interrupting(Tape):
        def put(self, tokens):
            if tokens.ndim == 1:
                raise KeyboardInterrupt

    (target, draft), inputs, cache = toys.pair(**sizes), toys.prompts(9, 9), tf.DynamicCache()
    with torch.no_grad():  # so that reading those tokens again would give other keys
        target(inputs["input_ids"][:, :6].flip(1), **{CACHE: cache})
    before = cache.layers[-1].keys.clone()
    with pytest.raises(KeyboardInterrupt):
        speculative(target, draft, streamer=Interrupting(), **inputs, **{CACHE: cache})
    assert cache.get_seq_length() == 9 and torch.equal(cache.layers[-1].keys[:, :, :6], before)


@pytest.mark.parametrize("held", [0, 4])
@pytest.mark.parametrize(("kind", "cache"), CACHES)
def test_a_processor_that_raises_at_the_first_token_leaves_what_the_cache_held(kind, cache, held):
    def fail(ids, scores):
        raise TimeoutError

    target = families.decoder(kind)
    draft, tape, cache = toys.perturbed(target), Tape(), new_cache(target, cache)
    inputs = toys.prompts(9)
    if held:
        plain(target, input_ids=inputs["input_ids"][:, :held], max_new_tokens=1, **{CACHE: cache})
    with pytest.raises(TimeoutError):
        speculative(target, draft, logits_processor=[fail], streamer=tape, **inputs, **{CACHE: cache})
    assert cache.get_seq_length() == held
    assert_carries_on(target, draft, cache, tape)
