"""The options of a speculative call."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, get_args

Rule = Literal["rejection", "block", "coupled"]
RULES: tuple[Rule, ...] = get_args(Rule)
OWN_DRAFTS = ("auto", "self", "mtp")  # these come from the target; any other string is a Hub name or a folder
MOST_DRAFT_TOKENS = 256  # a round drafts them all, and holds a distribution for each, even if the first is rejected


def is_length(value: Any) -> bool:
    return is_count(value) and value <= MOST_DRAFT_TOKENS


def is_count(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0


@dataclass(frozen=True)
class SpeculativeConfig:
    """How to speculate. No option changes the distribution of the output.

    Attributes:
        draft_length: Tokens drafted a round, from 0 to 256. "auto" tunes it from measured cost, down to none.
        verification: The exact rule. None means "rejection" at a fixed length and "coupled" at a tuned one.
        lookup: Also draft by copying from the context. None means on at a tuned length and off at a fixed one.
        fast_kernels: False leaves every matrix product to PyTorch.
        seed: Sample from a private generator with this seed rather than from torch's global one.
        draft: "auto" for the best drafters that need no download, "self" for a 4-bit copy of the target, "mtp" for its
            own prediction layers, or the Hub name or folder of a draft, which is loaded once for a target. A call's
            `assistant_model` goes before it.
        trust_hooks: Your word that the hooks on the target treat every token alike, and may see rejected ones. Without
            it, a target with a hook of yours decodes a token at a time.
        prefix_cache: True keeps keys and values between calls, for prompts that begin alike. Write to no weight
            through `.data` meanwhile. None keeps them only within one `generate_batch`.
    """

    draft_length: int | Literal["auto"] = "auto"
    verification: Rule | None = None
    lookup: bool | None = None
    fast_kernels: bool = True
    seed: int | None = None
    draft: str | None = None
    trust_hooks: bool = False
    prefix_cache: bool | None = None

    def __post_init__(self) -> None:
        if isinstance(self.draft, os.PathLike):
            object.__setattr__(self, "draft", os.path.abspath(self.draft))
        is_named = isinstance(self.draft, str) and self.draft != ""
        lengths = f'"auto" or an integer from 0 to {MOST_DRAFT_TOKENS}'
        checks = {
            "draft_length": (self.draft_length == "auto" or is_length(self.draft_length), lengths),
            "verification": (self.verification in (None, *RULES), f"None or one of {', '.join(RULES)}"),
            "lookup": (isinstance(self.lookup, bool | None), "True, False or None"),
            "fast_kernels": (isinstance(self.fast_kernels, bool), "True or False"),
            "seed": (self.seed is None or (is_count(self.seed) and self.seed < 2**64), "None or from 0 to 2**64 - 1"),
            "draft": (self.draft is None or is_named, 'None, "auto", "self", "mtp", a Hub name or a folder'),
            "trust_hooks": (isinstance(self.trust_hooks, bool), "True or False"),
            "prefix_cache": (isinstance(self.prefix_cache, bool | None), "True, False or None"),
        }
        for name, (valid, expected) in checks.items():
            value = getattr(self, name)
            if not valid:
                shown = f"a {type(value).__name__}: pass it as assistant_model" if callable(value) else repr(value)
                raise ValueError(f"{name} must be {expected}, not {shown}")
            if is_count(value):
                object.__setattr__(self, name, int(value))  # it may be one of NumPy's


def options_in(value: SpeculativeConfig | Mapping[str, Any] | None) -> dict[str, Any]:
    """The options that `value` sets, checked: a dict's keys, or a config's fields that are not at their defaults."""
    defaults = vars(SpeculativeConfig())
    if isinstance(value, SpeculativeConfig):
        return {name: getattr(value, name) for name in defaults if getattr(value, name) != defaults[name]}
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise TypeError(f"speculative_config must be a SpeculativeConfig, a dict or None, not {type(value).__name__}")
    if unknown := [name for name in value if name not in defaults]:
        raise TypeError(f"speculative_config has no option {unknown[0]!r}; the options are {', '.join(defaults)}")
    config = SpeculativeConfig(**value)
    return {name: getattr(config, name) for name in value}


def rule_of(config: SpeculativeConfig) -> Rule:
    return config.verification or ("coupled" if config.draft_length == "auto" else "rejection")


def uses_lookup(config: SpeculativeConfig) -> bool:
    return config.draft_length == "auto" if config.lookup is None else config.lookup
