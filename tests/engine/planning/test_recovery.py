"""No bad measurement shuts a good draft out for good, and finding that out costs a useless one little."""

from dataclasses import dataclass, replace

import pytest

from hf_specsample.engine.planning.experience import Experience
from hf_specsample.engine.planning.tuned import LONGEST
from hf_specsample.engine.rows import Ending

from ...clocks import Time
from .test_tuned import Game, Scripted

DRAFT_SIZE = 0.08  # of the target's
PROMPT_TOKEN = 0.07  # plain passes


@dataclass(frozen=True)
class World:
    """Costs in plain passes, as for SmolLM2's 1.7B and 135M on a CPU."""

    acceptance: float = 0.75
    step: float = 0.06
    reading: float = 1.5 * PROMPT_TOKEN  # for each token of backlog
    plain: float = 1.0
    stall_from: int = LONGEST + 2  # passes of this width and more take ten times as long
    copy_chance: float | None = None  # lookup's
    prompt: int = 250
    tokens: int = 64

    def scoring(self, width):
        seconds = self.plain if width == 1 else 1 + 0.02 * width + 0.08 * max(width - 8, 0)
        return seconds * (10 if width >= self.stall_from else 1)


class Reading(Scripted):
    """It must catch up on the text before it drafts."""

    def __init__(self, world, time, seed):
        super().__init__("model", lambda _: (0.5, world.acceptance), time, world.step, seed=seed)
        self.world, self.read = world, 0

    def backlog(self, texts):
        return DRAFT_SIZE * max(len(texts[0].tokens) - self.read, 0)

    def propose(self, draft):
        self.time.spend(self.backlog(draft.texts) * self.world.reading)
        super().propose(draft)
        self.read = draft.starts[0] + draft.length


def speed(world, experience, calls):
    """Tokens for each plain pass of time, after the prompt."""
    time, seconds = Time(jitter=0.05), 0.0
    for call in range(calls):
        drafters = [Reading(world, time, seed=call)]
        if world.copy_chance is not None:
            drafters.append(Scripted("lookup", lambda _: (0.6, world.copy_chance), time, seed=calls + call))
        ending = Ending(max_length=world.prompt + 1 + world.tokens)  # the first token comes with the prompt
        game = Game(drafters, time, experience, (), world.prompt, 1 + PROMPT_TOKEN * world.prompt, ending)
        began = time()
        while left := ending.max_length - len(game.text.tokens):
            game.play_round(world.scoring, min(LONGEST, left - 1))
        seconds += time() - began
    return calls * world.tokens / seconds


POISONS = {
    "slow steps": dict(step=3.0),
    "a stall in reading": dict(reading=30.0),
    "every pass over a draft slow": dict(stall_from=2),
    "wide passes slow": dict(stall_from=4),
    "plain passes slow": dict(plain=20.0),
    "nothing accepted": dict(acceptance=0.0),
    "a cut prompt and a cold start": dict(prompt=12, tokens=12, acceptance=0.1, step=1.0),
}


@pytest.mark.parametrize("copy_chance", [None, 0.3], ids=["alone", "beside a weak lookup"])
@pytest.mark.parametrize("poison", POISONS)
def test_a_good_draft_recovers_from_bad_first_measurements(poison, copy_chance):
    world, experience = World(copy_chance=copy_chance), Experience()
    unpoisoned = speed(world, Experience(), calls=8)
    speed(replace(world, **POISONS[poison]), experience, calls=2)
    speed(world, experience, calls=12)
    assert unpoisoned > 1.8
    assert speed(world, experience, calls=8) > 0.88 * unpoisoned


@pytest.mark.parametrize(
    "useless",
    [dict(acceptance=0.0), dict(step=1.5), dict(acceptance=0.0, prompt=1500), dict(acceptance=0.0, copy_chance=0.0)],
    ids=["never right", "slow", "long prompts", "lookup too"],
)
def test_a_useless_draft_costs_under_three_percent(useless):
    world, experience = World(**useless), Experience()
    speed(world, experience, calls=2)
    assert 0.97 < speed(world, experience, calls=30) < 1


def test_probes_of_a_useless_draft_take_little_from_a_good_lookup():
    world = World(acceptance=0.0, copy_chance=0.9, tokens=256)
    never_probed = Experience()
    never_probed.credit["model"] = -1e9
    speeds = []
    for experience in (Experience(), never_probed):
        speed(world, experience, calls=2)
        speeds.append(speed(world, experience, calls=20))
    assert speeds[0] > 0.96 * speeds[1] > 3
