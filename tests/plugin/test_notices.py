"""What the user is told, and where: warnings, the log and refusals."""

import itertools
import logging
import traceback
import warnings
from unittest import mock

import pytest
import torch
import transformers as tf

import hf_specsample

from .. import families, toys
from ..clocks import priced
from ..oracle import COUPLED, SAMPLED, assert_same, passes, speculative

CALL = dict(max_new_tokens=8, **toys.prompts(), **SAMPLED)


class Mixed(hf_specsample.SpeculativeSamplingMixin, tf.LlamaForCausalLM):
    pass


def by_function(model, **kwargs):
    return hf_specsample.generate(model, **kwargs)


def by_enable(model, **kwargs):
    return hf_specsample.enable(model, None).generate(**kwargs)


def by_peft(model, **kwargs):
    return hf_specsample.enable(families.adapted(model)).generate(**kwargs)


def by_mixin(model, **kwargs):
    return Mixed(model.config).eval().generate(**kwargs)


@pytest.mark.parametrize("cause", [dict(num_beams=2), dict(logits_to_keep=torch.tensor([-1]))], ids=["early", "late"])
@pytest.mark.parametrize("way", [by_function, by_enable, by_peft, by_mixin])
def test_a_warning_points_at_the_line_that_called_generate(way, cause):
    target, draft = toys.pair()
    with pytest.warns(UserWarning, match="not speculating") as told:
        way(target, assistant_model=draft, speculative_config=COUPLED, **cause, **CALL)
    places = {(each.filename, each.lineno) for each in told if "not speculating" in str(each.message)}
    assert places == {(__file__, way.__code__.co_firstlineno + 1)}


def test_beam_search_from_a_saved_setting_names_the_way_out():
    target, draft = toys.pair()
    target.generation_config.num_beams = 3
    with pytest.warns(UserWarning, match="num_beams=1"):
        speculative(target, draft, fallback="beam search", **CALL)
    assert assert_same(target, draft, num_beams=1, gains=False, **CALL).accepted


def test_training_mode_names_the_way_out():
    target, draft = toys.pair("gpt2")
    with pytest.warns(UserWarning, match=r"eval\(\)"):
        speculative(target.train(), draft, fallback="training mode", **CALL)
    assert assert_same(target.eval(), draft, gains=False, **CALL).accepted


def failing(model, error, after):
    """Its output layer raises from pass number `after` on."""
    count = itertools.count()

    def fail(*_):
        if next(count) >= after:
            raise error

    model.lm_head.register_forward_hook(fail)
    return model


@pytest.mark.parametrize("after", [0, 3], ids=["on the prompt", "later"])
def test_a_drafts_error_is_logged_once_with_its_traceback(after, survived):
    target, draft = toys.pair()
    with pytest.warns(UserWarning, match="KeyError"):
        assert_same(target, failing(draft, KeyError("lost"), after), fallback="draft.*KeyError", seeds=[0], **CALL)
    (record,) = survived
    assert "draft" in record.getMessage() and "lookup" not in record.getMessage()
    assert "fail" in [frame.name for frame in traceback.extract_tb(record.exc_info[2])]


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError("20 MiB"), MemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory")],
)
def test_a_draft_that_runs_out_of_memory_is_told_apart_and_tried_again(error, survived):
    target, draft = toys.pair(noise=0)
    with draft.lm_head.register_forward_hook(mock.Mock(side_effect=error)):
        assert_same(target, draft, fallback="draft.* ran out of memory", seeds=[0], **CALL)
    assert [record.exc_info[1] for record in survived] == [error]
    assert assert_same(target, draft, **CALL).acceptance_rate == 1


def test_an_error_in_lookup_is_laid_at_its_door_and_the_draft_carries_on(survived, monkeypatch):
    monkeypatch.setattr("hf_specsample.drafters.lookup.Matcher.add", mock.Mock(side_effect=KeyError))
    stats = assert_same(*toys.pair(noise=0), config=COUPLED | dict(lookup=True), fallback="lookup", seeds=[0], **CALL)
    assert stats.accepted and ["lookup" in record.getMessage() for record in survived] == [True]


def test_lookup_carries_on_after_the_draft_has_failed(survived):
    target, draft = toys.pair()
    call = dict(suppress_tokens=list(range(4, toys.VOCAB)), max_new_tokens=40, seeds=[0], **toys.prompts())
    stats = assert_same(
        target, failing(draft, KeyError, 0), config=COUPLED | dict(lookup=True), fallback="draft", **call
    )
    assert stats.accepted


@pytest.mark.parametrize("way", ["speculative_config", "num_assistant_tokens", "prompt_lookup_num_tokens"])
def test_a_draft_length_above_the_limit_is_refused_before_any_pass(way):
    target, draft = toys.pair(noise=0)

    def call(length):
        option = {way: dict(draft_length=length) if way == "speculative_config" else length}
        hf_specsample.generate(target, assistant_model=draft, **option, **CALL)

    with passes(target) as widths, pytest.raises(ValueError, match="256"):
        call(257)
    assert not widths
    call(256)
    assert hf_specsample.last_stats(target).accepted


@pytest.fixture
def library_warnings(monkeypatch):
    """What transformers logs as a warning, even if it has done so before in this process."""
    messages = []
    for name in ("warning", "warning_once"):
        monkeypatch.setattr(logging.Logger, name, lambda self, message, *_, **__: messages.append(str(message)))
    return messages


@pytest.mark.parametrize("make", [toys.causal_lm, families.t5, lambda: families.decoder("gemma3_text")])
@pytest.mark.parametrize("given", ["keywords", "generation_config"])
def test_nothing_deprecated_is_used(make, given, library_warnings):
    target, settings = make(), dict(max_new_tokens=12, stop_strings=["never"], **SAMPLED)
    if given == "generation_config":
        settings = dict(generation_config=tf.GenerationConfig(prompt_lookup_num_tokens=3, **settings))
    with warnings.catch_warnings(record=True) as told, priced():
        warnings.simplefilter("always")
        call = dict(assistant_model=toys.perturbed(target), tokenizer=toys.tokenizer(), **toys.prompts(3, 7))
        hf_specsample.generate(target, **call, **settings)
    assert hf_specsample.last_stats(target).accepted
    assert [str(warning.message) for warning in told] == []
    assert [message for message in library_warnings if "deprecat" in message.lower()] == []
