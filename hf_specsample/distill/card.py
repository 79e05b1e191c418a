"""The model card of a distilled draft."""

from pathlib import Path
from typing import Any

from .. import compat
from .arguments import DraftTrainingArguments

_TEXT = """\
---
library_name: {library}
{base}tags:
- speculative-decoding
- draft-model
- hf_specsample
---

# A draft for {target}

Distilled from {draft} to predict the next token of {target}, for use as its `assistant_model`.
It is not meant to answer on its own. The licences of both models apply to it.

```python
target.generate(**inputs, assistant_model=draft)
```

## Training

| Setting | Value |
|---|---|
{settings}

## On held-out prompts

{results}
"""
_SETTINGS = ("loss", "temperature", "answers", "top_k", "max_new_tokens", "learning_rate", "num_train_epochs", "seed")


def model_card(draft: Any, target: Any, args: DraftTrainingArguments, results: str, *, adapter: bool) -> str:
    origin = compat.base_model(draft).name_or_path
    on_hub = bool(origin) and not Path(origin).exists()  # the Hub refuses a card whose base is a local path
    return _TEXT.format(
        library="peft" if adapter else "transformers",
        base=f"base_model: {origin}\n" if on_hub else "",
        draft=_name(draft),
        target=_name(target) + (" with an adapter" if getattr(target, "peft_config", None) else ""),
        settings="\n".join(f"| `{name}` | {getattr(args, name)} |" for name in _SETTINGS),
        results=results,
    )


def _name(model: Any) -> str:
    """Without the folders above it: a card is published."""
    base = compat.base_model(model)
    name = base.name_or_path or type(base).__name__
    return f"`{Path(name).resolve().name if Path(name).exists() else name}`"
