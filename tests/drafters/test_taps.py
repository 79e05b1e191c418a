"""A drafter that reads the target's hidden states sees each column's once, as one pass over the text gives them."""

import pytest
import torch
import transformers as tf

from hf_specsample.drafters.base import Drafter
from hf_specsample.engine import decode

from .. import toys
from ..oracle import CACHE, SAMPLED, plain, speculative

CONFIG = dict(lookup=True, draft_length=3, verification="coupled")


class Reading(Drafter):
    """It keeps the states of the columns that stand, and drafts the likeliest tokens after the last."""

    name = "the reader"
    taps = (1, 2)

    def __init__(self, head):
        self.head, self.states = head, {tap: [] for tap in self.taps}

    def observe(self, rows, scored):
        for tap, columns in self.states.items():
            assert len(columns) == scored.start
            columns += scored.states[tap][:, : rows.length - 1 - scored.start].unbind(1)

    def propose(self, rows, draft):
        confidence, tokens = self.head(self.states[2][-1]).softmax(-1).topk(draft.planned)
        draft.add(tokens, confidence)


@pytest.mark.parametrize("lengths", [(9,), (9, 5)], ids=["single", "padded"])
@pytest.mark.parametrize("chunk", [None, 4])
def test_states_cover_a_chunked_prefill_every_round_and_a_reused_cache(monkeypatch, chunk, lengths):
    target = toys.causal_lm()
    drafter, cache, inputs, drafted = Reading(target.lm_head), tf.DynamicCache(), toys.prompts(*lengths), 0
    monkeypatch.setattr(decode, "make_drafters", lambda *_: [drafter])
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
    for tap, columns in drafter.states.items():
        torch.testing.assert_close(torch.stack(columns, 1)[mask > 0], expected[tap][mask > 0], atol=1e-3, rtol=1e-3)
