import torch
from hf_specsample.drafters.rows import Rows
from hypothesis import given, settings
from hypothesis import strategies as st

import hf_specsample
from hf_specsample.drafters.lookup import LookupDrafter, Matcher

from .. import toys
from ..oracle import GREEDY, assert_same, plain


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


def copied(texts, columns, vocab=50):
    start, drafter = min(map(len, texts)), LookupDrafter()
    rows = Rows(torch.tensor([text[:start] for text in texts]), hf_specsample.SpeculativeStats())
    for row, text in enumerate(texts):
        rows.decide(row, text[start:], [], 0)
    rows.vocab = vocab
    drafter.propose(rows, draft := rows.draft(columns))
    return [
        [token for token, confidence in zip(tokens, draft.confidence, strict=True) if confidence[row] > 0]
        for row, tokens in enumerate(draft.tokens.tolist())
    ]


def test_it_copies_what_followed_the_longest_match():
    assert copied([[1, 2, 3, 4, 5, 9, 2, 7, 1, 2]], 3) == [[3, 4, 5]]
    assert copied([[7, 8, 7, 8]], 5) == [[7, 8, 7, 8, 7]]
    assert copied([[1, 2, 3]], 2) == [[]]


def test_it_stops_at_an_id_that_the_target_cannot_write():
    assert copied([[1, 2, 60, 3, 1]], 3) == [[2]]


def test_a_row_that_is_ahead_continues_from_its_own_end():
    assert copied([[1, 2, 3, 1], [4, 5, 6, 4, 5]], 3) == [[2, 3, 1], [6, 4]]


def test_it_needs_no_draft_model_and_keeps_no_text_between_calls():
    target = toys.causal_lm()
    kwargs = dict(suppress_tokens=list(range(4, toys.VOCAB)), max_new_tokens=60, **toys.prompts(), **GREEDY)
    first = assert_same(target, None, config=None, only_ours=dict(prompt_lookup_num_tokens=3), seeds=[0], **kwargs)
    again = assert_same(target, None, config=dict(lookup=True, draft_length=3), seeds=[0], **kwargs)
    assert 0 < first.accepted == again.accepted
    hf_specsample.enable(target).generation_config.prompt_lookup_num_tokens = 3
    plain(target, **kwargs)
    assert hf_specsample.last_stats(target) is not again
    assert hf_specsample.last_stats(target).accepted == first.accepted
