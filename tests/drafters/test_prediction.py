import pytest
import torch

import hf_specsample
from hf_specsample.drafters.prediction import Alignment, repeated
from hf_specsample.engine.planning.tuned import LONGEST

from .. import families, toys
from ..clocks import priced
from ..oracle import COUPLED, GREEDY, SAMPLED, assert_same, both_modes, plain

LINES = [[7, 7, 100 + line, 8, 200 + line, 9] for line in range(20)]  # alike, as those of code are
FILE = [token for line in LINES for token in line]
ALONE = dict(COUPLED, draft_length=16)


@pytest.mark.parametrize(
    ("reply", "place"),
    [
        ([], 0),
        (FILE[:40], 40),
        ([1, 2, 3, *FILE[:3]], 3),
        ([*FILE[:40], 1], 41),
        ([*FILE[:36], 1, 2, 3, 4, 5, 6, 1, 2, 7, 7], 38),
        ([*FILE[:36], *FILE[90:93]], 93),
        ([*FILE[60:90], *FILE[:5]], 5),
        ([*FILE, 1], 120),
    ],
    ids=["start", "followed", "preamble", "replaced", "inserted", "deleted", "moved", "past the end"],
)
def test_it_finds_its_place(reply, place):
    assert Alignment(FILE).after(reply).place == place


def test_of_equal_passages_it_stays_in_the_one_that_it_has_reached():
    thrice = [*range(30)] * 3
    assert Alignment(thrice).after([*thrice[:40], 99, *thrice[41:55]]).place == 55


def test_the_tokens_that_a_reply_repeats_are_counted_once():
    assert repeated(FILE, FILE) == repeated(FILE, FILE * 2) == len(FILE)
    assert repeated(FILE, [*FILE[:38], 1, 2, *FILE[39:]]) == len(FILE) - 1
    assert repeated(FILE, FILE[:1]) == 1
    assert repeated(FILE, [1, 7, 2, 8, 3]) == 0


def replies(target, **call):
    return plain(target, **call)[:, call["input_ids"].shape[1] :]


@both_modes
@pytest.mark.parametrize("lengths", [(7,), (7, 3)], ids=["single", "batch"])
def test_each_row_follows_its_own_through_an_edit(runner, sizes, lengths, mode):
    target, call = toys.causal_lm(**sizes), dict(toys.prompts(*lengths), **mode, max_new_tokens=60)
    predicted = [[*text[:20], 3, 4, 5, *text[25 + row :]] for row, text in enumerate(replies(target, **call).tolist())]
    stats = assert_same(target, None, config=ALONE, only_ours=dict(predicted_ids=predicted), seeds=[0], **call)
    assert stats.rounds <= 16 and stats.drafters == {"the prediction": stats.accepted}


@pytest.mark.parametrize("source", ["prediction", "prompt"])
def test_the_default_call_copies_in_the_longest_runs(source):
    target, call = toys.causal_lm(), dict(toys.prompts(), **GREEDY, max_new_tokens=200)
    if source == "prompt":  # a toy cannot copy, but it can be made to go round
        call["prefix_allowed_tokens_fn"] = lambda _, ids: [3 + len(ids) % 7]
    ours = dict(predicted_ids=replies(target, **call)) if source == "prediction" else dict(speculative_config={})
    with priced():
        assert torch.equal(hf_specsample.generate(target, **call, **ours), plain(target, **call))
    stats = hf_specsample.last_stats(target)
    assert len(stats.accepted_by_position) == LONGEST and stats.rounds < (12 if source == "prediction" else 24)


def test_a_draft_model_takes_over_where_the_prediction_ends():
    (target, draft), call = toys.pair(noise=0), dict(toys.prompts(), **SAMPLED, max_new_tokens=40)
    ours = dict(predicted_ids=replies(target, **call)[0, :20].tolist())
    drafters = assert_same(target, draft, only_ours=ours, seeds=[0], **call).drafters
    assert min(drafters["the prediction"], drafters["the draft"]) >= 12


def test_samples_of_a_prompt_share_its_prediction():
    target, call = toys.causal_lm(), dict(toys.prompts(7, 5), do_sample=True, top_k=1)
    ours = dict(predicted_ids=replies(target, **call))
    assert assert_same(target, None, config=ALONE, only_ours=ours, num_return_sequences=2, **call).rounds <= 3


def test_an_encoder_decoder_takes_one():
    target, call = families.t5(), dict(toys.prompts(), **SAMPLED)
    ours = dict(predicted_ids=plain(target, **call)[:, 1:])
    assert assert_same(target, None, config=ALONE, only_ours=ours, seeds=[0], **call).rounds <= 3


def test_generate_batch_takes_one_for_each_prompt(runner, sizes):
    target, prompts = toys.causal_lm(**sizes), [[5, 6, 7], [8, 9, 10, 11], [12]]
    call = dict(GREEDY, max_new_tokens=30, progress_bar=False, speculative_config=ALONE, max_batch_size=1)
    expected = [replies(target, input_ids=torch.tensor([ids]), max_new_tokens=30)[0].tolist() for ids in prompts]
    results = hf_specsample.generate_batch(target, prompts, predicted_ids=[expected[0], None, expected[2]], **call)
    assert [result.generated_tokens for result in results.values()] == expected
    assert hf_specsample.last_stats(target).drafters == {"the prediction": 2 * 27}


@pytest.mark.parametrize(
    ("given", "error"),
    [
        ("text", TypeError),
        (["text"], TypeError),
        (5, TypeError),
        (torch.ones(1, 3), TypeError),
        (torch.ones(1, 1, 3, dtype=int), TypeError),
        ([[3, -100]], ValueError),
        ([[toys.VOCAB]], ValueError),
        ([[3], [4]], ValueError),
    ],
)
def test_a_bad_one_is_refused_by_name(given, error):
    target = toys.causal_lm()
    with pytest.raises(error, match="predicted_ids"):
        hf_specsample.generate(target, **toys.prompts(), max_new_tokens=3, predicted_ids=given)
    with pytest.raises(error, match="predicted_ids"):
        hf_specsample.generate_batch(target, [[3]], max_new_tokens=3, predicted_ids=given)


@pytest.mark.filterwarnings("ignore:hf_specsample is not speculating")
@pytest.mark.parametrize(("given", "call"), [(None, {}), ([], {}), ([[3, 4]], dict(num_beams=2))])
def test_one_that_cannot_be_used_does_not_reach_stock_generate(given, call):
    target, call = toys.causal_lm(), dict(toys.prompts(), max_new_tokens=5, **call)
    assert torch.equal(hf_specsample.generate(target, predicted_ids=given, **call), plain(target, **call))
