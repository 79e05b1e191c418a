"""Choosing prompts and padding them."""

from types import SimpleNamespace

import pytest

from hf_specsample.tools.bench import builtin, workload
from tests import toys


def test_a_few_prompts_cover_every_category():
    chosen = workload.select(builtin.EXAMPLES, 5)
    assert [example.category for example in chosen] == ["chat", "maths", "code", "summary", "chat"]
    assert chosen[0] != chosen[4]


@pytest.mark.parametrize(("encoder", "ids", "mask"), [(False, [9, 7], [0, 1]), (True, [7, 9], [1, 0])])
def test_decoders_are_padded_on_the_left_and_encoders_on_the_right(encoder, ids, mask):
    target = toys.causal_lm()
    target.config = SimpleNamespace(is_encoder_decoder=encoder)
    inputs = workload.padded([[5, 6], [7]], target, padding=9)
    assert (inputs["input_ids"][1].tolist(), inputs["attention_mask"][1].tolist()) == (ids, mask)


def test_only_whole_batches_are_made():
    batches = workload.make_batches(builtin.EXAMPLES[:5], 2, toys.causal_lm(), toys.tokenizer(), new_tokens=8)
    assert [(batch.label, len(batch.inputs["input_ids"])) for batch in batches] == [("1 chat", 2), ("2 maths", 2)]


def test_a_prompt_beyond_the_context_is_refused():
    with pytest.raises(ValueError, match="500 new ones do not fit the target's context of 512"):
        workload.make_batches(builtin.EXAMPLES[:1], 1, toys.causal_lm(), toys.tokenizer(), new_tokens=500)
