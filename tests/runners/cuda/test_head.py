"""A graphed EAGLE-3 head guesses as the eager one does."""

import pytest
import torch
import transformers as tf
from hf_specsample.graphs import capture, pool

from hf_specsample.drafters.heads.base import HeadDrafter

from ... import toys
from ...drafters.heads import toys as heads
from ...oracle import CACHE, SAMPLED, speculative

pytestmark = pytest.mark.filterwarnings("error:hf_specsample")


@pytest.mark.parametrize("lengths", [(9,), (9, 4)], ids=["single", "padded"])
def test_its_distributions_are_the_eager_heads_over_two_turns_and_a_growing_cache(tapes, monkeypatch, lengths):
    target, head, propose, drawn = heads.llama(), heads.eagle3(), HeadDrafter.propose, []
    monkeypatch.setattr(pool, "_SMALLEST", 16)
    monkeypatch.setattr(pool, "_HEADROOM", 2)
    monkeypatch.setattr(HeadDrafter, "propose", lambda *args: propose(*args) or drawn.extend(args[2].probs))

    def distributions():
        inputs, cache = toys.prompts(*lengths), tf.DynamicCache()
        drawn.clear()
        for _ in range(2):
            ids = speculative(target, head, max_new_tokens=8, **inputs, **{CACHE: cache}, **SAMPLED)
            mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 10), value=1)
            inputs = dict(input_ids=torch.cat([ids, ids[:, -2:]], 1), attention_mask=mask)
        return torch.stack(drawn)

    graphed = distributions()
    assert len(tapes) == 3 and all(tape.replays > 8 for tape in tapes)
    monkeypatch.setenv(capture.SWITCH, "0")
    torch.testing.assert_close(graphed, distributions(), atol=1e-4, rtol=1e-3)
