"""Training a draft or a head to agree with a target."""

from .arguments import DraftTrainingArguments, HeadTrainingArguments
from .trainer import DraftTrainer

__all__ = ["DraftTrainer", "DraftTrainingArguments", "HeadTrainingArguments"]
