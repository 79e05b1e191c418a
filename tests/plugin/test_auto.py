"""`enable(model)` with nothing more."""

import pytest
import torch

import hf_specsample
from hf_specsample import enable, last_stats, load_pair
from hf_specsample.drafters import offered_copy, own_copy
from hf_specsample.drafters.copy_obstacles import NAME, is_made
from hf_specsample.engine.drafting import make_copy_now
from hf_specsample.engine.request import Request
from hf_specsample.memory import memory_of

from .. import toys
from ..clocks import priced
from ..oracle import GREEDY, SAMPLED, plain

pytest.importorskip("numba")
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def target():
    return toys.causal_lm(**toys.WIDE)


def write(target, tokens, **call):
    """The stats of a call that must have plain `generate`'s text."""
    call = dict(toys.prompts(), **SAMPLED, max_new_tokens=tokens) | call
    expected = plain(enable(target, None), **call)
    with priced(copy=0.2):
        assert torch.equal(plain(enable(target), **call), expected)
    assert last_stats(target).fallback is None
    return last_stats(target)


def test_a_short_first_call_does_not_wait_for_the_copy(target):
    stats = write(target, 40)
    assert not is_made(target) and "repay" in stats.unused[NAME] and stats.unused[NAME] in str(stats)


def test_nor_does_one_that_might_have_been_long(target):
    end = plain(target, **toys.prompts(), **SAMPLED)[0, -1].item()
    assert write(target, 400, eos_token_id=end).new_tokens <= 20 and not is_made(target)


def test_a_long_first_call_makes_it_at_once(target):
    stats = write(target, 200)
    assert is_made(target) and stats.tokens_per_round > 2 and NAME not in stats.unused


def test_short_calls_add_up_to_it(target):
    made = [write(target, 30) and is_made(target) for _ in range(5)]
    assert made[:2] == [False, False] and made[-1]
    assert write(target, 30).tokens_per_round > 2


def test_the_gain_of_a_named_draft_does_not_pay_for_it(target):
    draft, call = toys.perturbed(target, 0.03), dict(toys.prompts(), **SAMPLED)
    with priced(copy=0.2):
        for tokens in (8, 100):
            plain(enable(target, draft), **call, max_new_tokens=tokens)
    assert last_stats(target).tokens_per_round > 1.5 and not is_made(target)


def test_it_is_not_made_again_for_each_step_of_training(target):
    write(target, 200)
    for _ in range(5):
        with torch.no_grad():
            for weight in target.parameters():
                weight.mul_(1.001)
        assert "repay" in write(target, 30).unused[NAME]
    assert [NAME in write(target, 30).unused for _ in range(5)][-1] is False


def test_it_takes_only_memory_that_is_spare(target, monkeypatch):
    monkeypatch.setattr(offered_copy, "free_bytes", lambda _: 10**6)
    assert "memory" in write(target, 200).unused[NAME] and not is_made(target)


def test_a_copy_on_another_device_does_not_excuse_it_from_that(target, monkeypatch):
    own_copy.made_copy(target)
    copies = memory_of(target).copies
    copies[4] = elsewhere = copies[4]._replace(device=torch.device("meta"), marks=[])
    monkeypatch.setattr(offered_copy, "spare_bytes", lambda _: 1000)
    assert "memory" in write(target, 200).unused[NAME] and copies[4] is elsewhere


@pytest.mark.parametrize("readings", [0, 8], ids=["before the prompt", "in the reply"])
def test_it_is_freed_when_memory_runs_short(target, readings, monkeypatch):
    own_copy.made_copy(target)
    free = iter([10**12] * readings)
    monkeypatch.setattr(offered_copy, "free_bytes", lambda _: next(free, 1000))
    stats = write(target, 120)
    assert "was freed" in stats.unused[NAME] and not is_made(target)
    assert bool(stats.drafters.keys() - {"prompt lookup"}) == bool(readings)


def test_a_copy_that_cannot_be_made_is_left_out_in_silence(target, monkeypatch, survived):
    def too_large(_):
        raise MemoryError

    monkeypatch.setattr(own_copy, "made_copy", too_large)
    assert write(target, 200).unused[NAME] == "the 4-bit copy ran out of memory"


@pytest.mark.parametrize(("call", "reason"), [(dict(use_cache=False), "use_cache"), (dict(), "float64")])
def test_so_is_one_that_cannot_run_and_lookup_drafts_at_a_fixed_length(target, call, reason):
    call |= dict(toys.prompts(), **GREEDY, suppress_tokens=list(range(4, toys.VOCAB)))
    expected = plain(target if reason == "use_cache" else target.double(), **call)
    assert torch.equal(plain(enable(target, draft_length=3), **call), expected)
    stats = last_stats(target)
    assert (
        stats.fallback is None and reason in stats.unused[NAME] and stats.drafters == {"prompt lookup": stats.accepted}
    )


def test_a_call_that_asks_for_lookup_gets_no_other_drafter(target):
    plain(enable(target), **toys.prompts(), prompt_lookup_num_tokens=3)
    assert not is_made(target) and NAME not in last_stats(target).unused


@pytest.mark.parametrize(("options", "is_expected"), [({}, True), (dict(draft_length=0), False)])
def test_a_server_has_it_made_at_the_start(options, is_expected):
    target = toys.causal_lm(**toys.FUSED)
    make_copy_now(Request(target, hf_specsample.SpeculativeConfig(draft="auto", **options)))
    assert is_made(target) == is_expected


@pytest.mark.parametrize(("spare", "has_room"), [(0.1, False), (1.0, True)])
def test_it_stays_within_max_memory(target, tmp_path, spare, has_room):
    target.save_pretrained(tmp_path)
    toys.tokenizer().save_pretrained(tmp_path)
    limit = int((1 + spare) * sum(weight.nbytes for weight in target.parameters()))
    loaded, _, _ = load_pair(tmp_path, "auto", max_memory={"cpu": limit}, cache_tokens=0)
    stats = write(loaded, 200)
    assert is_made(loaded) == has_room and ("max_memory" in stats.unused.get(NAME, "")) != has_room


def test_the_printed_stats_say_what_ran_and_what_did_not(target):
    enable(target, draft_length=4).generate(**toys.prompts(), max_new_tokens=20)
    stats = last_stats(target)
    assert "on the cpu runner" in str(stats) and f"{stats.accepted} from the 4-bit copy" in str(stats)
    enable(target, draft_length=0, fast_kernels=False).generate(**toys.prompts(), max_new_tokens=5)
    line = str(last_stats(target))
    assert "0%" not in line and "nothing drafted" in line
    assert "draft_length is 0" in line and "not cpu: fast_kernels is False" in line
