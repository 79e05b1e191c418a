"""A seed's scenario: a pair of models and a few calls on it, described in plain values."""

import random
from dataclasses import dataclass, replace

from .. import families, toys
from ..drafters.heads import toys as heads
from ..kernels import samples

DECODERS = (*families.DECODERS, "llama", "mixtral")
# These reach the CPU kernels. A copy of "fused" is large enough to draft in int8.
_TODAYS = ("gemma2", "gemma4", "phi3", "qwen3_moe", "qwen3_5", "qwen3_next")
TODAYS = {f"wide {name}": name for name in _TODAYS if name in samples.VARIANTS}
WIDE = (*["wide", "wide mistral", "wide qwen3"] * 2, *TODAYS, "wide gpt2", "fused")
HEADS = (*heads.PAIRS, "wide eagle3")  # each comes with a target of its own
ON_STOCK = ("lfm2", "mamba")
ENCODER_DECODERS = ("t5", "bart")
_KINDS = (HEADS, HEADS, WIDE, DECODERS, WIDE, (*ENCODER_DECODERS, "llava"), WIDE, DECODERS, WIDE, DECODERS)
RULES = ("rejection", "block", "coupled")
SETTINGS = (
    dict(repetition_penalty=1.4),
    dict(no_repeat_ngram_size=2),
    dict(min_new_tokens=5),
    dict(suppress_tokens=list(range(9, 96))),  # the text repeats itself, so lookup finds something
    dict(bad_words_ids=[[5], [6, 7]]),
    dict(forced_eos_token_id=2),
    dict(eos_token_id=list(range(3, 14))),
    dict(eos_token_id=list(range(20, 26))),
)
# A random head is right only if there is little to choose from. These three are in EAGLE-3's smaller vocabulary.
_CHOICE = [token for token in heads.eagle3().target_ids().tolist() if token > 25][:3]
FEW_TOKENS = dict(suppress_tokens=[token for token in range(toys.VOCAB) if token not in _CHOICE])
WARPERS = (dict(temperature=0.7), dict(top_p=0.9), dict(top_k=8), dict(min_p=0.05), dict(temperature=2.0, top_k=0))


@dataclass(frozen=True)
class Turn:
    """One call."""

    lengths: tuple[int, ...]  # of the rows' new prompt tokens
    settings: dict  # for `generate`, as they are
    config: dict  # the `speculative_config`
    prices: dict  # for `clocks.priced`
    speculates: bool  # False leaves this turn to plain `generate`
    hook: str | None
    adapter: str | None  # which is on, if the target has adapters
    processor: str | None
    criterion: bool
    streamer: bool
    interrupt: tuple[str, int] | None  # who raises, and at which of its calls
    start: int = 0  # each row's prompt begins with so many tokens of the scenario's common text
    repeats: bool = False  # the last row's prompt is the first row's
    retrains: bool = False  # the weights are changed in place before the call
    batch_size: int | None = None  # with one, the call is to `generate_batch`
    edits: int | None = None  # with a number, it has `predicted_ids`: the true replies, with so many edits


@dataclass(frozen=True)
class Scenario:
    seed: int
    family: str
    adapters: bool
    draft: str
    noise: float
    enabled: bool
    cache: str  # the "own" ones are the caller's, and carry the conversation from turn to turn
    prompt: str  # how it is given
    turns: tuple[Turn, ...]
    has_copy: bool = False  # the 4-bit copy is there from the start, so a tuned length has a cascade

    @property
    def reaches_kernels(self):
        is_wide = self.family in (*WIDE, "wide eagle3")
        return is_wide and any(turn.speculates and turn.config["fast_kernels"] for turn in self.turns)


class Dice(random.Random):
    def chance(self, probability):
        return self.random() < probability

    def maybe(self, probability, options):
        return self.choice(options) if self.chance(probability) else None


