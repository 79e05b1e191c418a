"""Text that has the chat template in it is served as it would be from its messages."""

import warnings

import pytest

from hf_specsample.prompts.records import to_example
from hf_specsample.prompts.templated import mark_templated
from tests.tools.text.tokenizers import byte_tokenizer

TEMPLATES = {
    "default system turn": (
        "{% if messages[0].role != 'system' %}<start>system\nBe kind.<end>\n{% endif %}"
        "{% for m in messages %}<start>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
        "{% if add_generation_prompt %}<start>assistant\n{% if think is not false %}<think>\n{% endif %}{% endif %}"
    ),
    "no generation prompt": (
        "{{ bos_token }}{% for m in messages %}"
        "{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"
    ),
    "plain words": (
        "{% for m in messages %}{{ m.role | upper }}: {{ m.content }}{{ '</s>' if m.role == 'assistant' else ' ' }}"
        "{% endfor %}{% if add_generation_prompt %}ASSISTANT:{% endif %}"
    ),
}
CHAT = [dict(role=role, content=text) for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]


@pytest.fixture(params=TEMPLATES)
def tokenizer(request):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(dict(bos_token="<s>", eos_token="</s>"))
    tokenizer.chat_template = TEMPLATES[request.param]
    return tokenizer


def text_of(tokenizer, turns, served=True, **kwargs):
    return tokenizer.apply_chat_template(CHAT[:turns], add_generation_prompt=served, tokenize=False, **kwargs)


def encoded(row, tokenizer, **kwargs):
    (example,) = mark_templated([to_example(row, "rows[0]")], tokenizer, kwargs)
    return tokenizer.decode(example.encode(tokenizer, kwargs))


@pytest.mark.parametrize("turns", [1, 3])
def test_templated_text_is_not_templated_again(tokenizer, turns):
    served = text_of(tokenizer, turns)
    answered = text_of(tokenizer, turns + 1, served=False)
    for text in (served, served.strip(), served.removeprefix("<s>"), answered):
        with pytest.warns(UserWarning, match=r"1 of 1 prompts have the chat template .* rows\[0\]"):
            assert encoded({"text": text}, tokenizer) == served


@pytest.mark.parametrize("tokenizer", ["default system turn"], indirect=True)
@pytest.mark.parametrize("turns", [1, 3])
def test_text_that_ends_in_a_question_is_opened_for_the_reply_as_it_will_be_served(tokenizer, turns):
    with pytest.warns(UserWarning, match="chat template"):
        prompt = encoded(text_of(tokenizer, turns, served=False), tokenizer, think=False)
    assert prompt == text_of(tokenizer, turns, think=False)


def test_a_mention_of_a_marker_and_a_message_that_quotes_a_chat_are_templated(tokenizer):
    mention, quote = "What are [/INST], <end> and ASSISTANT: for?", text_of(tokenizer, 1)
    for row, content in [(mention, mention), ([dict(role="user", content=quote)], quote)]:
        expected = tokenizer.apply_chat_template(
            [dict(role="user", content=content)], add_generation_prompt=True, tokenize=False
        )
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            assert encoded(row, tokenizer) == expected
