"""PEFT adapters that come and go, differ by row, or start in the middle of the text."""

import peft
import pytest

from .. import families, toys
from ..clocks import priced
from ..oracle import COUPLED, GREEDY, SAMPLED, TRUSTING, assert_same, plain

PROMPT = toys.prompts(8)
CALL = dict(seeds=[0], max_new_tokens=14, **PROMPT, **SAMPLED)
ACTIVATED = "(?i)activated LoRA"


def activated(**settings):
    """It acts from the prompt's last three tokens on."""
    invocation = PROMPT["input_ids"][0, -3:].tolist()
    return families.lora(task_type="CAUSAL_LM", alora_invocation_tokens=invocation, **settings)


@pytest.mark.parametrize("config", [COUPLED, None], ids=["fixed", "tuned"])
@pytest.mark.parametrize("rows", [1, 2])
def test_an_activated_lora_decodes_plainly(rows, config):
    base, draft = toys.pair(noise=0)
    target = families.adapted(base, activated())
    call = CALL | {name: value.repeat(rows, 1) for name, value in PROMPT.items()}
    with priced():
        assert_same(target, draft, config=config, fallback=ACTIVATED, **call)
    assert plain(target, **PROMPT).tolist() != plain(base, **PROMPT).tolist()


def test_speculation_follows_the_adapters_of_a_used_model():
    base, draft = toys.pair(noise=0)
    assert_same(base, draft, **CALL)
    target = toys.seeded(lambda: peft.get_peft_model(base, families.lora(task_type="CAUSAL_LM")))
    assert_same(target, draft, **CALL)
    toys.seeded(lambda: (target.add_adapter("late", activated()), target)[1])
    target.set_adapter("late")
    assert_same(target, draft, fallback=ACTIVATED, **CALL)
    target.set_adapter("default")
    target.delete_adapter("late")
    assert_same(target, draft, **CALL)
    assert assert_same(target.unload(), draft, **CALL).acceptance_rate == 1


@pytest.mark.parametrize("names", [["other"], ["default", "other"], ["__base__", "other", "default"]], ids=len)
def test_each_row_may_have_an_adapter_of_its_own(names):
    base, draft = toys.pair(noise=0)
    target = families.adapted(base)
    toys.seeded(lambda: (target.add_adapter("other", families.lora(3)), target)[1])
    inputs = toys.prompts(*(7, 3, 5)[: len(names)])
    assert assert_same(target, draft, gains=False, adapter_names=names, **inputs, **GREEDY).accepted
    assert plain(target, adapter_names=names, **inputs).tolist() != plain(target, **inputs).tolist()


def test_a_verdict_on_one_rows_adapter_does_not_cover_another():
    base, draft = toys.pair(noise=0)
    target = families.adapted(base)
    toys.seeded(lambda: (target.add_adapter("other", families.lora(3)), target)[1])
    projection = target.get_base_model().model.layers[1].mlp.down_proj
    projection.lora_B["other"].register_forward_hook(lambda _, __, states: states + 9 * states.mean(1, keepdim=True))
    call = CALL | toys.prompts(7, 7, 7) | dict(config=TRUSTING)
    assert_same(target, draft, gains=False, adapter_names=["default", "__base__", "default"], **call)
    assert_same(target, draft, fallback="the target", adapter_names=["default", "__base__", "other"], **call)
