import pytest

from hf_specsample.distill.evaluation import Totals
from hf_specsample.distill.report import figures, verdict
from hf_specsample.distill.timing import Speed


def report(gains, seconds=(), rounds=(100, 50, 40)):
    before, after = ([Totals(10, 10 * (0.5 + share * gain), 0) for gain in gains] for share in (0, 1))
    speeds = [Speed(100, *run) for run in zip(rounds, seconds, strict=False)]
    return verdict(before, after) + figures(dict(before=before, after=after), speeds, 2, 3)


@pytest.mark.parametrize("gains", [[-0.1, -0.1], [0.004, 0.004], [0.4, -0.2, 0.1], [0.3]])
def test_a_loss_a_trifle_or_noise_is_no_gain(gains):
    assert "Result: no gain" in report(gains)


def test_a_gain_is_given_with_its_error():
    assert "Result: overlap gained +0.150 (standard error 0.050)" in report([0.1, 0.2])


def test_speed_is_judged_against_the_old_draft_and_against_none():
    assert report([0.2, 0.2], [3, 4, 2]).endswith("2.00 times the old draft's, 1.50 times that of no draft.")
    assert "does not pay" in report([0.2, 0.2], [1, 4, 2])
    assert "old draft's (no gain)" in report([0.2, 0.2], [3, 2, 2])
    assert "old draft's (no gain)" in report([0.2, 0.2], [3, 4, 2], rounds=(100, 50, 50))
