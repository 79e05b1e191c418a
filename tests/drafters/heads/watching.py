"""Seeing a head's guesses. A random head's are hardly ever accepted, so the tokens that it goes on from are chosen."""

import contextlib
from unittest import mock

import torch

import hf_specsample
from hf_specsample.engine import drafting

from ...oracle import assert_fallback

K = 3


@contextlib.contextmanager
def steered(texts, wrong_every=None):
    """In the block a head drafts the one of `texts` that begins with a row's prompt, but for every nth token.

    Yields (ids, start of the draft, logits) for each step and row in turn, as a batch of one with no padding.
    """
    guesses = []

    def draw(draft, logits, graphs=None):
        tokens = []
        for row, (reply, start) in enumerate(zip(draft.texts, draft.starts.tolist(), strict=True)):
            ids = torch.cat([torch.from_numpy(reply.unpadded(start)), draft.tokens[row]])
            guesses.append((ids[None], reply.count(start), logits[row, None].float()))
            prompt = reply.tokens[reply.rows.hidden : reply.prompt].tolist()
            text = next(one for one in texts if one[: len(prompt)].tolist() == prompt)
            column = min(start - reply.rows.hidden + draft.length, len(text) - 1)
            is_wrong = wrong_every is not None and len(ids) % wrong_every == 0
            tokens.append((text[column] + is_wrong) % logits.shape[-1])
        draft.add(torch.stack(tokens)[:, None], torch.ones(len(tokens), 1))

    with mock.patch.object(drafting, "draw", draw):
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
    return guesses[len(ids) - start][2]


def assert_fresh(pair, guesses):
    """Each of `guesses` is what the head gives for that row alone, after one pass over its text."""
    assert guesses
    for ids, start, logits in guesses:
        torch.testing.assert_close(logits, fresh_guess(pair, ids[0], start), **CLOSE)


CLOSE = dict(atol=2e-3, rtol=2e-3)
