"""`KVStore` against lists of what each row should hold, and runners over it against plain passes of each row alone."""

import random

import numpy as np
import pytest
import torch
import transformers as tf

from hf_specsample.runners import choice, compat, modules, store
from hf_specsample.runners.base import Feed, Taps
from hf_specsample.runners.store import FULL, KVStore

from .. import families, toys
from ..oracle import CACHE

WINDOWS = (FULL, 5, 40, 5)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def cramped(monkeypatch):
    """So that short texts make the buffers grow and slide."""
    monkeypatch.setattr(store, "_SPARE_SLOTS", 4)
    monkeypatch.setattr(KVStore.__init__, "__defaults__", ((), 1, 3))


def store_of(windows, rows):
    kv = KVStore(windows, rows)
    for _ in range(rows):
        kv.add()
    return kv


def states(tokens, layer):
    """Keys and values, [heads, tokens, size], that tell tokens, layers and heads apart."""
    keys = torch.tensor(tokens, dtype=torch.float32)[None, :, None] + torch.tensor([0.0, 0.5])[:, None, None]
    return keys.expand(-1, -1, 3) + 1000 * layer, -keys.expand(-1, -1, 2) - 1000 * layer


def write(kv, row, tokens):
    kv.reserve([row], [len(tokens)])
    for index in range(len(kv.windows)):
        keys, values = states(tokens, index)
        layer = kv.buffers(index, keys[None], values[None])
        start = row.length - layer.layout.firsts[row.index]
        assert start + len(tokens) < layer.layout.slots  # the last is for padding
        layer.keys[row.index, :, start : start + len(tokens)] = keys
        layer.values[row.index, :, start : start + len(tokens)] = values
    row.length += len(tokens)


def assert_holds(kv, texts):
    """All that each row's next token would attend to."""
    assert [row.index for row in kv.rows] == list(range(len(texts))) and set(kv.rows) == set(texts)
    for row, text in texts.items():
        assert row.length == len(text)
        for index, window in enumerate(kv.windows if text else ()):
            layer, oldest = kv.layers[index], max(len(text) - window + 1, 0) if window else 0
            first = layer.layout.firsts[row.index]
            assert first <= oldest
            for part, expected in zip(layer[:2], states(text[oldest:], index), strict=True):
                assert torch.equal(part[row.index, :, oldest - first : len(text) - first], expected)


@pytest.mark.parametrize("windows", [(FULL, FULL), WINDOWS], ids=["full", "sliding"])
@pytest.mark.parametrize("seed", range(5))
def test_rows_hold_their_own_tokens_whatever_happens_to_the_others(seed, windows, cramped):
    dice, kv, texts = random.Random(seed), KVStore(windows), {}
    for _ in range(150):
        action = dice.choice(["round"] * 6 + ["add", "fork", "drop", "rewind", "scrub"]) if texts else "add"
        row = dice.choice(kv.rows) if texts else None
        if action == "add":
            texts[kv.add()] = []
        elif action in ("fork", "rewind"):
            length = dice.randint(0, row.length + 2)
            wanted = texts[row][:length]
            if action == "fork":
                row = kv.add(row, length)
            else:
                kv.keep(row, length)
            may_forget = any(windows) and not row.length
            texts[row] = [] if may_forget else wanted
        elif action == "drop":
            kv.drop(row)
            del texts[row]
        elif action == "scrub":
            kv.scrub()
        else:
            tokens = [dice.randrange(1, 999) for _ in range(dice.choice([1, 2, 5, 30]))]
            for piece in (tokens[:1], tokens[1:]):
                write(kv, row, piece)
            texts[row] += tokens[: dice.randint(0, len(tokens))]
            kv.keep(row, len(texts[row]))  # a round can always be taken back
        assert_holds(kv, texts)


def test_a_row_made_like_another_shares_its_text_up_to_a_recent_token():
    kv = store_of(WINDOWS, 1)
    (row,), text = kv.rows, list(range(1, 600))
    write(kv, row, text)
    kv.keep(row, len(text))
    write(kv, row, [7])
    assert_holds(kv, {row: [*text, 7], kv.add(row, 590): text[:590]})