def draw(seed):
    dice = Dice(seed)
    family = _family(dice, seed)
    text_only = family not in (*ENCODER_DECODERS, "llava")
    drafts = ["copy"] * 10 + ["none", "none", "early exit", "itself", "raises", "nan"]
    drafts += ["narrower", "bfloat16", "other tokenizer", dice.choice(list(families.DECODERS))] if text_only else []
    drafts += ["self"] * 9 if family in WIDE else []
    drafts = ["head"] if family in HEADS else drafts
    caches = ["default"] * 3 + ["static", "none"] + (["own dynamic"] * 4 + ["own static"] * 2 if text_only else [])
    draft, cache = dice.choice(drafts), dice.choice(caches)
    takes_lora = family not in ("mamba", "mixtral", "wide qwen3_moe", "wide qwen3_next") and not family.startswith(
        "mtp"
    )  # PEFT refuses some layers
    adapters = takes_lora and dice.chance(0.2)
    rows = dice.choice([1, 1, 1, 2, 3, 4])
    prompts = ["ids and mask"] * 4 + ["ids"] + (["embeddings"] if text_only and not cache.startswith("own") else [])
    turns = tuple(_turn(dice, rows, draft, cache, adapters) for _ in range(dice.choice([1, 1, 2, 2, 3])))
    noise = dice.choice([0, 0.02, 0.02, 0.05, 0.3])
    scenario = Scenario(seed, family, adapters, draft, noise, dice.chance(0.3), cache, dice.choice(prompts), turns)
    favours_sharing = text_only and family not in ON_STOCK and dice.chance(0.45)
    if favours_sharing:
        scenario = replace(scenario, cache="default", prompt="ids and mask")
        turns += tuple(_turn(dice, dice.randint(1, 4), draft, cache, adapters) for _ in range(3 - len(turns)))
        turns = tuple(map(_off_stock, turns))
    takes_batches = text_only and not scenario.cache.startswith("own")
    turns = [_with_sharing(dice, turn, 0.9 if favours_sharing else 0.3) for turn in turns]
    turns = [_as_batch(dice, turn) if takes_batches and dice.chance(0.2) else turn for turn in turns]
    turns = [replace(turn, edits=dice.maybe(0.25, [0, 1, 3])) for turn in turns]
    if draft in ("none", "self") and dice.chance(0.5):
        turns = [replace(turn, config=turn.config | dict(draft="auto")) for turn in turns]
        scenario = replace(scenario, draft="auto")
    if family in (*WIDE, "wide eagle3") and scenario.draft != "self" and dice.chance(0.5):
        turns = [_for_a_cascade(dice, turn) for turn in turns]
        scenario = replace(scenario, has_copy=True)
    return replace(scenario, turns=tuple(turns))


def _for_a_cascade(dice, turn):
    """It begins once the target and each drafter have been timed."""
    return replace(
        turn,
        settings=turn.settings | dict(max_new_tokens=dice.randint(24, 40)),
        config=turn.config | dict(draft_length="auto"),
        prices=dict(step=0.03, copy=dice.choice([0.05, 0.2]), column=dice.choice([0.0, 0.02]), jitter=0.3),
    )


def _off_stock(turn):
    """Most mixes have something that leaves the prompt to the stock runner, which shares nothing."""
    obstacles = ("prefill_chunk_size", "output_attentions", "output_hidden_states")
    settings = {name: value for name, value in turn.settings.items() if name not in obstacles}
    return replace(turn, settings=settings, hook=None, adapter="first" if turn.adapter == "by row" else turn.adapter)


def _with_sharing(dice, turn, chance):
    """Common starts, and rows that end at different times."""
    settings, config = dict(turn.settings), turn.config | dict(prefix_cache=dice.maybe(chance, [True]))
    if len(turn.lengths) > 1 and dice.chance(0.4):
        settings.setdefault("eos_token_id", list(range(3, 12)))
    start = dice.maybe(chance, [5, 17, 20, 20]) or 0
    return replace(
        turn, settings=settings, config=config, start=start, repeats=dice.chance(0.25), retrains=dice.chance(0.2)
    )


