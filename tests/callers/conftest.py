"""Real libraries that call `generate` themselves, on real models. `make test-callers` installs them.

The draft length is fixed, as a tuned one may stop drafting on a busy machine.
"""

import pytest
import torch
import transformers as tf

TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"


@pytest.fixture
def load_target():
    """In float32, where no near tie is expected to flip."""
    return lambda: tf.AutoModelForCausalLM.from_pretrained(TARGET, dtype=torch.float32)


@pytest.fixture
def tokenizer():
    return tf.AutoTokenizer.from_pretrained(TARGET)


@pytest.fixture
def draft():
    return "HuggingFaceTB/SmolLM2-135M-Instruct"
