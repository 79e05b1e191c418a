"""Small random models and inputs for the tests. Nothing here downloads or touches the global random state."""

import contextlib
import copy
import string
from types import SimpleNamespace

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCAB = 96
SIZES = dict(
    vocab_size=VOCAB,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=512,
    initializer_range=0.25,
    tie_word_embeddings=False,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=None,
)
# The CPU kernels leave small matrices to torch, and a small draft is not worth a fused copy.
WIDE = dict(hidden_size=256, intermediate_size=256, initializer_range=0.08)
FUSED = dict(WIDE, vocab_size=15_000)


def seeded(make, seed=0):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return make().eval()


def causal_lm(kind="llama", seed=0, **settings):
    config = tf.AutoConfig.for_model(kind, **SIZES | settings)
    return seeded(lambda: tf.AutoModelForCausalLM.from_config(config), seed)


def perturbed(model, noise=0.04):
    """A copy that agrees with `model` on most tokens; `noise=0` gives a perfect draft."""
    draft, generator = copy.deepcopy(model), torch.Generator().manual_seed(7)
    for weight in draft.parameters():
        if weight.ndim >= 2 and weight.numel() > 1:
            weight.data += torch.randn(weight.shape, generator=generator) * (noise * weight.data.float().std())
    return draft


def as_copy(model):
    """In place of a 4-bit copy, which agrees with a toy far less often than with a trained model."""
    return SimpleNamespace(view=model, with_tables=contextlib.nullcontext)


def pair(kind="llama", noise=0.04, **settings):
    target = causal_lm(kind, **settings)
    return target, perturbed(target, noise)


def prompts(*lengths, seed=0):
    """Left-padded random prompts, one for each length."""
    lengths = lengths or (7,)
    ids = torch.randint(3, 60, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(seed))
    mask = torch.tensor([[0] * (max(lengths) - length) + [1] * length for length in lengths])
    return dict(input_ids=ids * mask, attention_mask=mask)


def tokenizer(chat=False, reverse=False):
    """One token a character, `VOCAB` in all: three special tokens, space, newline and most of printable ASCII.

    `reverse` gives the characters their ids in the opposite order.
    """
    characters = "ĠĊ" + string.ascii_letters + string.digits + string.punctuation
    characters = characters[::-1] if reverse else characters
    names = ["<pad>", "<s>", "</s>", *(c for c in characters if c not in "`~^")]
    backend = Tokenizer(models.BPE(dict(zip(names, range(VOCAB), strict=True)), []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = dict(pad_token="<pad>", bos_token="<s>", eos_token="</s>")
    result = tf.PreTrainedTokenizerFast(tokenizer_object=backend, padding_side="left", **special)
    if chat:
        result.chat_template = (
            "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
            "{% if add_generation_prompt %}<s>assistant: {% endif %}"
        )
    return result
