"""The tuned length on a fake clock, against the best fixed length worked out on paper."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import hf_specsample
from hf_specsample.drafters.base import Drafter
from hf_specsample.drafters.draft import Draft
from hf_specsample.drafters.guarded import Guarded
from hf_specsample.engine.planning.clock import Clock
from hf_specsample.engine.planning.experience import Experience
from hf_specsample.engine.planning.planner import Pricing, bucket_lengths
from hf_specsample.engine.planning.tuned import LONGEST, TunedPlanner
from hf_specsample.engine.rows import Ending, Rows
from hf_specsample.runners.base import Scored
from hf_specsample.runners.texts import no_tokens

from ... import toys
from ...clocks import Time, priced
from ...oracle import GREEDY, assert_same, plain

RIGHT, WRONG = 1, 2


class Scripted(Drafter):
    """`chance(random)` is a token's confidence and its chance of being right."""

    def __init__(self, name, chance, time, step=0.0, at_once=False, seed=0):
        self.name, self.is_free, self.at_once = name, not step, at_once
        self.chance, self.time, self.step, self.random = (
            chance,
            time,
            step,
            np.random.default_rng(seed),
        )

    def propose(self, draft):
        if self.chance is None:
            return self.time.spend(self.step)
        if self.is_free or self.at_once:
            self.add(draft, draft.planned)
        while not self.at_once and draft.wants_more():
            self.add(draft, 1)

    def add(self, draft, count):
        confidence, odds = np.array([self.chance(self.random) for _ in range(count)]).T
        tokens = np.where(self.random.random(count) < odds, RIGHT, WRONG)
        self.time.spend(count * self.step)
        draft.add(torch.from_numpy(tokens)[None], torch.from_numpy(confidence)[None])


class Game:
    """A planner and one row, after the pass over its prompt. The target always writes `RIGHT`."""

    def __init__(self, drafters, time, experience, buckets=(), prompt=2, reading=0.0, ending=Ending()):  # noqa: B008
        stats, guarded = hf_specsample.SpeculativeStats(), [Guarded(one, pytest.fail) for one in drafters]
        clock, self.time = Clock(torch.device("cpu"), time), time
        self.planner = TunedPlanner(guarded, clock, stats, buckets, experience=experience or Experience())
        self.rows = Rows([[RIGHT] * prompt], None, stats, ending=ending, noise=None)
        (self.text,) = self.rows.replies
        self.planner.begin()
        self.score(self.empty(0), prompt, reading)

    @property
    def new_tokens(self):
        return len(self.text.tokens) - self.text.prompt

    def empty(self, room):
        starts, tokens = np.array([len(self.text.tokens)]), no_tokens(1, torch.device("cpu"))
        return Draft([self.text], starts, tokens, vocab=3, wanted=np.ones((1, room), bool), planned=room)

    def draft(self, room=LONGEST):
        return self.planner.draft(self.empty, room, Pricing())

    def score(self, draft, size, seconds):
        self.time.spend(seconds)
        self.text.tokens.extend([RIGHT] * ([*draft.tokens[0].tolist(), WRONG].index(WRONG) + 1))
        self.text.settled = len(self.text.tokens) - 1
        self.planner.observe(draft, Scored(None, size=size))

    def play_round(self, scoring, room=LONGEST):
        draft = self.draft(room)
        self.score(draft, draft.length + 1, scoring(draft.length + 1))
        return draft


def optimum(acceptance, step, scoring):
    """The highest rate of any fixed length: (1 + a + ... + a^K) tokens in K steps and one pass."""
    return max(sum(acceptance**k for k in range(n + 1)) / (n * step + scoring(n + 1)) for n in range(LONGEST + 1))


def simulate(chance, step, scoring, *, experience=None, rounds=1500, copy_chance=None, at_once=False, buckets=()):
    """Tokens a second, and each round's source and length."""
    time, reports = Time(jitter=0.05), []
    drafters = [Scripted("model", chance, time, step, at_once)]
    drafters += [] if copy_chance is None else [Scripted("lookup", lambda _: (0.6, copy_chance), time)]
    game = Game(drafters, time, experience, buckets)
    for _ in range(rounds):
        draft = game.play_round(scoring)
        reports.append(SimpleNamespace(source=draft.drafter, length=draft.length))
    return (game.new_tokens - 1) / time(), reports


def flat(width):
    return 1.0


def sloped(width):
    return 0.8 + 0.2 * width


def steep_after_six(width):
    return 1 + 0.02 * width + 0.25 * max(width - 6, 0)


@pytest.mark.parametrize(
    ("acceptance", "step", "scoring"),
    [
        (0.8, 0.13, flat),
        (0.6, 0.05, steep_after_six),
        (0.9, 0.03, steep_after_six),
        (0.85, 0.005, flat),
        (0.7, 0.05, sloped),
    ],
    ids=["paper", "cpu", "code", "offloaded", "batch"],
)
@pytest.mark.parametrize("at_once", [False, True], ids=["stepping", "at once"])
def test_it_comes_close_to_the_best_fixed_length(acceptance, step, scoring, at_once):
    rate, _ = simulate(lambda _: (0.5, acceptance), step, scoring, at_once=at_once, rounds=700)
    assert rate > 0.94 * optimum(acceptance, step, scoring)


def test_confidence_lets_it_beat_every_fixed_length():
    rate, _ = simulate(lambda random: ((0.95, 0.97), (0.15, 0.2))[int(random.random() < 0.35)], 0.13, flat)
    assert rate > 1.07 * optimum(0.65 * 0.97 + 0.35 * 0.2, 0.13, flat)


