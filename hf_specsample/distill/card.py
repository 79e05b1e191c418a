"""The model card of a distilled draft or head."""

import json
import os
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData
from huggingface_hub.utils import HFValidationError, validate_repo_id

from ..runners import compat
from ..tools.text.escaping import code_span
from ..tools.text.tables import markdown

_TEXT = """\
---
{metadata}
---

{introduction}
## Training

{settings}

## On held-out prompts

{results}
"""
_DRAFT = """\
# A draft for {target}

Distilled from {draft} to predict the next token of {target}, for use as its `assistant_model`.
It is not meant to answer on its own. The licences of both models apply to it.

```python
import hf_specsample

hf_specsample.enable(target)
target.generate(**inputs, assistant_model=draft)
```
"""
_HEAD = """\
# An EAGLE-3 head for {target}

It reads the hidden states of {target} and guesses that model's next tokens, for speculative decoding.
It is saved in the layout of the speculators package, and is of no use on its own or with another target.
It holds weights that come from the target, whose licence applies to it.

```python
import hf_specsample

target, head, tokenizer = hf_specsample.load_pair(target_name, head_name)
target.generate(**inputs, assistant_model=head)
```
"""
_SETTINGS = ("loss", "temperature", "answers", "top_k", "max_new_tokens", "learning_rate", "num_train_epochs", "seed")
_HEAD_SETTINGS = (*_SETTINGS, "unroll_steps", "draft_vocab_size")
_TAGS = ["speculative-decoding", "draft-model", "hf_specsample"]
_HEAD_TAGS = [*_TAGS, "eagle3"]


def model_card(trainer: Any, results: str, *, adapter: bool) -> str:
    """For what a `DraftTrainer` has trained."""
    target = _name(trainer.target) + (" with an adapter" if getattr(trainer.target, "peft_config", None) else "")
    if trainer.head:
        metadata = ModelCardData(library_name="speculators", base_model=_hub_id(trainer.target), tags=_HEAD_TAGS)
        introduction = _HEAD.format(target=target)
    else:
        library = "peft" if adapter else "transformers"
        metadata = ModelCardData(library_name=library, base_model=_hub_id(trainer.model), tags=_TAGS)
        introduction = _DRAFT.format(draft=_name(trainer.model), target=target)
    return _TEXT.format(
        metadata=metadata.to_yaml(), introduction=introduction, settings=_settings(trainer), results=results
    )


def _settings(trainer: Any) -> str:
    values = {name: getattr(trainer.args, name) for name in (_HEAD_SETTINGS if trainer.head else _SETTINGS)}
    values["answers_per_prompt"] = trainer.answers_per_prompt
    table = markdown([["Setting", "Value"], *([code_span(name), str(value)] for name, value in values.items())])
    if not (template_kwargs := trainer.args.chat_template_kwargs):
        return table
    return f"{table}\n\nThe chat template was given {code_span(json.dumps(template_kwargs, default=str))}."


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
