"""The options of a speculative call."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any, Literal, get_args

Rule = Literal["rejection", "block", "coupled"]
RULES: tuple[Rule, ...] = get_args(Rule)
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
    """

    draft_length: int | Literal["auto"] = "auto"
    verification: Rule | None = None
    lookup: bool | None = None
    fast_kernels: bool = True
    seed: int | None = None

    def __post_init__(self) -> None:
        lengths = f'"auto" or an integer from 0 to {MOST_DRAFT_TOKENS}'
        checks = {
            "draft_length": (self.draft_length == "auto" or is_length(self.draft_length), lengths),
            "verification": (self.verification in (None, *RULES), f"None or one of {', '.join(RULES)}"),
            "lookup": (isinstance(self.lookup, bool | None), "True, False or None"),
            "fast_kernels": (isinstance(self.fast_kernels, bool), "True or False"),
            "seed": (self.seed is None or (is_count(self.seed) and self.seed < 2**64), "None or from 0 to 2**64 - 1"),
        }
        for name, (valid, expected) in checks.items():
            if not valid:
                raise ValueError(f"{name} must be {expected}, not {getattr(self, name)!r}")
            if is_count(value := getattr(self, name)):
                object.__setattr__(self, name, int(value))  # it may be one of NumPy's


def as_config(value: SpeculativeConfig | Mapping[str, Any] | None) -> SpeculativeConfig:
    if isinstance(value, SpeculativeConfig):
        return value
    if value is None:
        return SpeculativeConfig()
    if not isinstance(value, Mapping):
        raise TypeError(f"speculative_config must be a SpeculativeConfig, a dict or None, not {type(value).__name__}")
    known = [field.name for field in fields(SpeculativeConfig)]
    if unknown := [name for name in value if name not in known]:
        raise TypeError(f"speculative_config has no option {unknown[0]!r}; the options are {', '.join(known)}")
    return SpeculativeConfig(**value)


def rule_of(config: SpeculativeConfig) -> Rule:
    return config.verification or ("coupled" if config.draft_length == "auto" else "rejection")


def uses_lookup(config: SpeculativeConfig) -> bool:
    return config.draft_length == "auto" if config.lookup is None else config.lookup
