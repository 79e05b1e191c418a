"""The models, hooks and callbacks that a scenario names."""

import contextlib
import copy
import functools
import random

import torch

from hf_specsample.drafters.own_copy import made_copy
from hf_specsample.runners import compat

from .. import families, toys
from ..drafters.heads import toys as heads
from ..kernels import samples
from ..oracle import Tape
from .drawing import HEADS, TODAYS


@functools.cache
def _with_head(family):
    if family == "wide eagle3":
        return heads.Pair(heads.llama(**toys.WIDE), heads.eagle3(layer=toys.WIDE | dict(head_dim=64)))
    return heads.PAIRS[family]()


@functools.cache
def _original(family):
    if family in families.DECODERS:
        return families.decoder(family)
    if family in HEADS:
        return _with_head(family).target
    makers = {
        "mixtral": lambda: toys.causal_lm("mixtral", num_local_experts=4),
        "wide": lambda: toys.causal_lm(**toys.WIDE),
        "wide mistral": lambda: toys.causal_lm("mistral", **toys.WIDE, sliding_window=6),
        "wide qwen3": lambda: toys.causal_lm("qwen3", **toys.WIDE, head_dim=64),
        "wide gpt2": lambda: toys.causal_lm("gpt2", **toys.WIDE, n_inner=256),
        **{family: functools.partial(samples.llama, name) for family, name in TODAYS.items()},
        "fused": lambda: toys.causal_lm(**toys.FUSED),
        "t5": families.t5,
        "bart": families.bart,
        "llava": lambda: families.llava()[0],
    }
    return makers[family]()


@functools.cache
def _perturbed(family, noise):
    return toys.perturbed(_original(family), noise)


def target_of(scenario):
    target = copy.deepcopy(_original(scenario.family))
    if any(turn.settings.get("output_attentions") for turn in scenario.turns):
        target.set_attn_implementation("eager")
    if scenario.adapters:
        target = families.adapted(target, families.lora(), name="first")
        toys.seeded(lambda: (target.add_adapter("second", families.lora(3)), target)[1])
    if scenario.has_copy:
        made_copy(compat.base_model(target))
    return target


def drafting_of(scenario, target):
    """The arguments that name the draft."""
    kind = scenario.draft
    if kind in ("none", "self", "auto"):
        return {}
    if kind == "head":
        return copy.deepcopy(_with_head(scenario.family).arguments)
    if kind == "early exit":
        return dict(assistant_early_exit=1)
    if kind == "itself":
        return dict(assistant_model=target)
    draft = copy.deepcopy(_perturbed(kind if kind in families.DECODERS else scenario.family, scenario.noise))
    if kind == "narrower":
        draft.resize_token_embeddings(draft.config.vocab_size - 16)
    elif kind == "bfloat16":
        draft.bfloat16()
    elif kind == "other tokenizer":
        return dict(assistant_model=draft, tokenizer=toys.tokenizer(), assistant_tokenizer=toys.tokenizer(reverse=True))
    elif kind in ("raises", "nan"):
        _break_after(draft, kind, passes=scenario.seed % 7)
    return dict(assistant_model=draft)


def prediction_of(turn, replies, seed):
    """The argument for rows that will have those `replies`."""
    if turn.edits is None:
        return {}
    dice, predictions = random.Random(seed), [list(reply) for reply in replies]
    for predicted in predictions * turn.edits:
        place = dice.randint(0, len(predicted))
        predicted[place : place + dice.randint(0, 3)] = dice.choices(range(3, 60), k=dice.randint(0, 3))
    return dict(predicted_ids=predictions)


def _break_after(draft, kind, passes):
    seen = []

    def spoil(module, inputs, logits):
        seen.append(None)
        if len(seen) <= passes:
            return logits
        if kind == "raises":
            raise ZeroDivisionError
        return logits * torch.nan

    draft.get_output_embeddings().register_forward_hook(spoil)


HOOKS = {
    "scales": lambda states: 1.2 * states,
    "steers the last token": lambda states: torch.cat([states[:, :-1], -states[:, -1:]], 1),
    "looks ahead": lambda states: states + states.mean(1, keepdim=True),
}


@contextlib.contextmanager
def altered(target, turn):
    """`target` with the turn's weights, hook and adapter."""
    if turn.retrains:
        with torch.no_grad():
            target.get_decoder().get_input_embeddings().weight[:, 1:3].neg_()
    with contextlib.ExitStack() as stack:
        if turn.hook:
            change = HOOKS[turn.hook]
            embeddings = target.get_decoder().get_input_embeddings()
            stack.enter_context(embeddings.register_forward_hook(lambda _, __, states: change(states)))
        if turn.adapter == "off":
            stack.enter_context(target.disable_adapter())
        elif turn.adapter in ("first", "second"):
            target.set_adapter(turn.adapter)
        yield


class Witness(Tape):
    """A streamer, processors and a criterion that note all they are shown, and interrupt the call when told to."""

    def __init__(self, interrupt):
        super().__init__()
        self.calls = dict(processor=[], criterion=[], streamer=[])
        self._interrupt = interrupt

    def arguments(self, turn):
        culprit = turn.interrupt and turn.interrupt[0]
        arguments = dict(streamer=self) if turn.streamer else {}
        if turn.criterion or culprit == "criterion":
            arguments["stopping_criteria"] = [self._stops]
        if turn.processor in ("counts", "draws") or culprit == "processor":
            arguments["logits_processor"] = [self._draws if turn.processor == "draws" else self._counts]
        if turn.processor == "prefix function":
            arguments["prefix_allowed_tokens_fn"] = lambda row, ids: [t for t in range(90) if (t + row + len(ids)) % 7]
        if turn.processor == "guidance":
            arguments["guidance_scale"] = 1.3
        return arguments

    def put(self, tokens):
        super().put(tokens)
        self._note("streamer", tokens)

    def _counts(self, ids, scores):
        self._note("processor", ids)
        return scores + (torch.arange(scores.shape[1]) % 9 == len(self.calls["processor"]) % 9)

    def _draws(self, ids, scores):
        self._note("processor", ids)
        return scores + 0.3 * torch.rand(scores.shape[1])

    def _stops(self, ids, scores, **_):
        self._note("criterion", ids)
        return ids[:, -1] % 17 == 5

    def _note(self, role, ids):
        self.calls[role].append(ids.tolist())
        if self._interrupt == (role, len(self.calls[role])):
            raise Interrupt


class Interrupt(KeyboardInterrupt):
    """Told apart from a real Ctrl-C, which must still stop the run."""
