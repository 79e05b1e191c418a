"""Which rows get the guesses that a pass has room for."""

import numpy as np

from hf_specsample.drafters.draft_model import DraftModel, DraftOptions
from hf_specsample.drafters.model import ModelDrafter
from hf_specsample.engine.planning import worth
from hf_specsample.runners.texts import Text

from ... import toys

REACHES = np.array([[0.9, 0.8], [0.5, 0.1], [0.7, 0.0]])


def test_the_surest_guesses_go_first():
    options, rows = worth.surest_first(REACHES)
    assert rows.tolist() == [0, 0, 2, 1, 1]
    assert options.tokens[-1].tolist() == [3, 4, 5, 6, 7, 8]
    np.testing.assert_allclose(3 * options.gains[1], [0, 0.9, 0.9, 1.6, 2.1, 2.1])


def test_a_row_that_the_others_wait_for_goes_before_a_surer_one():
    np.testing.assert_allclose(worth.urgency(np.array([30, 30, 30])), 1)
    assert worth.surest_first(REACHES * worth.urgency(np.array([45, 30, 32])))[1].tolist()[:2] == [1, 2]


def test_samples_of_one_prompt_cost_a_draft_one_reading():
    drafter = ModelDrafter(DraftModel(toys.causal_lm(), DraftOptions(depth=2)))
    assert drafter.backlog([Text([5] * 40) for _ in range(8)]) == 40
    assert drafter.backlog([Text([5] * 40), Text([6] * 40)]) == 80