def test_a_rewind_past_what_a_sliding_layer_holds_forgets_the_row(cramped):
    kv = store_of(WINDOWS, 1)
    (row,) = kv.rows
    for token in range(100):
        write(kv, row, [token])
        kv.keep(row, row.length)
    kv.keep(row, 20)
    write(kv, row, [1, 2, 3])
    assert_holds(kv, {row: [1, 2, 3]})


def test_a_sliding_layer_stays_small_and_a_full_one_seldom_moves():
    kv, text = store_of((FULL, 64), 1), [1] * 3000
    (row,) = kv.rows
    write(kv, row, text)
    for token in range(400):
        kv.keep(row, row.length)
        write(kv, row, [token] * 5)
        text += [token] * 5
        assert kv.layers[1].keys.shape[2] <= 64 + 512
    assert_holds(kv, {row: text})
    assert kv.layers[0].keys.shape[2] < 1.15 * len(text) and kv.moves < 12


def test_scrubbing_clears_the_free_slots_alone():
    kv = store_of(WINDOWS, 2)
    for row in kv.rows:
        write(kv, row, [1, 2, float("nan")])
    kv.drop(kv.rows[1])
    kv.keep(kv.rows[0], 2)
    kv.scrub()
    assert_holds(kv, {kv.rows[0]: [1, 2]})
    assert not any(part.isnan().any() for layer in kv.layers.values() for part in layer[:2])


def cache_of(grid, windows):
    """As transformers would hold the tokens of `grid`, with zeros for the padding."""
    cache = tf.DynamicCache()
    sliding = tf.cache_utils.DynamicSlidingWindowLayer
    cache.layers = [sliding(sliding_window=window) if window else tf.DynamicLayer() for window in windows]
    for index, layer in enumerate(cache.layers):
        parts = zip(*(states(tokens, index) for tokens in grid.tolist()), strict=True)
        layer.update(*(torch.stack(part) * torch.from_numpy(grid != 0)[:, None, :, None] for part in parts))
    return cache


@pytest.mark.parametrize("has_holes", [False, True], ids=["padding", "holes"])
@pytest.mark.parametrize("seed", range(5))
def test_a_cache_is_adopted_and_given_back_as_transformers_would_hold_it(seed, has_holes, cramped):
    dice, windows = np.random.default_rng(seed), (FULL, FULL) if has_holes else WINDOWS
    before, after = int(dice.integers(1, 60)), int(dice.integers(0, 50))
    grid = dice.integers(1, 999, (3, before + after))
    grid[:, :before] *= np.arange(before) >= dice.integers(0, before, (3, 1))
    grid[:, : before - 1] *= dice.random((3, before - 1)) > 0.3 * has_holes
    cache, kv = cache_of(grid[:, :before], windows), store_of(windows, 3)

    kv.adopt(cache, grid[:, :before] != 0)
    assert_holds(kv, {row: line[line != 0].tolist() for row, line in zip(kv.rows, grid[:, :before], strict=True)})
    assert not any(layer.keys.untyped_storage().nbytes() for layer in cache.layers)
    for column in grid[:, before:].T:
        for row, token in zip(kv.rows, column.tolist(), strict=True):
            write(kv, row, [token, 999])
            kv.keep(row, row.length - 1)
    kv.to_cache(cache, kv.rows, grid != 0)

    assert not kv.layers
    for actual, expected in zip(cache.layers, cache_of(grid, windows).layers, strict=True):
        assert actual.get_seq_length() == expected.get_seq_length()
        assert torch.equal(actual.keys, expected.keys) and torch.equal(actual.values, expected.values)


