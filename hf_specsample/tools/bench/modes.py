"""The ways of decoding that a benchmark compares."""

import copy
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ...drafters.heads.eagle3_network import Eagle3Head
from ...plugin.entry import generate
from ...runners import compat

KINDS = ("plain", "assisted", "off", "lookup", "auto")
STOCK_LOOKUP_LENGTH = 10  # stock lookup has no default; this is the length in transformers' own example
_CALL = "hf_specsample.generate(model, **inputs, {})"


@dataclass(frozen=True)
class Guesser:
    """What a mode drafts with, as the arguments that name it to `generate`. Lookup alone needs none."""

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    own_draft: str | None = None  # "self" or "mtp", which are options and not arguments
    source: str | None = None  # the Hub name or folder of a model

    def mode(self, kind: str, length: int | None = None) -> "Mode":
        options: dict[str, Any] = {} if length is None else {"draft_length": length}
        if length is not None and self == LOOKUP:
            options["lookup"] = True
        named = {} if self.own_draft is None else {"draft": self.own_draft}
        return Mode(
            kind, self.name, length, self.arguments | {"speculative_config": options | named}, self._code(options)
        )

    def _code(self, options: dict[str, Any]) -> str:
        if name := self.own_draft or self.source:
            options = {"draft": name} | options
        arguments = [f"speculative_config={options!r}"]
        if "assistant_early_exit" in self.arguments:
            arguments.append(f"assistant_early_exit={self.arguments['assistant_early_exit']}")
        if "assistant_tokenizer" in self.arguments:
            loading = f"transformers.AutoTokenizer.from_pretrained({self.source!r})"
            arguments += ["tokenizer=tokenizer", f"assistant_tokenizer={loading}"]
        return _CALL.format(", ".join(arguments))


LOOKUP = Guesser("lookup")


@dataclass(frozen=True)
class Mode:
    kind: str  # one of KINDS, or "fixed"
    draft: str | None = None
    length: int | None = None
    arguments: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    code: str = field(default="model.generate(**inputs)", compare=False, repr=False)  # the line for a user to paste

    @property
    def name(self) -> str:
        label = f"K={self.length}" if self.kind == "fixed" else self.kind
        return label if self.draft is None else f"{label} ({self.draft})"

    @property
    def stock(self) -> bool:
        return "speculative_config" not in self.arguments

    def generate(self, target: Any, **kwargs: Any) -> Tensor:
        """`target` must not be enabled, or the stock modes would run our loop."""
        kwargs |= self.arguments
        if not self.stock:
            return generate(target, **kwargs)
        if "assistant_early_exit" not in kwargs:
            return target.generate(**kwargs)
        # Stock early exit shortens the target's own config, and leaves it so if a draft step raises.
        config = compat.base_model(target).base_model.config
        layers = config.num_hidden_layers
        try:
            return target.generate(**kwargs)
        finally:
            config.num_hidden_layers = layers


def _without_a_draft(kind: str, **options: Any) -> Mode:
    return Mode(kind, arguments={"speculative_config": options}, code=_CALL.format(f"speculative_config={options!r}"))


OFF = _without_a_draft("off", draft_length=0)


def plan(drafts: Sequence[Guesser], kinds: Collection[str], lengths: Sequence[int], *, do_sample: bool) -> list[Mode]:
    """With no drafts, lookup is the draft. "off" always runs: every gain is split at it."""
    drafts = drafts or [LOOKUP]
    modes = [Mode("plain"), OFF] if "plain" in kinds else [OFF]
    if "lookup" in kinds and not (LOOKUP in drafts and "auto" in kinds):  # that would be the same mode twice
        modes.append(_without_a_draft("lookup", lookup=True))
    for draft in drafts:
        if "assisted" in kinds and (stock := _stock_arguments(draft, do_sample)) is not None:
            modes.append(Mode("assisted", draft.name, arguments=stock))
        if "auto" in kinds:
            modes.append(draft.mode("auto"))
        modes += [draft.mode("fixed", length) for length in sorted(set(lengths))]
    return modes


def _stock_arguments(draft: Guesser, do_sample: bool) -> dict[str, Any] | None:
    """None if transformers has no such drafter."""
    model = draft.arguments.get("assistant_model")
    if draft.own_draft == "self" or isinstance(model, Eagle3Head):
        return None
    if draft.own_draft == "mtp":
        return {"use_mtp": True}
    if type(model).__name__ == compat.DFLASH_CLASS:
        return draft.arguments | {"speculation_type": "dflash"}
    if do_sample and "assistant_tokenizer" in draft.arguments:
        # Stock sampling across tokenizers cuts the draft's output layer for good.
        return draft.arguments | {"assistant_model": copy.deepcopy(draft.arguments["assistant_model"])}
    return draft.arguments or {"prompt_lookup_num_tokens": STOCK_LOOKUP_LENGTH}
