"""What is timed, in which order, and what the report makes of it."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import hf_specsample
from hf_specsample.distill.timing import race
from hf_specsample.memory import memory_of
from hf_specsample.tools.bench import plot, runner, table
from hf_specsample.tools.bench.modes import Mode, plan, tuned
from hf_specsample.tools.bench.report import build_report
from hf_specsample.tools.bench.runner import Benchmark, Results
from hf_specsample.tools.bench.timing import Run, Trial, take_turns, time_call
from hf_specsample.tools.bench.workload import Batch
from tests import toys
from tests.clocks import priced

from .clock import FakeClock, trusting

GREEDY = dict(max_new_tokens=13, do_sample=False)
PLAIN, OFF = plan([], ["plain"], [], do_sample=False)


def modes_for(draft, kinds, lengths):
    return plan([tuned("small", {"assistant_model": draft})], kinds, lengths, do_sample=False)


def measure(target, modes, repeats=1, inputs=None):
    return Benchmark(target, modes, [Batch("only", inputs or toys.prompts())], GREEDY).run(repeats)


def rows(report):
    return {row["name"]: row for row in report["modes"]}


def run_of(mode, seconds, rounds=None, drafts=None):
    """100 tokens after the first. By default a draft makes four a round, and lookup two."""
    is_lookup = "lookup" in (mode.kind, mode.draft)
    rounds = rounds or (50 if is_lookup else 25 if mode.draft else 100)
    stats = hf_specsample.SpeculativeStats(drafted=100 - rounds)
    drafts = rounds * bool(mode.draft and not is_lookup) if drafts is None else drafts
    return Run([[5] * 101], 1.0, seconds, 100, rounds + 1, stats, drafts)


def report_of(repeats):
    """From each mode's decoding time in each repeat, or the arguments of `run_of`."""
    results = Results(list(repeats), [Batch("only", {})])
    for repeat, figures in enumerate(zip(*repeats.values(), strict=True)):
        runs = [run_of(mode, *np.atleast_1d(own).tolist()) for mode, own in zip(repeats, figures, strict=True)]
        results.trials.append(Trial(repeat, 0, dict(zip(repeats, runs, strict=True))))
    return build_report(results, {"target": "large"})


def ours(kind, draft=None, length=None):
    return Mode(kind, draft, length, OFF.arguments)


def test_the_figures_follow_from_the_cost_of_each_pass(monkeypatch):
    target, draft = toys.pair(noise=0)
    clock = FakeClock(monkeypatch)
    clock.charge(target, lambda tokens: 50 if tokens == 7 else 1)  # 7 is the prompt
    clock.charge(draft, 0.25)
    report = build_report(measure(target, trusting(modes_for(draft, ["plain"], [3]))), {})
    plain, off, fixed = report["modes"]
    assert (plain["first_token_seconds"], plain["tokens_per_second"]) == pytest.approx((50, 1))
    assert report["kernel_gain"] == pytest.approx(1)
    # After the prompt's round, three rounds of four tokens; each costs a target pass and three or four draft steps.
    assert 1.75 <= fixed["round_seconds"] <= 2
    assert fixed["tokens_per_second"] == pytest.approx(4 / fixed["round_seconds"])
    assert (fixed["acceptance_rate"], fixed["tokens_per_round"]) == (1, 13 / 4)
    assert (off["acceptance_rate"], off["tokens_per_round"]) == (None, 1)


def test_the_expected_time_leaves_out_one_off_costs(monkeypatch):
    target, clock, announced = toys.causal_lm(), FakeClock(monkeypatch), []
    costs = iter([0] * 13 + [500])  # after plain's warm-up, as compiling the kernels would
    clock.charge(target, lambda tokens: tokens + next(costs, 0))
    batches = [Batch("short", toys.prompts(20)), Batch("long", toys.prompts(60))]
    benchmark = Benchmark(target, trusting([PLAIN, OFF]), batches, GREEDY)
    benchmark.run(2, announce=lambda seconds: announced.append((clock.now, seconds)))
    ((began, expected),) = announced
    assert began > 500 and expected == pytest.approx(clock.now - began, rel=0.05)


def test_a_report_of_the_first_release_still_reads_and_keeps_its_fields():
    released = json.loads(Path(__file__).with_name("report_0.1.0.json").read_text())
    assert "(logit gap" in table.render(released) and plot.draw(released).axes[0].lines
    target, draft = toys.pair()
    current = build_report(measure(target, modes_for(draft, ["plain"], [2])), {})
    assert current["version"] == released["version"] and current.keys() >= released.keys()
    assert all(current[part][0].keys() >= released[part][0].keys() for part in ("modes", "drafts", "runs"))


def test_the_tokens_of_stock_assisteds_first_round_go_with_the_prompt():
    target, draft = toys.pair(noise=0)
    draft.generation_config.update(
        num_assistant_tokens=3, num_assistant_tokens_schedule="constant", assistant_confidence_threshold=0
    )
    mode = Mode("assisted", arguments={"assistant_model": draft})
    run = time_call(target, mode, toys.prompts() | GREEDY | {"max_new_tokens": 12}, seed=0)
    assert (run.decode_tokens, run.rounds) == (8, 3)


