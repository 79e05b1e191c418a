"""Memory comes back when the caller lets go, without waiting for the cycle collector."""

import copy
import gc
import weakref

import pytest
import transformers as tf

import hf_specsample
from hf_specsample.memory import memory_of
from hf_specsample.runners.base import Runner
from hf_specsample.runners.stock import StockRunner

from .. import toys
from ..clocks import priced
from ..oracle import CACHE, COUPLED, SAMPLED, plain, speculative


@pytest.fixture(autouse=True)
def no_collector():
    gc.disable()
    yield
    gc.enable()


def watch(model):
    """Returns a function that says whether the model or its weights are still there."""
    references = [weakref.ref(part) for part in (model, *model.parameters())]
    return lambda: any(reference() is not None for reference in references)


def test_an_enabled_model_and_its_copy_are_each_freed_at_once():
    model = hf_specsample.enable(toys.causal_lm())
    twin = copy.deepcopy(model)
    model_lives, twin_lives = watch(model), watch(twin)
    del model
    assert not model_lives() and plain(twin, **toys.prompts(7)).shape == (1, 27)
    del twin
    assert not twin_lives()


@pytest.mark.parametrize(
    "options",
    [dict(speculative_config=COUPLED), {}, dict(assistant_model=None, assistant_early_exit=1), dict(num_beams=2)],
    ids=["fixed", "tuned", "early exit", "stock"],
)
@pytest.mark.parametrize("sizes", [{}, toys.FUSED], ids=["small", "fused"])
def test_a_kept_output_holds_neither_model(sizes, options):
    target, draft = toys.pair(**sizes)
    target_lives, draft_lives = watch(hf_specsample.enable(target)), watch(draft)
    with priced():
        output = plain(target, return_dict_in_generate=True, **dict(assistant_model=draft) | options, **toys.prompts())
    del draft
    assert not draft_lives() and target_lives()
    del target
    assert not target_lives() and output[CACHE].get_seq_length()


def test_a_draft_that_has_failed_is_freed(survived):
    target, draft = toys.pair()
    draft.lm_head.register_forward_hook(lambda *_: 1 / 0)
    lives = watch(draft)
    speculative(target, draft, fallback="draft", **toys.prompts())
    for record in survived:
        record.exc_info = None  # the test's own hold on the traceback
    del draft
    assert not lives()


def test_both_caches_of_a_conversation_go_with_the_callers(runner, sizes):
    (target, draft), cache = toys.pair(**sizes), tf.DynamicCache()
    speculative(target, draft, **{CACHE: cache}, **toys.prompts(), **SAMPLED)
    (conversation,) = memory_of(draft).conversations[cache].values()
    row, _ = conversation["prefixes"].longest(toys.prompts()["input_ids"][0].numpy())
    store = conversation["store"] if runner == "stock" else row.store
    caches = weakref.WeakSet([cache, store])
    del conversation, row, store
    assert len(caches) == 2
    del cache
    assert not caches


def test_no_store_outlives_a_call(runner, sizes, monkeypatch):
    kind = StockRunner if runner == "stock" else Runner
    stores, keep = [], kind.keep

    def note(self, lengths):
        stores.append(weakref.ref(self.store))
        keep(self, lengths)

    monkeypatch.setattr(kind, "keep", note)
    target, draft = toys.pair(**sizes)
    speculative(target, draft, **toys.prompts(), **SAMPLED)
    assert stores and not any(store() for store in stores)


def test_a_generate_that_is_kept_keeps_its_model_as_a_bound_method_does():
    generate = hf_specsample.enable(toys.causal_lm()).generate
    assert generate(max_new_tokens=3, speculative_config={}, **toys.prompts(7)).shape == (1, 10)
