"""Seeing a head's guesses. A random head's are hardly ever accepted, so the tokens that it goes on from are chosen."""

import contextlib
from unittest import mock

import torch

import hf_specsample
from hf_specsample.engine.sampler import Sampler

from ...oracle import assert_fallback

K = 3


@contextlib.contextmanager
def steered(text, wrong_every=None):
    """In the block a head drafts `text`, but for every nth column. Yields its (ids, start of the draft, logits)."""
    guesses = []

    def draw(self, draft, logits):
        guesses.append((draft.ids, draft.start, logits.float()))
        column = draft.ids.shape[1]
        is_wrong = wrong_every is not None and column % wrong_every == 0
        token = (text[:, column : column + 1] + is_wrong) % logits.shape[-1]
        draft.add(token, torch.ones(token.shape))

    with mock.patch.object(Sampler, "draw", draw):
        yield guesses


def run(pair, config=None, **kwargs):
    config = dict(draft_length=K) | (config or {})
    output = hf_specsample.generate(pair.target, speculative_config=config, **pair.arguments, **kwargs)
    assert_fallback(hf_specsample.last_stats(pair.target), None)
    return output


def fresh_guess(pair, ids, start, config=None):
    """The head's logits after one row's `ids`, whose draft begins at `start`, in the first round of a call."""

    def as_given(prefix, scores):
        return scores.index_fill(1, ids[prefix.shape[1], None], 1e4) if prefix.shape[1] < start else scores

    prompt = ids[None, : start - 1]
    with steered(torch.nn.functional.pad(ids, (0, 2 * K + 2))[None]) as guesses:
        inputs = dict(input_ids=prompt, attention_mask=torch.ones_like(prompt))
        run(pair, config, **inputs, max_new_tokens=len(ids) - start + 3, logits_processor=[as_given])
    return guesses[len(ids) - start][2][0]


def assert_fresh(pair, guesses, padding=(0,)):
    """Each of `guesses` is what the head gives for that row alone, after one pass over its text."""
    assert guesses
    for ids, start, logits in guesses:
        for row, skipped in enumerate(padding):
            torch.testing.assert_close(logits[row], fresh_guess(pair, ids[row, skipped:], start - skipped), **CLOSE)


CLOSE = dict(atol=2e-3, rtol=2e-3)