@pytest.mark.parametrize(
    ("acceptance", "step", "scoring"),
    [(0.0, 0.1, flat), (0.9, 1.0, flat), (0.8, 0.1, float)],
    ids=["useless draft", "slow draft", "each row costs a pass"],
)
def test_it_stops_drafting_when_that_does_not_pay_but_still_probes(acceptance, step, scoring):
    rate, reports = simulate(lambda _: (0.5, acceptance), step, scoring)
    assert rate > 0.97
    assert any(report.source for report in reports[-700:])


def test_it_stops_asking_a_costly_drafter_that_has_nothing_to_say():
    rate, _ = simulate(None, 0.3, flat, rounds=400)
    assert rate > 0.95


def test_a_compiled_target_gets_few_widths_and_recording_them_is_not_their_price():
    uses, experience = Counter(), Experience()

    def recording(width):
        uses[width] += 1
        return 50.0 if uses[width] <= 2 else 1.0

    options = dict(experience=experience, rounds=60, buckets=bucket_lengths(LONGEST), at_once=True)
    _, reports = simulate(lambda _: (0.5, 0.85), 0.03, recording, **options)
    assert {1, 8} <= set(uses) <= {1, 4, 8, 16, 32}
    assert experience.scoring.seconds(np.arange(1, 9)).max() < 1.2
    assert min(report.length for report in reports[-20:]) >= 7


def test_it_starts_again_when_the_text_gets_easier():
    experience = Experience()
    simulate(lambda _: (0.5, 0.0), 0.1, flat, experience=experience)
    rate, _ = simulate(lambda _: (0.5, 0.9), 0.1, flat, experience=experience, rounds=300)
    assert rate > 0.75 * optimum(0.9, 0.1, flat)


def test_a_known_pair_drafts_from_its_first_round():
    experience = Experience()
    assert simulate(lambda _: (0.5, 0.8), 0.1, flat, experience=experience, rounds=30)[1][0].length == 0
    assert simulate(lambda _: (0.5, 0.8), 0.1, flat, experience=experience, rounds=1)[1][0].length > 1


@pytest.mark.parametrize(("copy_chance", "expected"), [(0.2, "model"), (0.8, "lookup")])
def test_lookup_replaces_the_model_when_it_pays_more(copy_chance, expected):
    _, reports = simulate(lambda _: (0.5, 0.7), 0.1, steep_after_six, copy_chance=copy_chance, rounds=400)
    assert [report.source for report in reports].count(expected) > 300


def test_it_starts_again_when_wide_passes_get_cheaper():
    experience = Experience()
    simulate(lambda _: (0.5, 0.8), 0.1, float, experience=experience, rounds=200)
    simulate(lambda _: (0.5, 0.8), 0.1, flat, experience=experience, rounds=800)
    rate, _ = simulate(lambda _: (0.5, 0.8), 0.1, flat, experience=experience, rounds=300)
    assert rate > 0.85 * optimum(0.8, 0.1, flat)


@pytest.mark.parametrize(
    ("first_confidence", "scoring", "whole"),
    [(0.6, sloped, False), (0.99, sloped, True), (0.6, flat, True)],
    ids=["doubtful", "sure", "doubtful, but width is free"],
)
def test_a_copy_is_tried_in_part_while_a_wide_pass_may_be_wasted(first_confidence, scoring, whole):
    experience = Experience()
    for width in [*range(1, LONGEST + 2)] * 9:
        experience.scoring.observe(width, scoring(width))
    experience.acceptance["lookup"].observe(np.full(500, 0.99), np.full(500, True))
    time, confidence = Time(), iter([first_confidence] + [0.99] * (LONGEST - 1))
    game = Game([Scripted("lookup", lambda _: (next(confidence), 1), time)], time, experience)
    assert game.draft().length in ([LONGEST] if whole else range(8))


@pytest.mark.parametrize(
    ("prompt", "new_tokens", "reads"), [(400, 8, False), (400, 80, True), (6, 8, True)], ids=["long", "repaid", "short"]
)
def test_a_draft_reads_a_long_prompt_only_if_the_tokens_to_come_repay_it(prompt, new_tokens, reads):
    target, draft = toys.pair(noise=0)
    kwargs = dict(config=dict(lookup=False), gains=False, seeds=[0], max_new_tokens=new_tokens, **GREEDY)
    with priced():
        assert bool(assert_same(target, draft, **kwargs, **toys.prompts(prompt)).drafted) == reads


def test_the_default_call_in_bfloat16_drafts_no_further_than_its_end():
    target, draft = (model.bfloat16() for model in toys.pair(noise=0))
    call = dict(input_ids=toys.prompts(7)["input_ids"], assistant_model=draft, **GREEDY, max_new_tokens=40)
    with priced(step=0.001, column=0.001):
        text = hf_specsample.generate(target, **call)
        ended = hf_specsample.generate(target, **call, eos_token_id=text[0, 7 + 3].item())
    assert torch.equal(ended, text[:, : 7 + 4])
    assert 0 < hf_specsample.last_stats(target).drafted <= 3


@pytest.mark.parametrize("lengths", [(7,), (7, 4)], ids=["single", "padded"])
def test_no_draft_goes_past_the_end_of_the_reply(lengths):
    target, draft = toys.pair(noise=0)
    kwargs = dict(toys.prompts(*lengths), **GREEDY, max_new_tokens=40, config=dict(lookup=False), seeds=[0])
    ends = plain(target, **toys.prompts(*lengths), **GREEDY)[:, 7 + 3].tolist()
    with priced(step=0.001, column=0.001):
        assert len(assert_same(target, draft, **kwargs).accepted_by_position) > 8  # long drafts pay
        stats = assert_same(target, draft, **kwargs, eos_token_id=ends)
    assert 0 < stats.drafted <= 3 * len(lengths)
