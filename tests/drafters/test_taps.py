"""A drafter that reads the target's hidden states sees each column's once, as one pass over the text gives them."""

from collections import defaultdict

import pytest
import torch
import transformers as tf

from hf_specsample.drafters.base import Drafter
from hf_specsample.engine import drafting

from .. import toys
from ..oracle import CACHE, SAMPLED, plain, speculative

CONFIG = dict(lookup=True, draft_length=3, verification="coupled")


class Reading(Drafter):
    """It keeps the states of the columns that stand, and drafts the likeliest tokens after the last."""

    name = "the reader"
    taps = (1, 2)

    def __init__(self, head):
        self.head, self.states = head, defaultdict(list)  # by the row, [taps, hidden] for each token

    def observe(self, draft, scored):
        states = torch.stack([scored.states[tap] for tap in self.taps], 2)
        for row, text in enumerate(draft.texts):
            first = draft.starts[row] + draft.length - states.shape[1]
            columns = [column for column in range(max(first, 0), text.settled) if scored.real[row, column - first]]
            self.states[text.index] += [
                states[row, column - first] for column in columns if text.real(column, column + 1)
            ]
            assert len(self.states[text.index]) == text.count(text.settled)

    def propose(self, draft):
        last = torch.stack([self.states[text.index][-1][-1] for text in draft.texts])
        confidence, tokens = self.head(last).softmax(-1).topk(draft.planned)
        draft.add(tokens, confidence)


@pytest.mark.parametrize("lengths", [(9,), (9, 5)], ids=["single", "padded"])
@pytest.mark.parametrize("chunk", [None, 4])
def test_states_cover_a_chunked_prefill_every_round_and_a_reused_cache(monkeypatch, chunk, lengths):
    target = toys.causal_lm()
    drafter, cache, inputs, drafted = Reading(target.lm_head), tf.DynamicCache(), toys.prompts(*lengths), 0
    monkeypatch.setattr(drafting, "make_drafters", lambda *_: [drafter])
    for turn in range(2):
        kwargs = dict(inputs, suppress_tokens=list(range(5, toys.VOCAB)), return_dict_in_generate=True, **SAMPLED)
        chunk = None if turn and CACHE != "cache" else chunk  # 5.17 cannot read a later turn in chunks
        output = speculative(target, None, turn, CONFIG, prefill_chunk_size=chunk, **kwargs, **{CACHE: cache})
        assert torch.equal(output.sequences, plain(target, turn, **kwargs).sequences)
        assert output.hidden_states is None
        drafted += output.speculative_stats.drafted
        ids = torch.cat([output.sequences, toys.prompts(*[6] * len(lengths))["input_ids"]], 1)
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 26), value=1)
        inputs = dict(input_ids=ids, attention_mask=mask)
    assert drafted
    ids, mask = ids[:, :-7], mask[:, :-7]
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    expected = target(ids, attention_mask=mask, position_ids=positions, output_hidden_states=True).hidden_states
    expected = torch.stack([expected[tap] for tap in drafter.taps], 2)
    for row, real in enumerate(mask.bool()):
        torch.testing.assert_close(torch.stack(drafter.states[row]), expected[row, real], atol=1e-3, rtol=1e-3)
