"""Rows that go their own ways on the cpu runner get what the stock runner gives each of them alone."""

import random

import numpy as np
import pytest
import torch

from hf_specsample.kernels import stack
from hf_specsample.runners import compat
from hf_specsample.runners.base import NO_TAPS, Feed, Prepared, Taps
from hf_specsample.runners.caches import StockCache
from hf_specsample.runners.stock import StockRunner
from hf_specsample.sampling.distance import distance

from ... import toys
from ...kernels.samples import VARIANTS, llama
from .reading import Batch, cpu_runner


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def on_stock(model, text, taps=NO_TAPS):
    """The logits and tapped states of every token."""
    ids = torch.tensor([text])
    settings = dict(attention_mask=torch.ones_like(ids[:, :1]), max_length=len(text) + 1)
    call = Prepared(model, *compat.prepared(model, ids[:, :1], **settings))
    batch = Batch(StockRunner(call, StockCache(compat.cache_in(call.kwargs), 1), len(text)), 1)
    parts = [batch.run(ids[:, :end], end - batch.length, taps) for end in sorted({1, len(text)})]
    states = {tap: torch.cat([part.states[tap][0] for part in parts]) for tap in taps.layers}
    return torch.cat([part.logits[0] for part in parts]), states


class Texts:
    """Random ones on a cpu runner, or another. Rows are named by their numbers."""

    def __init__(self, model, rows, *back_end):
        self.model, self.runner, self.random = model, cpu_runner(model, rows, *back_end), random.Random(0)
        self.store, self.rows = self.runner.store, list(self.runner.store.rows)
        self.texts = [[] for _ in range(rows)]

    def feed(self, counts, *, logits=None, taps=NO_TAPS, checked=True):
        """One pass with so many new tokens for each row, padded on the left."""
        width = max(counts.values())
        ids = torch.tensor([self.random.choices(range(toys.VOCAB), k=width) for _ in counts])
        real = np.array([np.arange(width) >= width - count for count in counts.values()])
        scored = self.runner.run(Feed([self.rows[row] for row in counts], ids, real, logits or width, taps))
        assert scored.logits.shape[:2] == (len(counts), logits or width)
        for place, (row, count) in enumerate(counts.items()):
            self.texts[row] += ids[place, width - count :].tolist()
            assert self.rows[row].length == len(self.texts[row])
            if checked and count:
                expected, states = on_stock(self.model, self.texts[row], taps)
                last = min(count, logits or width)
                assert distance(scored.logits[place, -last:], expected[-last:]) < 1e-4
                for tap in taps.layers:
                    assert distance(scored.states[tap][place, -count:], states[tap][-count:]) < 1e-4

    def rewind(self, counts):
        for row, count in counts.items():
            del self.texts[row][len(self.texts[row]) - count :]
        self.runner.keep({self.rows[row]: len(self.texts[row]) for row in counts})


@pytest.mark.parametrize("name", VARIANTS)
def test_rows_of_their_own_lengths_in_any_order_with_rewinds(name):
    texts = Texts(llama(name), 4)
    texts.feed({0: 9, 1: 1, 2: 40})
    texts.feed({3: 6, 0: 2})  # a new row's prompt beside another's draft
    texts.rewind({0: 1, 2: 3, 3: 0})
    texts.feed({2: 5, 0: 1, 1: 3}, logits=2)
    texts.rewind({2: 5, 1: 4})
    texts.feed({1: 2})
    texts.feed({3: 4, 2: 4, 1: 0, 0: 4})


def test_a_row_gets_the_same_bits_whatever_rows_are_beside_it():
    model, ids = llama("qwen2", vocab_size=256).bfloat16(), toys.prompts(12, 12, 12)["input_ids"]
    states = []
    for order in ([1], [2, 1, 0]):
        runner = cpu_runner(model, 3)
        for row in order:
            runner.run(Feed([runner.store.rows[row]], ids[[row], : 4 + row], np.ones((1, 4 + row), bool)))
        real = np.array([np.arange(5) >= row for row in order])
        scored = runner.run(Feed([runner.store.rows[row] for row in order], ids[order], real, taps=Taps((-1,))))
        states.append(scored.states[-1][order.index(1), 1:])
    assert torch.equal(*states) and states[0].any()


@pytest.mark.parametrize("name", ["llama", "qwen2"])
def test_buffers_stay_put_between_steps_and_grow_without_loss(name):
    texts = Texts(llama(name), 2)
    texts.feed({0: 5, 1: 20})
    address, slots = texts.store.layers[0].keys.data_ptr(), texts.store.layers[0].keys.shape[2]
    for _ in range(50):
        texts.feed({0: 1, 1: 1}, checked=False)
    assert texts.store.layers[0].keys.data_ptr() == address
    texts.feed({1: slots})
    assert texts.store.layers[0].keys.shape[2] > slots
    texts.feed({0: 3, 1: 2})


def test_rows_join_with_a_shared_prefix_and_leave():
    texts = Texts(llama("qwen2"), 2)
    texts.feed({0: 12, 1: 7})
    texts.rows.append(texts.store.add(texts.rows[0], 10))
    texts.texts.append(texts.texts[0][:10])
    texts.feed({2: 3, 0: 1})
    texts.store.drop(texts.rows[0])
    texts.feed({1: 2, 2: 4})


@pytest.mark.parametrize("name", ["mistral", "qwen2"])
def test_a_sliding_layer_far_past_its_window_keeps_a_bounded_buffer(name):
    texts, sizes, firsts = Texts(llama(name), 2), set(), None
    texts.feed({0: 700, 1: 3}, logits=1)
    texts.rewind({0: 0, 1: 0})
    for _ in range(150):
        texts.feed({0: 9, 1: 5}, checked=False)
        texts.rewind({0: texts.random.randrange(4), 1: texts.random.randrange(3)})
        layer = texts.store.layers[1]
        sizes.add(layer.keys.shape[2])
        if firsts != (firsts := layer.layout.firsts.tolist()):  # its tokens have just been moved
            texts.feed({1: 2, 0: 1})
    texts.feed({0: 4, 1: 4})
    assert len(texts.texts[0]) > 1700 and max(sizes) < 350


@pytest.mark.parametrize("name", ["llama", "qwen2"])
def test_prompts_longer_than_one_piece_of_the_kernels(name):
    texts = Texts(llama(name), 3)
    texts.feed({0: stack._TOKENS_AT_ONCE + 30, 1: 5, 2: stack._TOKENS_AT_ONCE - 20})
    texts.feed({0: 1, 1: 2, 2: 3})


@pytest.mark.parametrize("layers", [(0,), (-1,), (1, 2), (3, 0, 2), (-2, 1)], ids=str)
def test_taps_are_transformers_hidden_states(layers):
    texts, taps = Texts(llama(num_hidden_layers=3), 2), Taps(layers, dict(output_hidden_states=True))
    texts.feed({0: 9, 1: 4}, logits=1, taps=taps)
    texts.feed({1: 3, 0: 3}, taps=taps)


@pytest.mark.skipif(not compat.SELECTS_HIDDEN_STATES, reason="this transformers gives only the normed state")
def test_the_last_tap_can_be_taken_before_the_norm():
    taps = Taps((1, 2), dict(output_hidden_states=[1, 2]) | compat.BEFORE_THE_NORM)
    Texts(llama(), 2).feed({0: 9, 1: 4}, logits=1, taps=taps)
