"""What other threads and forked processes may do while a call is under way."""

import contextlib
import copy
import itertools
import os
import pickle
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import hf_specsample
from hf_specsample import memory
from hf_specsample.plugin.checkpoints.checkpoint import Checkpoint

from .. import toys
from ..oracle import COUPLED, SAMPLED, Tape, assert_same, before_each_pass, plain, speculative

CALL = dict(max_new_tokens=10, **toys.prompts(7))
PATIENCE = 900  # seconds after which a hang fails the test


class Gate:
    """Stops the thread that calls it for the `number`th time, until it is opened."""

    def __init__(self, number=1):
        self._left, self._reached, self._open = number, threading.Event(), threading.Event()

    def __call__(self, *_):
        self._left -= 1
        if self._left == 0:
            self._reached.set()
            self._open.wait(PATIENCE)

    def __deepcopy__(self, memo):
        return self

    @contextlib.contextmanager
    def holding(self, action):
        """The block runs while another thread stands at the gate, in the middle of `action`."""
        with ThreadPoolExecutor(1) as pool:
            result = pool.submit(action)
            result.add_done_callback(lambda _: self._reached.set())
            try:
                assert self._reached.wait(PATIENCE) and not result.done(), result.exception()
                yield
            finally:
                self._open.set()
            result.result()


def mid_call(target, draft):
    gate, tape = Gate(5), Tape()
    tape.put = gate
    return gate.holding(lambda: speculative(target, draft, streamer=tape, **CALL))


def succeeds_in_a_child(action):
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(PATIENCE)
            torch.set_num_threads(1)  # torch's own pool does not survive a fork
            action()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system does not fork")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("moment", ["self-check", "draft", "seeded beam search", "remembering"])
def test_a_child_forked_during_a_call_can_generate(moment):
    (target, draft), gate = toys.pair(noise=0.01, **toys.WIDE), Gate(3)

    def beam_search():
        speculative(target, draft, 0, dict(seed=1), fallback="beam search", num_beams=2, **CALL)

    def remembering():
        with memory.lock():
            for _ in range(3):
                gate()

    def in_the_child():
        assert_same(target, draft, seeds=[0], **CALL, **SAMPLED)
        beam_search()

    actions = {"seeded beam search": beam_search, "remembering": remembering}
    with (
        before_each_pass(draft if moment == "draft" else target, gate),
        gate.holding(actions.get(moment, lambda: speculative(target, draft, **CALL))),
    ):
        assert succeeds_in_a_child(in_the_child)


def test_a_seeded_stock_call_neither_holds_up_other_calls_nor_shares_their_numbers():
    (target, draft), gate, results = toys.pair(), Gate(3), []
    beams = dict(num_beams=2, **CALL, **SAMPLED)

    def pause(ids, scores):
        gate()
        return scores

    def beam_search():
        arguments = dict(fallback="beam search", logits_processor=[pause], **beams)
        results.append(speculative(toys.causal_lm(), None, 0, dict(seed=5), **arguments))

    with pytest.warns(UserWarning, match="beam search"), gate.holding(beam_search):
        assert_same(target, draft, seeds=[0], **CALL, **SAMPLED)
        state = torch.get_rng_state()
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(results[0], plain(target, 5, **beams))


def test_only_the_calls_that_need_a_draft_wait_for_its_download(tmp_path, monkeypatch):
    (target, draft), gate, loads, load = toys.pair(), Gate(), [], Checkpoint.load
    draft.save_pretrained(tmp_path)
    monkeypatch.setattr(Checkpoint, "load", lambda self, **options: loads.append(gate()) or load(self, **options))
    with ThreadPoolExecutor(1) as pool:
        with gate.holding(lambda: hf_specsample.enable(target, tmp_path)):
            second = pool.submit(hf_specsample.enable, target, tmp_path)
            assert_same(target, draft, seeds=[0], **CALL, **SAMPLED)
            state = torch.get_rng_state()
        second.result()
    assert len(loads) == 1 and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
def test_the_mode_that_another_thread_gives_the_draft_stays(training):
    target, draft = toys.pair("gpt2")
    with mid_call(target, draft.train(not training)):
        draft.train(training)
    assert {module.training for module in draft.modules()} == {training}


def test_another_thread_trains_the_draft_with_dropout_meanwhile():
    target, draft = toys.pair("gpt2")
    with mid_call(target, draft.train()):
        assert not torch.equal(draft(CALL["input_ids"]).logits, draft(CALL["input_ids"]).logits)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_made_during_a_call_are_ordinary_models(clone):
    def state(model):
        return [(sorted(vars(module)), module.training, len(module._forward_hooks)) for module in model.modules()]

    target, draft = toys.pair(noise=0.01, **toys.WIDE)
    before = state(target), state(draft.train())
    with mid_call(target, draft):
        copies = clone(target), clone(draft)
    assert tuple(map(state, copies)) == before
    assert_same(*copies, seeds=[0], **CALL, **SAMPLED)


def test_plain_generate_in_another_thread_is_as_ever():
    target, draft = toys.pair(**toys.WIDE)
    recorded = dict(return_dict_in_generate=True, output_logits=True, **CALL)
    expected = plain(target, **recorded).logits
    with mid_call(target, draft):
        torch.testing.assert_close(plain(target, **recorded).logits, expected, rtol=0, atol=0)


def endless_choice():
    """A pair to which all of many tokens are equally likely, so that a token shows which noise it came from."""
    pair = toys.pair(vocab_size=20_000, num_hidden_layers=1)
    for model in pair:
        model.lm_head.weight.data.zero_()
    return pair


# It ends in the middle of a draft, with noise drawn ahead and not used.
CUT_SHORT = dict(do_sample=True, top_k=0, stopping_criteria=[lambda ids, _: torch.tensor([ids.shape[1] > 9])], **CALL)


@pytest.mark.parametrize("moment", range(12))
def test_a_draw_by_someone_else_at_any_moment_is_never_repeated(moment, monkeypatch):
    """It stands for plain `generate` in another thread, just before or after each of our six draws."""
    moments, theirs, exponential = itertools.count(), [], torch.Tensor.exponential_

    def intrude():
        if next(moments) == moment:
            theirs.append(int(torch.multinomial(torch.ones(20_000), 1)))

    def interleaved(self, generator=None):
        if generator is None:
            intrude()
        exponential(self, generator=generator)
        if generator is None:
            intrude()
        return self

    monkeypatch.setattr(torch.Tensor, "exponential_", interleaved)
    ours = speculative(*endless_choice(), **CUT_SHORT)[0, 7:].tolist()
    later = [int(torch.multinomial(torch.ones(20_000), 1)) for _ in range(8)]
    assert len(theirs) == 1 and len({*ours, *theirs, *later}) == 3 + 1 + 8


def test_threads_without_seeds_never_get_the_same_noise():
    target, draft = endless_choice()

    def text(_):
        return hf_specsample.generate(target, assistant_model=draft, speculative_config=COUPLED, **CUT_SHORT)[0, 7:]

    torch.manual_seed(0)
    with ThreadPoolExecutor(4) as pool:
        tokens = torch.cat(list(pool.map(text, range(24))))
    torch.manual_seed(0)
    stream = [int(torch.multinomial(torch.ones(20_000), 1)) for _ in range(24 * 6)]
    assert not Counter(tokens.tolist()) - Counter(stream)
