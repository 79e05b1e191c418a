"""What `enable` attaches to a model."""

import copy
from dataclasses import dataclass, field
from typing import Any

import torch

from ..config import OWN_DRAFTS, as_config
from ..drafters.heads.kinds import is_head, require_fit
from .checkpoints.named import named_draft, prediction_layers, settled


@dataclass(frozen=True)
class Attachment:
    draft: torch.nn.Module | None = None  # a draft that is a string is among the options
    options: dict[str, Any] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return self.draft is not None or bool(self.options)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Attachment":
        """Copies of a model share the draft, which nothing changes."""
        return Attachment(self.draft, copy.deepcopy(self.options, memo))


def attach(target: Any, draft: Any, options: dict[str, Any]) -> Attachment:
    """Checks the arguments of `enable`, and loads a named draft now so that a wrong name fails here."""
    is_model = isinstance(draft, torch.nn.Module)
    name = as_config(options | {"draft": None if is_model else draft}).draft
    if is_model:
        require_draft(draft, "draft", target)
        if any(module is target for module in draft.modules()):
            raise ValueError('the draft is the target itself; for a 4-bit copy of it, pass "self"')
        return Attachment(draft, options)
    if name == "mtp":
        prediction_layers(target)
    elif name is not None and name not in OWN_DRAFTS:
        name = settled(name)
        named_draft(name, target)
    return Attachment(None, options if name is None else options | {"draft": name})


def require_draft(draft: Any, argument: str, target: Any) -> None:
    if not (isinstance(draft, torch.nn.Module) and (hasattr(draft, "generate") or is_head(draft))):
        advice = "to load a draft or a trained head, give its name to enable or load_pair"
        raise TypeError(f"{argument} must be a model that can generate, not {type(draft).__name__}; {advice}")
    require_fit(draft, target.config)
