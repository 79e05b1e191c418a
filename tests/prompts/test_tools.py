"""All that a record gives the chat template reaches it, in `distill` and `bench` alike."""

import csv
import json

import datasets
import pytest

from hf_specsample.distill.data import Encoder, as_examples
from hf_specsample.prompts import read_examples
from hf_specsample.prompts.records import to_example
from hf_specsample.tools.bench.workload import make_batches
from tests import toys

TEMPLATE = (
    "{{ tools | tojson }}{{ documents | tojson }}{{ mood }}"
    "{% for turn in messages %}{{ turn.role }}: {{ turn.content or '' }}{{ turn.name }}{{ turn.reasoning_content }}"
    "{% for call in turn.tool_calls %}{{ call.function | tojson(sort_keys=true) }}{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
TOOLS = [{"name": "add", "parameters": {"x": {"type": "integer"}}}, {"name": "now", "parameters": {"y": {"a": "b"}}}]
ASK, ANSWER = {"role": "user", "content": "sum"}, {"role": "assistant", "content": "3"}
RESULT = {"role": "tool", "name": "add", "content": "3"}


def call(arguments):
    calls = [{"type": "function", "function": {"name": "add", "arguments": arguments}}]
    return {"role": "assistant", "content": None, "reasoning_content": "hm", "tool_calls": calls}


CHAT = [ASK, call({"x": 1}), RESULT]


@pytest.fixture
def tokenizer():
    tokenizer = toys.tokenizer()
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def served(tokenizer, messages, **arguments):
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **arguments)
    return tokenizer(text, add_special_tokens=False)["input_ids"]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": CHAT, "tools": TOOLS},
        {"messages": [*CHAT, ANSWER], "tools": json.dumps(TOOLS)},
        {"messages": [ASK, call('{"x": 1}'), RESULT], "Tools": [json.dumps(tool) for tool in TOOLS]},
    ],
)
def test_a_conversation_with_tools_is_templated_as_served(record, tokenizer):
    assert to_example(record, "row").encode(tokenizer) == served(tokenizer, CHAT, tools=TOOLS)


def test_sharegpts_turns_for_calls_are_understood(tokenizer):
    turns = [("human", "sum"), ("function_call", '{"name": "add", "arguments": {"x": 1}}'), ("observation", "3")]
    example = to_example({"conversations": [{"from": role, "value": text} for role, text in turns]}, "row")
    assert example.encode(tokenizer) == served(
        tokenizer, [ASK, CHAT[1] | {"reasoning_content": ""}, RESULT | {"name": ""}]
    )


def test_a_records_own_arguments_go_before_the_callers(tokenizer):
    documents = [{"title": "t", "text": "u"}]
    example = to_example({"prompt": "sum", "documents": documents, "chat_template_kwargs": {"mood": "own"}}, "row")
    expected = served(tokenizer, [ASK], documents=documents, mood="own", tools=TOOLS)
    assert example.encode(tokenizer, {"mood": "other", "tools": TOOLS}) == expected


def test_tables_and_data_sets_keep_the_tools(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    rows = datasets.Dataset.from_list([{"messages": CHAT, "tools": TOOLS}])
    rows.to_parquet(tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["messages", "tools"], [json.dumps(CHAT), json.dumps(TOOLS)]])
    examples = as_examples(rows, "rows") + read_examples(tmp_path / "a.parquet") + read_examples(tmp_path / "a.csv")
    target = toys.causal_lm(max_position_embeddings=1024)
    (batch,) = make_batches(examples, 3, target, tokenizer, new_tokens=1)
    assert batch.main_input.tolist() == [served(tokenizer, CHAT, tools=TOOLS)] * 3


def test_a_table_keeps_documents_unless_they_are_plain_text():
    documents = [{"title": "t", "text": "u"}]
    for cell, expected in [(json.dumps(documents, indent=1), {"documents": documents}), ("[1] A note", {})]:
        assert to_example({"prompt": "a", "documents": cell}, "row").template_kwargs == expected


def test_the_gaps_of_a_data_frame_are_no_values():
    gaps = dict.fromkeys(["messages", "answer", "category", "tools", "chat_template_kwargs"], float("nan"))
    assert to_example({"prompt": "a"} | gaps, "row") == to_example({"prompt": "a"}, "row")


def test_a_given_answer_keeps_its_calls(tokenizer):
    encoder = Encoder(tokenizer, {}, prompt_limit=999, answer_limit=999, encoder_decoder=False)
    (sample,) = encoder.encode([to_example({"messages": CHAT[:2]}, "row")], with_answers=True)
    assert tokenizer.decode(sample.answer) == 'hm{"arguments": {"x": 1}, "name": "add"}</s>'


@pytest.mark.parametrize("record", [{"messages": CHAT}, {"prompt": "a", "tools": TOOLS}])
def test_tools_are_refused_without_a_chat_template(record):
    with pytest.raises(ValueError, match="row: it has tools"):
        to_example(record, "row").encode(toys.tokenizer())