def test_padding_after_a_finished_row_is_not_counted():
    target, inputs = toys.causal_lm(), toys.prompts(7, 5) | GREEDY
    whole = time_call(target, PLAIN, inputs, seed=0).tokens
    end = next(token for token in whole[0][1:-1] if token not in whole[1])
    target.generation_config.eos_token_id = [end]
    for mode in (PLAIN, OFF):
        assert time_call(target, mode, inputs, seed=0).decode_tokens == whole[0].index(end) + 12


def test_stock_modes_are_stock_on_an_enabled_target():
    target, draft = toys.pair()
    stock = [mode for mode in modes_for(draft, ["plain", "assisted"], []) if mode.stock]
    results = measure(hf_specsample.enable(target), stock)
    assert len(results.trials[0][2]) == 2
    assert hf_specsample.last_stats(target) is None


def test_stock_sampling_across_tokenizers_gets_its_own_copy_of_the_draft():
    draft = tuned("other", dict(assistant_model=toys.causal_lm(), assistant_tokenizer=toys.tokenizer()))
    _, assisted, auto = plan([draft], ["assisted", "auto"], [], do_sample=True)
    assert assisted.arguments["assistant_model"] is not auto.arguments["assistant_model"]


def test_a_failure_in_stock_early_exit_leaves_the_target_whole():
    target = toys.causal_lm()

    def fail_when_shortened(module, args):
        if target.config.num_hidden_layers == 1:
            raise RuntimeError("no early exit here")

    target.register_forward_pre_hook(fail_when_shortened)
    results = measure(target, trusting([Mode("assisted", arguments={"assistant_early_exit": 1}), OFF]))
    assert results.modes == [OFF]
    assert "no early exit here" in results.notes[0]
    assert target.config.num_hidden_layers == 2


def test_the_warm_up_pays_for_the_self_check_of_a_padded_batch():
    (target, draft), counts = toys.pair(), []
    benchmark = Benchmark(target, modes_for(draft, [], [2]), [Batch("only", toys.prompts(30, 20))], GREEDY)
    benchmark.run(1, announce=lambda _: counts.append(len(memory_of(target).findings)))
    assert counts == [1] == [len(memory_of(target).findings)]


def test_modes_take_turns_in_rotating_order_after_a_warm_up(monkeypatch):
    order = []

    def note(target, mode, arguments, seed):
        order.append(mode.name)
        return Run([[1, 2]], 1, 1, 1, 2, None)

    monkeypatch.setattr(runner, "time_call", note)
    results = measure(toys.causal_lm(), [PLAIN, OFF], repeats=2)
    assert order == ["plain", "off", "plain", "off", "off", "plain"]
    assert len(results.trials) == 2


def test_a_fallback_is_reported():
    target, draft = toys.pair()
    draft.lm_head.weight.data.fill_(torch.nan)
    with pytest.warns(UserWarning):
        report = build_report(measure(target, modes_for(draft, [], [2])), {})
    assert "K=2 (small) fell back: the draft's logits held NaN" in table.render(report)


def test_speed_is_the_median_and_spread_is_the_range():
    row = rows(report_of({OFF: [10, 4, 5]}))["off"]
    assert (row["tokens_per_second"], row["spread"]) == pytest.approx((20, (25 - 10) / 20))


def test_a_batch_that_one_mode_could_not_time_is_left_out_for_all():
    slow, fast, empty = Run([[1]], 1, 1, 10, 2, None), Run([[1]], 1, 1, 90, 2, None), Run([[1]], 1, 0, 0, 1, None)
    trials = [Trial(0, 0, {PLAIN: slow, OFF: slow}), Trial(0, 1, {PLAIN: empty, OFF: fast})]
    batches = [Batch("long", {}), Batch("short", {})]
    report = build_report(Results([PLAIN, OFF], batches, trials), {})
    assert report["kernel_gain"] == pytest.approx(1)
    assert "'short' is left out" in report["notes"][0]
    with pytest.raises(ValueError, match="no decoding to time"):
        build_report(Results([PLAIN, OFF], batches, trials[1:]), {})


def test_the_two_gains_are_kept_apart_and_the_lengths_are_found():
    sweep = {ours("fixed", "d", length): [time] for length, time in {1: 5, 2: 4, 4: 5.9, 8: 7}.items()}
    report = report_of({PLAIN: [12], OFF: [6], **sweep})
    (draft,) = report["drafts"]
    assert (draft["best_length"], draft["break_even_length"]) == (2, 4)
    assert draft["verdict"] == "d is worth it: speculation 1.50x at K=2, kernels 2.00x, together 3.00x plain generate."
    speed, _, duration = plot.draw(report).axes
    assert list(speed.lines[0].get_xdata()) == [0, 1, 2, 4, 8]
    assert list(speed.lines[0].get_ydata()) == pytest.approx([1, 6 / 5, 6 / 4, 6 / 5.9, 6 / 7])
    assert list(duration.lines[0].get_ydata()) == pytest.approx([60, 200, 160, 236, 280])


