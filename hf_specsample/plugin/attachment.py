"""What `enable` attaches to a model."""

from dataclasses import dataclass, field
from typing import Any

import torch

from ..config import options_in
from .checkpoints.named import named_draft, settled, spare_layers
from .options import Options, require_draft


@dataclass(frozen=True)
class Attachment:
    draft: torch.nn.Module | str | None = None
    options: Options = field(default_factory=dict)

    def as_options(self) -> Options:
        return self.options if self.draft is None else self.options | {"draft": self.draft}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Attachment":
        """Copies of a model share the draft, which nothing changes."""
        return self


def attach(target: Any, draft: Any, options: dict[str, Any]) -> Attachment:
    """Checks the arguments of `enable`, and loads a named draft now so that a wrong name fails here."""
    options = options_in(options)
    if isinstance(draft, torch.nn.Module):
        require_draft(draft, "draft", target)
        if any(module is target for module in draft.modules()):
            raise ValueError('the draft is the target itself; for a 4-bit copy of it, pass "self"')
    elif draft is not None:
        draft = settled(options_in({"draft": draft})["draft"])
        if draft == "auto":
            spare_layers(target)
        elif draft != "self":
            named_draft(draft, target)
    return Attachment(draft, options)
