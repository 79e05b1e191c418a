"""The ways of decoding that a benchmark compares."""

import copy
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from ...config import options_in
from ...drafters.heads.eagle3_network import Eagle3Head
from ...plugin.entry import generate
from ...runners import compat

KINDS = ("plain", "assisted", "off", "lookup", "auto")
STOCK_LOOKUP_LENGTH = 10  # stock lookup has no default; this is the length in transformers' own example


@dataclass(frozen=True)
class Mode:
    kind: str  # one of KINDS, or "fixed"
    draft: str | None = None
    length: int | None = None
    arguments: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    source: str | None = field(default=None, compare=False)  # the draft's Hub name or folder

    @property
    def name(self) -> str:
        label = f"K={self.length}" if self.kind == "fixed" else self.kind
        return label if self.draft is None else f"{label} ({self.draft})"

    @property
    def stock(self) -> bool:
        return "speculative_config" not in self.arguments

    @property
    def options(self) -> dict[str, Any]:
        return options_in(self.arguments.get("speculative_config"))

    @property
    def code(self) -> str:
        """The line for a user to paste."""
        if self.stock:
            return "model.generate(**inputs)"
        named = {} if self.source is None else {"draft": self.source}
        arguments = [f"speculative_config={named | self.options!r}"]
        if "assistant_early_exit" in self.arguments:
            arguments.append(f"assistant_early_exit={self.arguments['assistant_early_exit']}")
        if "assistant_tokenizer" in self.arguments:
            loading = f"transformers.AutoTokenizer.from_pretrained({self.source!r})"
            arguments += ["tokenizer=tokenizer", f"assistant_tokenizer={loading}"]
        return f"hf_specsample.generate(model, **inputs, {', '.join(arguments)})"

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


def tuned(draft: str, arguments: dict[str, Any], source: str | None = None) -> Mode:
    """A draft at a tuned length, from the `arguments` that name it to `generate`. Its other modes derive from this."""
    return Mode("auto", draft, arguments={"speculative_config": {}} | arguments, source=source)


PLAIN = Mode("plain")
OFF = Mode("off", arguments={"speculative_config": {"draft_length": 0}})
LOOKUP_ALONE = Mode("lookup", arguments={"speculative_config": {"lookup": True}})
LOOKUP_AS_DRAFT = tuned("lookup", {})
AUTO = tuned("auto", {"speculative_config": {"draft": "auto"}}, source="auto")


def plan(drafts: Sequence[Mode], kinds: Collection[str], lengths: Sequence[int], *, do_sample: bool) -> list[Mode]:
    """`drafts` are `tuned`; with none, lookup is the draft. "off" always runs: every gain is split at it."""
    drafts = drafts or [LOOKUP_AS_DRAFT]
    modes = [PLAIN, OFF] if "plain" in kinds else [OFF]
    if "lookup" in kinds and not (LOOKUP_AS_DRAFT in drafts and "auto" in kinds):  # that would be the same mode twice
        modes.append(LOOKUP_ALONE)
    for draft in drafts:
        if "assisted" in kinds and (stock := _stock_arguments(draft, do_sample)) is not None:
            modes.append(Mode("assisted", draft.draft, arguments=stock))
        if "auto" in kinds:
            modes.append(draft)
        modes += [_fixed(draft, length) for length in sorted(set(lengths))]
    return modes


def _fixed(draft: Mode, length: int) -> Mode:
    options = draft.options | {"draft_length": length}
    if draft == LOOKUP_AS_DRAFT:
        options["lookup"] = True
    return replace(draft, kind="fixed", length=length, arguments=draft.arguments | {"speculative_config": options})


def _stock_arguments(draft: Mode, do_sample: bool) -> dict[str, Any] | None:
    """None if transformers has no such drafter."""
    arguments = {name: value for name, value in draft.arguments.items() if name != "speculative_config"}
    model = arguments.get("assistant_model")
    if draft.options.get("draft") in ("auto", "self") or isinstance(model, Eagle3Head):
        return None
    if draft.options.get("draft") == "mtp":
        return {"use_mtp": True}
    if type(model).__name__ == compat.DFLASH_CLASS:
        return arguments | {"speculation_type": "dflash"}
    if do_sample and "assistant_tokenizer" in arguments:
        # Stock sampling across tokenizers cuts the draft's output layer for good.
        return arguments | {"assistant_model": copy.deepcopy(model)}
    return arguments or {"prompt_lookup_num_tokens": STOCK_LOOKUP_LENGTH}
