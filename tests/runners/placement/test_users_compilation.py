"""Models that the user has compiled."""

import pytest
import torch

from tests import toys
from tests.oracle import GREEDY, assert_same, plain, rewinds_every_cache, speculative

CALL = dict(max_new_tokens=12, **toys.prompts(), **GREEDY)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@rewinds_every_cache
def test_a_whole_graph_for_a_static_cache_and_a_check_that_compiles_nothing():
    (target, draft), runs = toys.pair(num_hidden_layers=1), []
    expected = plain(target, **CALL)

    def backend(graph, inputs):
        def run(*args):
            runs.append(None)
            return graph(*args)

        return run

    target.forward = torch.compile(target.forward, backend=backend, fullgraph=True)
    actual = speculative(target, draft, cache_implementation="static", return_dict_in_generate=True, **CALL)
    assert torch.equal(actual.sequences, expected) and actual.speculative_stats.accepted
    assert len(runs) == actual.speculative_stats.rounds


@rewinds_every_cache
def test_a_spent_compile_budget_does_not_fail_a_call_that_plain_generate_can_make():
    """With `fullgraph`, one shape too many is an error."""
    target, draft = toys.pair(num_hidden_layers=1)
    target.forward = torch.compile(target.forward, backend="eager", fullgraph=True, dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=2):
        assert_same(target, draft, seeds=[0], cache_implementation="static", **CALL)


@pytest.mark.parametrize("way", ["in place", "wrapped"])
@pytest.mark.parametrize("role", ["target", "draft", "early exit"])
def test_a_compiled_model_in_each_role(role, way):
    models = dict(zip(["target", "draft"], toys.pair(), strict=True))
    name = "draft" if role == "draft" else "target"
    if way == "wrapped":
        models[name] = torch.compile(models[name], backend="eager")
    else:
        models[name].compile(backend="eager")
    drafting = dict(draft=None, only_ours=dict(assistant_early_exit=1)) if role == "early exit" else {}
    with torch.compiler.set_stance("force_eager"):  # the wrappers are the point here, and tracing is slow
        stats = assert_same(**models | drafting, gains=False, seeds=[0], **CALL)
    assert stats.drafted and (stats.accepted < stats.drafted if role == "early exit" else stats.accepted)
