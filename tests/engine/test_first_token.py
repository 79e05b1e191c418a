"""Nothing but the target's pass over the prompt comes before the first token."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .. import families, toys
from ..clocks import priced
from ..oracle import COUPLED, GREEDY, Tape, passes, plain, runner_of, speculative

lengths = pytest.mark.parametrize("config", [COUPLED, None], ids=["fixed", "tuned"])


class Reads(TorchDispatchMode):
    """Counts the operations on a model's weights: its passes, and the making of a rounded copy."""

    def __init__(self, model):
        super().__init__()
        self._addresses = {weight.data_ptr() for weight in model.parameters()}
        self.count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += any(isinstance(value, torch.Tensor) and value.data_ptr() in self._addresses for value in args)
        return function(*args, **kwargs or {})


@lengths
@pytest.mark.parametrize("make", [toys.causal_lm, families.t5], ids=["llama", "t5"])
def test_it_is_streamed_before_the_self_check_and_before_the_draft_is_touched(make, config):
    target, tape, so_far = make(), Tape(), []
    draft = toys.perturbed(target)
    tape.put = lambda tokens: so_far.append((len(widths), reads.count))
    with passes(target.get_decoder()) as widths, Reads(draft) as reads, priced():
        speculative(target, draft, 0, config, streamer=tape, max_new_tokens=12, **toys.prompts(), **GREEDY)
    encoded = int(target.config.is_encoder_decoder)  # T5's encoder reads the same table
    assert so_far[:2] == [(encoded, 0), (encoded + 1, 0)]
    assert all(so_far[-1])


@lengths
def test_on_the_cpu_runner_only_the_first_call_checks_the_model_before_it(config):
    pytest.importorskip("numba")
    (target, draft), tape, so_far = toys.pair(**toys.FUSED), Tape(), []
    tape.put = lambda tokens: so_far.append((len(widths), reads.count))
    for is_first in (True, False):
        so_far.clear()
        with passes(target) as widths, Reads(draft) as reads, priced():
            speculative(target, draft, 0, config, streamer=tape, max_new_tokens=12, **toys.prompts(), **GREEDY)
        assert so_far[0] == (0, 0) and so_far[1][1] == 0 and (so_far[1][0] > 1) == is_first
        assert runner_of(target) == "cpu" and all(so_far[-1])


@lengths
@pytest.mark.parametrize("end", ["max_new_tokens", "eos_token_id", "stopping_criteria"])
def test_a_call_that_it_ends_does_nothing_else(end, config):
    target, draft = toys.pair()
    expected = plain(target, max_new_tokens=1, **toys.prompts(7), **GREEDY)
    ends = dict(max_new_tokens=1, eos_token_id=int(expected[0, -1]), stopping_criteria=[lambda ids, _: ids[:, -1] >= 0])
    with passes(target) as widths, Reads(draft) as reads, priced():
        actual = speculative(target, draft, 0, config, **{end: ends[end]}, **toys.prompts(7), **GREEDY)
    assert (actual.tolist(), widths, reads.count) == (expected.tolist(), [7], 0)
