"""Comparing each mode's text with plain `generate`'s."""

import re

import pytest
import torch

from hf_specsample.tools.bench import matching, table
from hf_specsample.tools.bench.modes import Mode, plan, tuned
from hf_specsample.tools.bench.report import build_report
from hf_specsample.tools.bench.runner import Benchmark
from hf_specsample.tools.bench.workload import Batch
from tests import toys


def report_for(target, modes, repeats=1, **settings):
    benchmark = Benchmark(target, modes, [Batch("only", toys.prompts())], dict(max_new_tokens=10, **settings), seed=3)
    return build_report(benchmark.run(repeats), {})


def test_a_first_difference_is_reported_once_with_its_logit_gap():
    target = toys.causal_lm()
    plain = target.generate(**toys.prompts(), max_new_tokens=10, output_logits=True, return_dict_in_generate=True)
    text = plain.sequences[0, 7:].tolist()
    position = next(index for index in range(2, 10) if text[index] not in text[:index])
    best = plain.logits[position][0].topk(2)
    wrong = Mode("lookup", arguments={"speculative_config": {}, "suppress_tokens": [text[position]]})

    report = report_for(target, [*plan([], ["plain"], [], do_sample=False), wrong], repeats=2)

    assert [row["matches_plain"] for row in report["modes"]] == [None, True, False]
    (entry,) = report["modes"][2]["differences"]
    assert (entry["position"], [entry["expected"], entry["actual"]]) == (position, best.indices.tolist())
    assert entry["logit_gap"] == pytest.approx(float(best.values[0] - best.values[1]))
    assert re.search(rf"at token {position + 1} \(logit gap \S+: not a near tie", table.render(report))


def test_a_flip_that_rounding_explains_is_called_harmless():
    target = toys.causal_lm()
    first = int(target.generate(**toys.prompts(), max_new_tokens=1)[0, -1])
    twin = (first + 1) % toys.VOCAB
    target.lm_head.weight.data[twin] = target.lm_head.weight.data[first] * (1 - 1e-5)
    flipped = Mode("lookup", arguments={"speculative_config": {}, "sequence_bias": {(twin,): 1e-3}})
    report = report_for(target, [*plan([], ["plain"], [], do_sample=False), flipped])
    assert [entry["near_tie"] for entry in report["modes"][2]["differences"]] == [True]
    assert re.search(r"^lookup .* near tie$", table.render(report), re.MULTILINE)
    assert "a harmless near tie" in table.render(report)


@pytest.mark.parametrize(
    ("dtype", "runner_up", "harmless"),
    [("bfloat16", 19.75, True), ("bfloat16", 19.5, False), ("float16", 19.75, False), ("float32", 19.99, False)],
)
def test_how_near_a_tie_must_be_depends_on_the_type(dtype, runner_up, harmless):
    scores = [torch.tensor([[20.0, runner_up, torch.finfo().min]])]
    assert matching.is_near_tie(scores, matching.Difference(0, 0, 0, 1), getattr(torch, dtype)) == harmless


def test_sampled_text_is_compared_only_where_the_seed_fixes_it():
    target, draft = toys.pair()
    modes = plan([tuned("d", {"assistant_model": draft})], ["plain", "assisted", "auto"], [2], do_sample=True)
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