@pytest.mark.parametrize(
    ("seconds", "verdict"),
    [
        ({PLAIN: [30], OFF: [10], ours("auto", "d"): [11]}, "d is not worth it"),
        ({PLAIN: [4], OFF: [10], ours("auto", "d"): [5]}, "d is not worth it"),
        ({OFF: [10, 10], ours("auto", "d"): [9.8, 9.8]}, "within the noise"),
        ({OFF: [10], ours("auto", "d"): [9]}, "within the noise"),
        ({OFF: [10, 7, 14], ours("auto", "d"): [8, 8, 8]}, "within the noise"),
        ({OFF: [10], ours("lookup"): [5], ours("auto", "d"): [5]}, "not clearly better than lookup alone"),
        ({OFF: [10], ours("auto", "lookup"): [5], ours("auto", "d"): [5]}, "not clearly better than lookup alone"),
    ],
    ids=[
        "kernels alone",
        "slower than plain",
        "small gain",
        "one repeat",
        "wide spread",
        "lookup alone",
        "no draft named",
    ],
)
def test_a_draft_gets_no_credit_for(seconds, verdict):
    draft = report_of(seconds)["drafts"][-1]
    assert not draft["worth_it"]
    assert verdict in draft["verdict"]


@pytest.mark.parametrize("rounds", [100, 97], ids=["none accepted", "a few accepted"])
def test_a_speed_up_beyond_the_passes_saved_is_noise(rounds):
    report = report_of({OFF: [18, 18], ours("auto", "d"): [(10, rounds)] * 2})
    (draft,) = report["drafts"]
    assert not draft["worth_it"] and draft["speculation_gain"] == pytest.approx(100 / rounds)
    assert report["winner"]["mode"] == "off"


def test_only_runs_in_which_the_draft_ran_count():
    by_lookup, by_draft = (4, 25, 0), (5, 25, 20)
    (draft,) = report_of({OFF: [10] * 3, ours("auto", "d"): [by_lookup, by_lookup, by_draft]})["drafts"]
    assert "2.00x at a tuned length (in the 1 of 3 runs in which it drafted)" in draft["verdict"]
    (draft,) = report_of({OFF: [10] * 2, ours("auto", "d"): [by_lookup] * 2})["drafts"]
    assert "d never drafted" in draft["verdict"]
    assert (draft["worth_it"], draft["best_mode"], draft["speculation_gain"]) == (False, None, None)


@pytest.mark.parametrize(("prompt", "ran"), [(7, True), (400, False)], ids=["short", "too long to repay"])
def test_lookups_rounds_are_not_counted_as_the_drafts(prompt, ran):
    target, draft = toys.pair(noise=0)
    _, auto = modes_for(draft, ["auto"], [])
    few_tokens = dict(suppress_tokens=list(range(9, toys.VOCAB)), do_sample=True, temperature=3.0, max_new_tokens=12)
    with priced():
        run = time_call(target, auto, toys.prompts(prompt) | few_tokens, seed=0)
    assert run.stats.drafted and bool(run.drafts) == ran


@pytest.mark.parametrize(
    ("seconds", "winner"),
    [
        ({OFF: [10], ours("auto", "a"): [6], ours("auto", "b"): [4]}, "auto (b)"),
        ({OFF: [10], ours("auto", "a"): [5], ours("fixed", "a", 4): [4.8]}, "auto (a)"),
        ({OFF: [10], ours("auto", "a"): [5], ours("fixed", "a", 4): [4]}, "K=4 (a)"),
        ({OFF: [10], ours("lookup"): [6], ours("auto", "a"): [5.9]}, "lookup"),
        ({PLAIN: [20], OFF: [10], ours("lookup"): [9.9], ours("auto", "a"): [11]}, "off"),
        ({PLAIN: [4], OFF: [10], ours("auto", "a"): [5]}, "plain"),
    ],
)
def test_the_winner_is_named(seconds, winner):
    assert f"Winner: {winner}." in table.render(report_of(seconds))


def test_distills_race_keeps_each_drafts_figures_apart():
    target, perfect = toys.pair(noise=0)
    samples = [SimpleNamespace(prompt=[5, 6, 7]), SimpleNamespace(prompt=[8, 9])]
    speeds = race(target, [None, perfect], samples, GREEDY, draft_length=3)
    assert [(speed.tokens, speed.rounds) for speed in speeds] == [(26, 26), (26, 8)]


def test_the_warm_up_is_not_reported_and_each_trial_starts_with_another_way():
    calls = []
    trials = take_turns(lambda *call: calls.append("".join(call)) or len(calls), "ab", "xy", warm_up="w")
    assert list(trials) == [Trial(0, 0, dict(a=3, b=4)), Trial(0, 1, dict(b=5, a=6))]
    assert calls == ["aw", "bw", "ax", "bx", "by", "ay"]
