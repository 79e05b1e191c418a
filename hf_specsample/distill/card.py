"""The model card of a distilled draft."""

import json
import os
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData
from huggingface_hub.utils import HFValidationError, validate_repo_id

from .. import compat
from ..text.escaping import code_span
from ..text.tables import markdown
from .arguments import DraftTrainingArguments

_TEXT = """\
---
{metadata}
---

# A draft for {target}

Distilled from {draft} to predict the next token of {target}, for use as its `assistant_model`.
It is not meant to answer on its own. The licences of both models apply to it.

```python
import hf_specsample

hf_specsample.enable(target)
target.generate(**inputs, assistant_model=draft)
```

## Training

{settings}

## On held-out prompts

{results}
"""
_SETTINGS = ("loss", "temperature", "answers", "top_k", "max_new_tokens", "learning_rate", "num_train_epochs", "seed")
_TAGS = ["speculative-decoding", "draft-model", "hf_specsample"]


def model_card(draft: Any, target: Any, args: DraftTrainingArguments, results: str, *, adapter: bool) -> str:
    metadata = ModelCardData(library_name="peft" if adapter else "transformers", base_model=_hub_id(draft), tags=_TAGS)
    return _TEXT.format(
        metadata=metadata.to_yaml(),
        draft=_name(draft),
        target=_name(target) + (" with an adapter" if getattr(target, "peft_config", None) else ""),
        settings=_settings(args),
        results=results,
    )


def _settings(args: DraftTrainingArguments) -> str:
    rows = [[code_span(name), str(getattr(args, name))] for name in _SETTINGS]
    table = markdown([["Setting", "Value"], *rows])
    if not args.chat_template_kwargs:
        return table
    template_kwargs = json.dumps(args.chat_template_kwargs, default=str)
    return f"{table}\n\nThe chat template was given {code_span(template_kwargs)}."


def _hub_id(model: Any) -> str | None:
    """The Hub refuses a card whose base model is a local path."""
    name = compat.base_model(model).name_or_path
    try:
        validate_repo_id(name)
    except HFValidationError:
        return None
    return None if os.path.exists(name) else name


def _name(model: Any) -> str:
    """Without the folders above it: a card is published."""
    name = compat.base_model(model).name_or_path or type(compat.base_model(model)).__name__
    return code_span(_hub_id(model) or Path(name).resolve().name)
