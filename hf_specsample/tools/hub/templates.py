"""The texts of an export, for `str.format`."""

SHIM = '''\
"""Exact speculative sampling for `model.generate(..., custom_generate=...)`. The code is in sources.py."""

from pathlib import Path

from .sources import SOURCES
from .unpack import import_bundled

__version__ = "{version}"

hub_generate = import_bundled("tools.hub.entry", SOURCES, Path(__file__).parent).hub_generate


def generate(*args, model, **kwargs):
    return hub_generate(*args, model=model, **kwargs)
'''

CARD = """\
---
{metadata}
---

# Exact speculative sampling

A small draft model proposes tokens and the target checks several in one pass. The output follows the target's own
distribution, within the rounding of its arithmetic. This repository carries the code of hf_specsample {version}, so
that package need not be installed. With `numba` installed, it uses faster matrix products on a CPU.

## Example

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("{target}")
model = AutoModelForCausalLM.from_pretrained("{target}")
draft = AutoModelForCausalLM.from_pretrained("{draft}")
messages = [dict(role="user", content="Write a Python function that checks whether a number is prime.")]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
speculation = dict(custom_generate={name!r}, trust_remote_code=True)

output = model.generate(**inputs, **speculation, assistant_model=draft, max_new_tokens=64, return_dict_in_generate=True)
print(tokenizer.decode(output.sequences[0], skip_special_tokens=True))
print(output.speculative_stats)
```

With no draft model, it can draft by copying from the prompt:

```python
ids = model.generate(**inputs, **speculation, speculative_config=dict(lookup=True), max_new_tokens=64)
```

## Options

It takes the arguments of `generate` and returns what `generate` returns. `speculative_config` is a dict:

| Key | Default | Meaning |
|---|---|---|
| `draft_length` | `"auto"` | Tokens drafted a round. `"auto"` tunes it from measured cost; `0` drafts nothing. |
| `verification` | `None` | `"rejection"` (the default at a fixed length), `"block"` or `"coupled"` (at a tuned one). |
| `lookup` | `None` | Also draft by copying from the context. By default, on at a tuned length only. |
| `fast_kernels` | `True` | `False` leaves every matrix product to PyTorch. |
| `seed` | `None` | Sample from a private generator rather than torch's global one. |
| `draft` | `None` | `"auto"` for the best with no download, `"self"` for a 4-bit copy, `"mtp"`, or a draft's name. |

## Limits

- A call that cannot be sped up exactly, such as beam search, runs without the draft and warns with the reason.
- This code shares no state with an installed hf_specsample, whose `last_stats` does not see its calls.
- With `custom_generate=` in the call, Whisper's own `generate` sees the draft first. It sets
  `force_unique_generate_call` on the draft's generation config, drops a `begin_suppress_tokens` that the call gives,
  and starts `seed` afresh in each 30-second window. A model that carries this folder itself has none of these limits.
"""

APP = """\
from hf_specsample.demo import main

main(target="{target}", draft="{draft}")
"""

SPACE_CARD = """\
---
{metadata}
---

# Exact speculative sampling

Plain and speculative generation from the same seed, timed one after the other, with each token coloured by where it
came from. The folder `hf_specsample` holds version {version} of that package, and `app.py` names the two models.

To run it on your own machine:

```sh
pip install gradio -r requirements.txt
python app.py
```
"""