def play_ragged_rounds(model, open_runner, seed):
    dice = random.Random(seed)
    runner = open_runner(model, store_of(compat.cache_windows(tf.DynamicCache(config=model.config)), 3))
    kv, taps = runner.store, Taps((1,), dict(output_hidden_states=True))
    texts = {row: [] for row in kv.rows}
    for _ in range(16):
        if dice.random() < 0.25:
            like = dice.choice(kv.rows)
            row = kv.add(like, max(like.length - 2, 0))
            texts[row] = texts[like][: row.length]
            kv.drop(dice.choice(kv.rows))
        rows = dice.sample(kv.rows, dice.randint(1, 3))
        new = [[dice.randrange(3, 60) for _ in range(dice.randint(1, 7))] for _ in rows]
        width = max(map(len, new))
        ids = torch.tensor([[0] * (width - len(tokens)) + tokens for tokens in new])
        scored = runner.run(Feed(rows, ids, ids.numpy() != 0, width, taps))
        for index, (row, tokens) in enumerate(zip(rows, new, strict=True)):
            alone = model(torch.tensor([texts[row] + tokens]), output_hidden_states=True)
            for actual, expected in ((scored.logits, alone.logits), (scored.states[1], alone.hidden_states[1])):
                torch.testing.assert_close(actual[index, -len(tokens) :], expected[0, -len(tokens) :], **CLOSE)
            texts[row] += tokens[: dice.randint(0, len(tokens))]
        runner.keep({row: len(texts[row]) for row in rows})
        assert [row.length for row in kv.rows] == [len(texts[row]) for row in kv.rows]


CLOSE = dict(atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("attention", "seed"), [("sdpa", 0), ("eager", 1)])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "mistral", "gemma3_text"])
def test_the_modules_runner_scores_any_rows_in_any_order(kind, attention, seed, cramped):
    model = families.decoder(kind)
    model.set_attn_implementation(attention)
    play_ragged_rounds(model, choice.on_modules, seed)


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_the_cpu_runner_does_too(kind, cramped):
    pytest.importorskip("numba")
    model = toys.causal_lm(kind, **families.DECODERS[kind], **toys.WIDE)
    assert choice.CPU.obstacle(model) is None
    play_ragged_rounds(model, choice.on_cpu, 0)


@pytest.mark.parametrize("logits", [1, 3, 6])
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_a_long_feed_is_read_in_pieces(kind, logits, monkeypatch, cramped):
    monkeypatch.setattr(modules, "_COLUMNS_AT_ONCE", 6)
    model, inputs = families.decoder(kind), toys.prompts(7, 20)
    runner = choice.on_modules(model, store_of(compat.cache_windows(tf.DynamicCache(config=model.config)), 2))
    ids, real = inputs["input_ids"], inputs["attention_mask"].bool().numpy()
    scored = runner.run(Feed(runner.store.rows, ids, real, logits))
    for row, mask in enumerate(real):
        torch.testing.assert_close(scored.logits[row], model(ids[row, mask][None]).logits[0, -logits:], **CLOSE)


def test_transformers_carries_on_from_a_cache_that_a_runner_has_filled():
    model, ids = families.decoder("gemma3_text"), toys.prompts(20)["input_ids"]
    cache = tf.DynamicCache(config=model.config)
    runner = choice.on_modules(model, store_of(compat.cache_windows(cache), 1))
    runner.run(Feed(runner.store.rows, ids[:, :17], real := np.ones((1, 17), bool)))
    runner.store.to_cache(cache, runner.store.rows, real)
    torch.testing.assert_close(model(ids[:, 17:], **{CACHE: cache}).logits, model(ids).logits[:, 17:], **CLOSE)


def test_buffers_of_fresh_pages_hold_what_ordinary_ones_do(monkeypatch):
    def filled():
        kv = store_of(WINDOWS, 2)
        write(kv, kv.rows[1], list(range(300)))
        write(kv, kv.rows[1], list(range(300)))
        return [layer[:2] for layer in kv.layers.values()]

    ordinary = filled()
    monkeypatch.setattr(store, "_LARGE", 1)
    torch.testing.assert_close(filled(), ordinary, rtol=0, atol=0)
