"""The toy that is served, and what plain `generate` makes of it."""

import functools

import torch

from ... import toys
from .running import TOKENS

CONTEXT = 20_000
TEMPLATE = (
    "{% if tools %}<s>tools: {{ tools | tojson }}</s>{% endif %}"
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}<s>assistant: {{ lead }}"
)
TOKENIZER = toys.tokenizer(chat=True)
LIT = dict(type="object", properties=dict(lit=dict(type="boolean")), required=["lit"], additionalProperties=False)
LAMP = dict(name="lamp", parameters=LIT)
TOOLS = [dict(type="function", function=LAMP), dict(type="function", function=dict(name="tide"))]


@functools.cache
def target():
    return toys.causal_lm(max_position_embeddings=CONTEXT)


def prompt(text="Hello"):
    return TOKENIZER(f"<s>user: {text}</s><s>assistant: ", return_tensors="pt")


def plain_ids(text="Hello", seed=0, model=None, **settings):
    inputs, model = prompt(text), model or target()
    torch.manual_seed(seed)
    return model.generate(**inputs, **dict(max_new_tokens=TOKENS) | settings)[0, inputs.input_ids.shape[1] :].tolist()


def plain(*args, **settings):
    return TOKENIZER.decode(plain_ids(*args, **settings), skip_special_tokens=True)
