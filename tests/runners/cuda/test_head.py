"""Each kind of head runs in graphs, and guesses as it does eagerly."""

import copy

import pytest
import torch
import transformers as tf

import hf_specsample
from hf_specsample.drafters.heads.base import HeadDrafter
from hf_specsample.runners.cuda import capture, pool
from hf_specsample.runners.cuda.runner import CudaRunner

from ... import toys
from ...drafters.heads import toys as heads
from ...oracle import CACHE, SAMPLED


@pytest.mark.parametrize("lengths", [(9,), (9, 4)], ids=["single", "padded"])
@pytest.mark.parametrize("kind", [*heads.PAIRS])
def test_its_distributions_are_the_eager_heads_over_two_turns_and_a_growing_store(tapes, monkeypatch, kind, lengths):
    pair, propose, run, drawn, runners = heads.pair(kind), HeadDrafter.propose, CudaRunner.run, [], set()
    target = copy.deepcopy(pair.target) if pair.head else pair.target
    monkeypatch.setattr(pool, "_FEWEST_SLOTS", 16)
    monkeypatch.setattr(pool, "_HEADROOM", 2)
    monkeypatch.setattr(HeadDrafter, "propose", lambda own, draft: propose(own, draft) or drawn.extend(draft.probs))
    monkeypatch.setattr(CudaRunner, "run", lambda own, feed: runners.add(own) or run(own, feed))
    drafting = dict(assistant_model=pair.head) if pair.head else dict(use_mtp=True)
    call = dict(**drafting, **SAMPLED, speculative_config=dict(draft_length=3, seed=0, verification="rejection"))

    def distributions():
        inputs, cache = toys.prompts(*lengths), tf.DynamicCache(config=target.config)
        drawn.clear()
        for _ in range(2):
            ids = hf_specsample.generate(target, max_new_tokens=8, **inputs, **{CACHE: cache}, **call)
            assert hf_specsample.last_stats(target).fallback is None
            mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 10), value=1)
            inputs = dict(input_ids=torch.cat([ids, ids[:, -2:]], 1), attention_mask=mask)
        return torch.cat(drawn)

    graphed = distributions()
    assert len(runners) >= 4 and {runner.name for runner in runners} == {"cuda"}
    monkeypatch.setenv(capture.SWITCH, "0")
    torch.testing.assert_close(graphed, distributions(), atol=1e-4, rtol=1e-3)
