"""The tuned length on a fake clock, against the best fixed length worked out on paper."""

import numpy as np
import pytest

from hf_specsample.drafters.controller import LONGEST, Experience, Report, TunedLength


def optimum(acceptance, step, scoring):
    """The highest rate of any fixed length: (1 + a + ... + a^K) tokens in K steps and one pass."""
    return max(sum(acceptance**k for k in range(n + 1)) / (n * step + scoring(n + 1)) for n in range(LONGEST + 1))


def simulate(chance, step, scoring, *, experience=None, rounds=1500, copy_chance=None):
    """Tokens a second and the rounds' reports. `chance(random)` is a token's confidence and chance of acceptance."""
    random, reports = np.random.default_rng(0), []
    controller = TunedLength(experience or Experience(), rows_keep_tokens=True)
    for _ in range(rounds):
        copy = None if copy_chance is None else np.full((1, LONGEST), 0.6)
        source, drafts = controller.choose([0], LONGEST, True, copy), []
        while source and len(drafts) < LONGEST:
            drafts.append(chance(random) if source == "model" else (0.6, copy_chance))
            if not controller.wants_more(np.array(drafts[-1][:1])):
                break
        length = controller.worth_scoring() if source else 0
        outcomes = [random.random() < odds for _, odds in drafts]
        kept = [*outcomes[:length], False].index(False)
        if seen := min(kept + 1, len(drafts)):
            controller.learn(source, np.array(drafts)[:seen, 0], np.array(outcomes[:seen]))
        steps = [step * random.lognormal(0, 0.05) * (source == "model") for _ in drafts]
        reports.append(Report(source, length, kept + 1, steps, scoring(length + 1) * random.lognormal(0, 0.05)))
        controller.finish(reports[-1])
    return sum(r.committed for r in reports) / sum(r.scoring + sum(r.steps) for r in reports), reports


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
def test_it_comes_close_to_the_best_fixed_length(acceptance, step, scoring):
    rate, _ = simulate(lambda _: (0.5, acceptance), step, scoring)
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
def test_lookup_takes_the_models_place_when_it_pays_more(copy_chance, expected):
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
    experience = Experience(rounds=1)
    for width in [*range(1, LONGEST + 2)] * 10:
        experience.scoring.observe(width, scoring(width))
    experience.acceptance["lookup"].observe(np.full(500, 0.99), np.full(500, True))
    copy = np.array([[first_confidence] + [0.99] * (LONGEST - 1)])
    controller = TunedLength(experience, rows_keep_tokens=True)
    assert controller.choose([0], LONGEST, False, copy) == "lookup"
    for confidence in copy.T:
        if not controller.wants_more(confidence):
            break
    assert controller.worth_scoring() in ([LONGEST] if whole else range(8))
