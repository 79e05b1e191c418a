"""Wherever a call is cut short, the caller's cache holds streamed tokens only, and serves the next call."""

import pytest
import torch
import transformers as tf

from .. import families, toys
from ..oracle import CACHE, GREEDY, Tape, plain, rewinds_every_cache, speculative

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
    actual = speculative(target, draft, max_new_tokens=6, **{CACHE: cache}, **call)
    torch.testing.assert_close(actual.logits, plain(target, max_new_tokens=6, **call).logits, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("kind", "cache"), CACHES)
def test_ctrl_c_in_a_pass(kind, cache, place):
    target = families.decoder(kind)
    draft, tape = toys.perturbed(target), Tape()
    cache = tf.StaticCache(target.config, 64) if cache == "static" else tf.DynamicCache(config=target.config)

    def interrupt(*_):
        if len(tape.chunks) > 4:
            raise KeyboardInterrupt

    with PLACES[place](target, draft).register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        speculative(target, draft, streamer=tape, **{CACHE: cache}, **toys.prompts(), **GREEDY)
    assert tape.ends == 1
    assert_carries_on(target, draft, cache, tape)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, ValueError, SystemExit])
def test_the_targets_own_error_reaches_the_caller(error):
    (target, draft), tape, cache = toys.pair(), Tape(), tf.DynamicCache()

    def fail(*_):
        if len(tape.chunks) > 4:
            raise error("from the target")

    with target.model.layers[0].register_forward_hook(fail), pytest.raises(error, match="from the target"):
        speculative(target, draft, streamer=tape, **{CACHE: cache}, **toys.prompts(7), **GREEDY)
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
        speculative(target, draft, streamer=tape, **{CACHE: cache}, **toys.prompts(7), **GREEDY)
    assert (len(tape.chunks), cache.get_seq_length()) == (2, 7)
    assert_carries_on(target, draft, cache, tape)
