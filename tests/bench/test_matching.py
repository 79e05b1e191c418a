"""Comparing each mode's text with plain `generate`'s."""

import pytest
import torch

from hf_specsample.bench import matching, table
from hf_specsample.bench.modes import Guesser, Mode, plan
from hf_specsample.bench.report import build_report
from hf_specsample.bench.runner import Benchmark
from hf_specsample.bench.workload import Batch
from tests import toys


def report_for(target, modes, repeats=1, **settings):
    benchmark = Benchmark(target, modes, [Batch("only", toys.prompts())], dict(max_new_tokens=10, **settings), seed=3)
    return build_report(benchmark.run(repeats), {})


def test_a_first_difference_is_reported_once_with_its_logit_gap():
    target = toys.causal_lm()
    plain = target.generate(**toys.prompts(), max_new_tokens=10, output_logits=True, return_dict_in_generate=True)
    text = plain.sequences[0, 7:].tolist()
    position = next(place for place in range(2, 10) if text[place] not in text[:place])
    best = plain.logits[position][0].topk(2)
    wrong = Mode("lookup", arguments={"speculative_config": {}, "suppress_tokens": [text[position]]})

    report = report_for(target, [*plan([], ["plain"], [], do_sample=False), wrong], repeats=2)

    assert [row["matches_plain"] for row in report["modes"]] == [None, True, False]
    (entry,) = report["modes"][2]["differences"]
    assert (entry["position"], [entry["expected"], entry["actual"]]) == (position, best.indices.tolist())
    assert entry["logit_gap"] == pytest.approx(float(best.values[0] - best.values[1]))
    assert f"first differs from plain at token {position + 1} (logit gap" in table.render(report)


def test_sampled_text_is_compared_only_where_the_seed_fixes_it():
    target, draft = toys.pair()
    modes = plan([Guesser("d", {"assistant_model": draft})], ["plain", "assisted", "auto"], [2], do_sample=True)
    matches = {row["kind"]: row["matches_plain"] for row in report_for(target, modes, do_sample=True)["modes"]}
    assert matches == dict(plain=None, off=None, assisted=None, auto=True, fixed=None)


def test_the_gap_under_sampling_is_in_the_scores_that_chose_the_tokens():
    target, arguments = toys.causal_lm(), toys.prompts(7, 4) | dict(max_new_tokens=9, do_sample=True, top_k=20)
    torch.manual_seed(5)
    sampled = target.generate(**arguments)[:, 7:]
    scores = matching.deciding_scores(target, arguments, seed=5, count=6)
    assert torch.equal(torch.stack(scores, 1).argmax(-1), sampled[:, :6])
    ruled_out = matching.Difference(0, 0, int(sampled[0, 0]), int(scores[0][0].argmin()))
    assert matching.logit_gap(scores, ruled_out) is None


def test_the_earliest_difference_in_any_row_is_found_and_a_shorter_text_is_one():
    assert matching.first_difference([[1, 2, 3], [4, 5]], [[1, 2, 9], [4]]) == matching.Difference(1, 1, 5, None)
