"""A perfect draft stays perfect only if it is given all that the target is given, and keeps it between turns."""

import pytest
import torch
import transformers as tf
from torch.utils._python_dispatch import TorchDispatchMode

import hf_specsample

from .. import families, toys
from ..oracle import CACHE, SAMPLED, assert_same, passes, plain, rewinds_every_cache, speculative

TYPES = torch.tensor([[3, 3, 3, 8, 8, 5, 5]])
POSITIONS = torch.tensor([[0, 1, 2, 40, 41, 90, 91]])


@pytest.mark.parametrize(
    ("kind", "extra"),
    [
        ("gpt2", dict(token_type_ids=TYPES)),
        ("gpt2", dict(position_ids=POSITIONS)),
        ("llama", dict(position_ids=POSITIONS)),
        ("gpt2", dict(token_type_ids=TYPES, position_ids=POSITIONS, num_return_sequences=2)),
    ],
    ids=["types", "learned positions", "rotary positions", "both, expanded"],
)
def test_the_draft_gets_the_calls_token_types_and_positions(kind, extra):
    target, draft = toys.pair(kind, noise=0)
    assert assert_same(target, draft, **extra, **toys.prompts(7), **SAMPLED).acceptance_rate == 1
    call = dict(num_return_sequences=extra.get("num_return_sequences", 1), **toys.prompts(7), **SAMPLED)
    assert not torch.equal(plain(target, **call | extra), plain(target, **call))


def test_a_fused_draft_gets_the_calls_positions():
    target, draft = toys.pair(noise=0, **toys.FUSED)
    assert assert_same(target, draft, position_ids=POSITIONS, **toys.prompts(7), **SAMPLED).acceptance_rate > 0.7


def test_a_draft_that_takes_no_token_types_still_drafts():
    target, draft = toys.causal_lm("gpt2"), families.decoder("llama")
    assert assert_same(target, draft, gains=False, token_type_ids=TYPES, **toys.prompts(7), **SAMPLED).drafted


@rewinds_every_cache
@pytest.mark.parametrize("lengths", [(30,), (24, 30)], ids=["single", "padded"])
@pytest.mark.parametrize("kind", ["mamba", "qwen3_5_text", "lfm2"])
def test_a_recurrent_draft_lasts_across_turns(kind, lengths):
    """Each turn it drafts what it would have if it had read the whole conversation anew."""
    target, draft = families.decoder("llama"), families.decoder(kind)
    cache, inputs, rows = tf.DynamicCache(), toys.prompts(*lengths), len(lengths)
    flat = dict(do_sample=True, temperature=2.0, top_k=0, max_new_tokens=14)  # so that strangers often agree
    for turn in range(3):
        expected = speculative(target, draft, turn, **inputs, **flat)
        accepted = hf_specsample.last_stats(target).accepted_by_position
        with passes(draft) as widths:
            actual = speculative(target, draft, turn, **{CACHE: cache}, **inputs, **flat)
        assert torch.equal(actual, expected) and hf_specsample.last_stats(target).accepted_by_position == accepted
        assert any(accepted) and (max(widths) >= 30) == (turn == 0)
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 14 + 3), value=1)
        inputs = dict(input_ids=torch.cat([actual, toys.prompts(*[3] * rows)["input_ids"]], 1), attention_mask=mask)


class Copies(TorchDispatchMode):
    """Counts the copies of tensors of at least `size` bytes."""

    def __init__(self, size):
        super().__init__()
        self._size, self.count = size, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket in (torch.ops.aten.clone, torch.ops.aten.copy_):
            self.count += args[0].nbytes >= self._size
        return function(*args, **kwargs or {})


def test_a_draft_with_a_sliding_window_does_not_copy_its_cache_each_round():
    settings = families.DECODERS["gemma3_text"] | dict(num_key_value_heads=4)  # grouped heads are copied in any pass
    target, draft = toys.pair("gemma3_text", noise=0.2, **settings)
    counts = []
    for tokens in (4, 30):
        with Copies(size=300 * 32 * 4) as copies:
            speculative(target, draft, max_new_tokens=tokens, **toys.prompts(300), **SAMPLED)
        counts.append(copies.count)
    stats = hf_specsample.last_stats(target)
    assert stats.rounds > 8 and stats.accepted < stats.drafted and counts[1] <= counts[0]
