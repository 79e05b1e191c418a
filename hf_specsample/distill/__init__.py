"""Training a draft to agree with a target."""

from .arguments import DraftTrainingArguments
from .trainer import DraftTrainer

__all__ = ["DraftTrainer", "DraftTrainingArguments"]
