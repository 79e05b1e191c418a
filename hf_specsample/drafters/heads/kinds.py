"""Which drafter runs which head."""

from typing import Any

import transformers as tf

from ...runners import compat
from .base import HeadDrafter
from .dflash import DFlashDrafter
from .eagle3 import Eagle3Drafter
from .eagle3_network import Eagle3Head
from .gemma4 import Gemma4Drafter
from .mtp import MtpDrafter

_BY_CLASS: dict[str, type[HeadDrafter]] = {
    Eagle3Head.__name__: Eagle3Drafter,
    compat.MTP_CLASS: MtpDrafter,
    compat.DFLASH_CLASS: DFlashDrafter,
    **dict.fromkeys(compat.GEMMA_ASSISTANTS.values(), Gemma4Drafter),
}


def drafter_of(draft: Any) -> type[HeadDrafter] | None:
    """None if `draft` is no head."""
    names = (kind.__name__ for kind in type(compat.base_model(draft)).__mro__)
    return next((_BY_CLASS[name] for name in names if name in _BY_CLASS), None)


def is_head(draft: Any) -> bool:
    return drafter_of(draft) is not None


def require_fit(draft: Any, target: tf.PreTrainedConfig) -> None:
    """Raises if `draft` is a head that was made for another target."""
    if (drafter := drafter_of(draft)) is not None:
        drafter.require_fit(compat.base_model(draft), target)
