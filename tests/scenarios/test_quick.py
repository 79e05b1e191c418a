from collections import Counter

import pytest

from .drawing import draw
from .playing import play

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("first", range(0, 80, 20))
def test_random_mixes_of_features_go_as_in_plain_generate(first, survived):
    """`python -m tests.scenarios SEED` plays one alone. Each scenario judges its own swallowed errors."""
    counts = sum((play(draw(seed)) for seed in range(first, first + 20)), Counter())
    assert counts["kept draft tokens"] >= 5 and counts["calls"] >= 20
