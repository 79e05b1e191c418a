"""With a static cache, the draft step and the verification pass go through `torch.compile`."""

from collections import Counter

import pytest
import torch
import transformers as tf

import hf_specsample
from tests import toys
from tests.clocks import priced

pytestmark = pytest.mark.skipif(not hasattr(tf.StaticLayer, "crop"), reason="this static cache cannot be rewound")

WIDTHS = {"target": 32, "draft": 16}
TOKENS = 24


class CountingBackend:
    """Runs each graph as it was traced. The two models are told apart by the width of their embeddings."""

    def __init__(self):
        self.graphs, self.runs, self.widths = Counter(), Counter(), set()

    def __deepcopy__(self, memo):
        return self  # `generate` copies its config

    def __call__(self, graph, inputs, **options):
        shapes = [value.shape for value in inputs if isinstance(value, torch.nn.Parameter)]
        role = next(role for role, width in WIDTHS.items() if (toys.VOCAB, width) in shapes)
        self.graphs[role] += 1

        def run(*args):
            self.runs[role] += 1
            outputs = graph(*args)
            if role == "target":
                self.widths |= {out.shape[1] for out in outputs if getattr(out, "shape", ())[2:] == (toys.VOCAB,)}
            return outputs

        return run


@pytest.fixture
def backend():
    yield CountingBackend()
    torch.compiler.reset()


def compiled_call(backend, **kwargs):
    """`fullgraph` makes a graph break an error."""
    target, draft = (toys.causal_lm(num_hidden_layers=1, hidden_size=width) for width in WIDTHS.values())
    config = tf.CompileConfig(fullgraph=True, backend=backend, mode=None)
    config._compile_all_devices = True

    def call(seed):
        # Flat distributions agree often enough for rounds of every length.
        inputs = dict(toys.prompts(7, seed=seed), do_sample=True, temperature=3.0, top_k=0, max_new_tokens=TOKENS)
        torch.manual_seed(seed)
        expected = target.generate(**inputs)
        torch.manual_seed(seed)
        static = dict(cache_implementation="static", compile_config=config)
        output = hf_specsample.generate(target, **inputs, **static, assistant_model=draft, **kwargs)
        stats = hf_specsample.last_stats(target)
        assert stats.fallback is None and torch.equal(output, expected)
        return stats

    return call


def test_every_step_after_the_prompt_runs_in_one_of_a_few_whole_graphs(backend):
    call = compiled_call(backend, speculative_config={"draft_length": 3, "verification": "coupled"})
    calls = [call(seed) for seed in range(3)]
    assert all(0 < stats.accepted < stats.drafted for stats in calls)
    assert backend.runs["target"] == sum(stats.rounds - 1 for stats in calls)
    assert backend.runs["draft"] == sum(stats.drafted for stats in calls)
    assert backend.graphs["target"] <= 3 and backend.graphs["draft"] <= 2


def test_a_tuned_length_stays_within_the_same_bound(backend):
    call = compiled_call(backend)
    with priced(step=0.1, column=0.05, jitter=0.3):
        calls = [call(seed) for seed in range(3)]
    assert all(stats.accepted for stats in calls)
    assert backend.runs["target"] == sum(stats.rounds - 1 for stats in calls)
    assert backend.graphs["target"] <= 3 and 1 <= backend.graphs["draft"] <= 2
    assert {1} < backend.widths <= {1, 4, 8, 16, 32}