def _as_batch(dice, turn):
    """Without what `generate_batch` refuses, and what hangs on the global generator or on the order of the prompts."""
    return replace(
        turn,
        lengths=(*turn.lengths, *(dice.randint(1, 12) for _ in range(dice.randint(1, 3)))),
        settings={name: value for name, value in turn.settings.items() if not name.startswith(("output", "return"))},
        config=turn.config | dict(seed=dice.randrange(100)),
        speculates=True,
        hook=turn.hook if turn.hook == "scales" or not turn.config["trust_hooks"] else None,
        adapter="first" if turn.adapter == "by row" else turn.adapter,
        processor=turn.processor if turn.processor in ("prefix function", "guidance") else None,
        streamer=False,
        interrupt=None,
        batch_size=dice.choice([1, 2, 3, 8]),
    )


def _family(dice, seed):
    """The seeds take the kinds in turn, so that even a short range has every head, and wide models in plenty."""
    cycle, index = divmod(seed, len(_KINDS))
    kind = _KINDS[index]
    return HEADS[(2 * cycle + index) % len(HEADS)] if kind is HEADS else dice.choice(kind)


def _turn(dice, rows, draft, cache, adapters):
    lengths = [dice.randint(1, 12) for _ in range(rows)]
    settings, config = _decoding(dice)
    if draft == "none":
        config["lookup"] = True
    if draft == "self":
        config["draft"] = "self"
    if draft == "head" and dice.chance(0.8):
        settings |= FEW_TOKENS
        settings.pop("no_repeat_ngram_size", None)  # it would leave no token at all
    hook = dice.maybe(0.2, ["scales", "scales", "scales", "steers the last token", "looks ahead"])
    config["trust_hooks"] = dice.chance({None: 0.2, "scales": 0.8}.get(hook, 0.5))  # the self-check finds the others
    if settings["do_sample"] and not cache.startswith("own") and dice.chance(0.15):
        settings["num_return_sequences"] = 2
    if cache != "none" and dice.chance(0.15):
        settings["prefill_chunk_size"] = dice.randint(2, 6)
    if dice.chance(0.5):
        outputs = ["logits", *dice.sample(["scores", "hidden_states", "attentions"], dice.choice([0, 0, 1, 1, 3]))]
        settings |= {"return_dict_in_generate": True} | {f"output_{name}": True for name in outputs}
    processors = ["counts", "counts", "prefix function", "guidance"]
    if config["verification"] == "coupled":
        processors.append("draws")  # from the generator that the sampling uses
    culprit = dice.maybe(0.15, ["processor", "criterion", "streamer"])
    return Turn(
        lengths=tuple(lengths if dice.chance(0.6) else lengths[:1] * rows),
        settings=settings,
        config=config,
        prices=dict(step=dice.choice([0.02, 0.2, 2.0]), column=dice.choice([0.0, 0.05, 0.5]), jitter=0.3),
        speculates=dice.chance(0.92),
        hook=hook,
        adapter=dice.choice(["first", "second", "off", "by row"]) if adapters else None,
        processor=dice.maybe(0.3, processors),
        criterion=dice.chance(0.2),
        streamer=dice.chance(0.5) or culprit is not None,
        interrupt=culprit and (culprit, dice.randint(2, 9)),
    )


def _decoding(dice):
    """Only under the coupled rule is a sampled text plain's own, so the other rules get a single candidate."""
    settings = dict(max_new_tokens=dice.maybe(0.15, [1, 2, 3]) or dice.randint(6, 18), do_sample=dice.chance(0.65))
    for extra in dice.sample(SETTINGS, dice.choice([0, 1, 1, 2, 3])):
        settings |= extra
    config = dict(draft_length=dice.choice(["auto"] * 5 + [0, 1, 2, 3, 4, 7, 20]), lookup=dice.chance(0.4))
    config |= dict(verification=dice.choice(RULES), fast_kernels=dice.chance(0.85))
    if settings["do_sample"] and dice.chance(0.25):
        settings["top_k"] = 1
    elif settings["do_sample"]:
        settings |= dice.choice(WARPERS)
        config["verification"] = "coupled"
    return settings, config
