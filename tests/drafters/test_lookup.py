import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hf_specsample
from hf_specsample.drafters.draft import Draft
from hf_specsample.drafters.lookup import LookupDrafter, Matcher
from hf_specsample.runners.texts import Text, no_tokens

from .. import toys
from ..oracle import COUPLED, GREEDY, assert_same, plain


def longest_earlier_match(text):
    ends = range(1, len(text))
    return max(
        (size for end in ends for size in range(1, end + 1) if text[end - size : end] == text[-size:]), default=0
    )


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(st.integers(0, 2), min_size=1, max_size=30))
def test_the_automaton_agrees_with_a_plain_search(text):
    matcher = Matcher()
    for size, token in enumerate(text, 1):
        matcher.add(token)
        length, end = matcher.match
        assert length == longest_earlier_match(text[:size])
        assert not length or (end < size and text[end - length : end] == text[size - length : size])
    assert len(matcher._next) <= 2 * len(text)


def copied(rows, columns, vocab=50, prompt=None):
    texts = [Text(row[:prompt]) for row in rows]
    for text, row in zip(texts, rows, strict=True):
        text.tokens.extend(row[text.prompt :])
    starts, wanted = np.array([len(row) for row in rows]), np.ones((len(rows), columns), bool)
    draft = Draft(texts, starts, no_tokens(len(rows), torch.device("cpu")), vocab=vocab, wanted=wanted)
    LookupDrafter().propose(draft)
    return [
        tokens[draft.confidence[row] > 0].tolist() if draft.length else [] for row, tokens in enumerate(draft.tokens)
    ]


def test_it_copies_what_followed_the_longest_match():
    assert copied([[1, 2, 3, 4, 5, 9, 2, 7, 1, 2]], 3) == [[3, 4, 5]]
    assert copied([[7, 8, 7, 8]], 5) == [[7, 8, 7, 8, 7]]
    assert copied([[1, 2, 3]], 2) == [[]]


def test_it_stops_at_an_id_that_the_target_cannot_write():
    assert copied([[1, 2, 60, 3, 1]], 3) == [[2]]


def test_each_row_continues_from_its_own_end():
    assert copied([[1, 2, 3, 1], [4, 5, 6, 4, 5]], 3) == [[2, 3, 1], [6, 4, 5]]


def test_it_copies_from_other_replies_to_the_same_prompt():
    ahead, behind = [9, 8, 1, 2, 3, 4, 5], [9, 8, 7, 1, 2]
    assert copied([ahead, behind], 3, prompt=2) == [[], [3, 4, 5]]
    assert copied([ahead, [6, *behind[1:]]], 3, prompt=2) == [[], []]


def test_a_reply_is_drafted_from_its_siblings_in_a_call():
    """Each token has one likely successor, so replies that have parted meet again, and seldom repeat themselves."""
    target = toys.causal_lm(hidden_size=toys.VOCAB, tie_word_embeddings=False)
    for layer in target.model.layers:
        layer.self_attn.o_proj.weight.data.zero_()
        layer.mlp.down_proj.weight.data.zero_()
    target.model.embed_tokens.weight.data = torch.eye(toys.VOCAB)
    target.lm_head.weight.data = 5 * torch.eye(toys.VOCAB).roll(1, 0)
    target.lm_head.weight.data[[20, 24, 28], 10] = 6.0  # after the prompt, any of these
    kwargs = dict(input_ids=torch.tensor([[9, 10]]), do_sample=True, max_new_tokens=30, gains=False, seeds=[0])
    config = COUPLED | dict(lookup=True)
    assert not assert_same(target, None, config=config, **kwargs).accepted
    assert assert_same(target, None, config=config, num_return_sequences=6, **kwargs).accepted > 10


def test_it_needs_no_draft_model_and_keeps_no_text_between_calls():
    target = toys.causal_lm()
    kwargs = dict(suppress_tokens=list(range(4, toys.VOCAB)), max_new_tokens=60, **toys.prompts(), **GREEDY)
    first = assert_same(target, None, config=None, only_ours=dict(prompt_lookup_num_tokens=3), seeds=[0], **kwargs)
    again = assert_same(target, None, config=dict(lookup=True, draft_length=3), seeds=[0], **kwargs)
    assert 0 < first.accepted == again.accepted
    hf_specsample.enable(target, None).generation_config.prompt_lookup_num_tokens = 3
    plain(target, **kwargs)
    assert hf_specsample.last_stats(target) is not again
    assert hf_specsample.last_stats(target).accepted == first.accepted
