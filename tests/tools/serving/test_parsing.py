"""What a model writes, as a client gets it. The tokens are given, so no model runs."""

import json
import random

import pytest
import torch

from hf_specsample.tools.serving.errors import ApiError
from hf_specsample.tools.serving.routes.chat import ChatAnswer
from hf_specsample.tools.serving.routes.completions import CompletionAnswer
from hf_specsample.tools.serving.schemas import enforceable
from hf_specsample.tools.serving.served import Served
from hf_specsample.tools.serving.stops import Stops

from ... import toys
from ..text.tokenizers import byte_tokenizer
from .models import LAMP, TEMPLATE, TOOLS

pytest.importorskip("transformers", minversion="5.25")

CALL = '<tool_call>\n{"name": "lamp", "arguments": {"lit": true}}\n</tool_call>'
LIT = ("lamp", '{"lit": true}')
THINKS = TEMPLATE + "{# <think> #}"
OWN = dict(
    start_anchor="assistant: ",
    fields=dict(
        content={},
        thinking=dict(open="<s>hm", close="<s>ok"),
        tool_calls=dict(
            open_pattern=r"<pad>(?P<name>\w+)",
            close="<pad>",
            repeats=True,
            content="json",
            transform=dict(type="function", function=dict(name="{name}", arguments="{content}")),
        ),
    ),
)


def answer_to(template=TEMPLATE, response_template=None, family="llama", **fields):
    tokenizer = toys.tokenizer()
    tokenizer.chat_template, tokenizer.response_template = template, response_template
    served = Served(toys.causal_lm(family, eos_token_id=2, max_position_embeddings=2048), tokenizer, ["toy"])
    body = dict(messages=[dict(role="user", content="Hi")]) | fields
    return ChatAnswer(served, json.dumps(body).encode()), tokenizer


def choice_of(answer, ids):
    """None unless the `ids` keep to the request's grammar."""
    (reply,) = answer.tasks
    reply.send = lambda delta: list(answer.add(0, delta))
    for count, token in enumerate(ids):
        scores = reply.settings["logits_processor"](torch.tensor([[0, *ids[:count]]]), torch.zeros(1, 256))
        if scores[0, token] < 0:
            return None
        reply.put(torch.tensor([token]))
    reply.finish()
    return answer.whole()["choices"][0]


def parsed(text, *args, **fields):
    """The reasoning, the content, the calls and the reason."""
    answer, tokenizer = answer_to(*args, **fields)
    if (choice := choice_of(answer, tokenizer.encode(text))) is None:
        return "forbidden"
    message = choice["message"]
    calls = [tuple(call["function"].values()) for call in message.get("tool_calls", ())]
    return message.get("reasoning_content"), message["content"], calls, choice["finish_reason"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a < b <tool </s>", ("a < b <tool ", [], "stop")),
        (f"{CALL}</s>", (None, [LIT], "tool_calls")),
        (f"Let me see.\n{CALL}\n{CALL}\n</s>", ("Let me see.", [LIT, LIT], "tool_calls")),
        (f"{CALL[:-13]}</s>", (None, [LIT], "tool_calls")),
        (f"So{CALL[:30]}", (f"So{CALL[:30]}", [], "length")),
        (f"{CALL}{CALL[:-13]}", (CALL[:-13], [LIT], "length")),
        ("<tool_call>{oops}</tool_call> Sorry</s>", ("<tool_call>{oops}</tool_call> Sorry", [], "stop")),
        ("<tool_call>3</tool_call></s>", ("<tool_call>3</tool_call>", [], "stop")),
        ("a<pad>b</s>", ("ab", [], "stop")),
    ],
)
def test_the_common_form_of_calls(text, expected):
    assert parsed(text, tools=TOOLS)[1:] == expected


def test_streamed_calls_are_numbered():
    answer, tokenizer = answer_to(tools=TOOLS, stream=True)
    (reply,), chunks = answer.tasks, []
    reply.send = lambda delta: chunks.extend(answer.add(0, delta))
    for token in tokenizer.encode(f"{CALL} and {CALL}</s>"):
        reply.put(torch.tensor([token]))
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert [call["index"] for delta in deltas for call in delta.get("tool_calls", ())] == [0, 1]


def test_a_null_in_a_tools_schema_is_kept():
    schema = dict(LAMP["parameters"], properties=dict(lit=dict(const=None)))
    fields = dict(tools=[dict(type="function", function=dict(LAMP, parameters=schema))], tool_choice="required")
    assert parsed(f"{CALL}</s>", **fields) == "forbidden"
    assert parsed(f"{CALL.replace('true', 'null')}</s>", **fields)[2] == [("lamp", '{"lit": null}')]


def test_without_tools_a_call_is_text():
    assert parsed(f"{CALL}</s>")[1] == parsed(f"{CALL}</s>", tools=TOOLS, tool_choice="none")[1] == CALL


def test_without_parallel_calls_the_first_ends_the_reply():
    assert parsed(CALL + CALL, tools=TOOLS, parallel_tool_calls=False) == (None, None, [LIT], "tool_calls")


def test_reasoning_is_apart_also_where_the_prompt_begins_it():
    assert parsed("<think>Hm</think>\n\nYes</s>", THINKS) == ("Hm", "Yes", [], "stop")
    begun = dict(chat_template_kwargs=dict(lead="<think>\n"))
    assert parsed("Hm</think>\n\nYes</s>", THINKS, **begun) == ("Hm", "Yes", [], "stop")
    assert parsed("Hm", THINKS, **begun) == ("Hm", "", [], "length")
    forced = dict(begun, tools=TOOLS, tool_choice="required")
    assert parsed(f"Hm</think>\n{CALL}</s>", THINKS, **forced) == ("Hm", None, [LIT], "tool_calls")
    assert parsed("Hm</think>\nYes", THINKS, **forced) == "forbidden"


def test_the_tokenizers_own_template_with_special_tokens():
    text = '<s>hmWell<s>okHere<pad>lamp{"lit": true}<pad></s>'
    assert parsed(text, TEMPLATE, OWN, tools=TOOLS) == ("Well", "Here", [LIT], "tool_calls")
    assert parsed(f"{CALL}</s>", TEMPLATE, OWN, tools=TOOLS, tool_choice="required")[2] == [LIT]


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        ("<|im_start|>assistant\n<think>\n\n</think>\n\n", "Yes", (None, "Yes")),
        ("<|im_start|>assistant\n<think>\n", "Hm</think>\n\nYes", ("Hm", "Yes")),
        ("<|im_start|>assistant\n", "<think>Hm</think>\n\nYes", ("Hm", "Yes")),
        ("Another template <think> <tool_call> ", " Yes", (None, " Yes")),
    ],
)
def test_with_a_familys_template_nothing_of_the_prompt_is_in_the_reply(prompt, text, expected):
    template = "{{ tools }}{{ messages[0].content }}{{ lead }}"
    fields = dict(tools=TOOLS, chat_template_kwargs=dict(lead=prompt))
    assert parsed(f"{text}\n{CALL}</s>", template, None, "qwen2", **fields) == (*expected, [LIT], "tool_calls")


def test_a_strict_tool_never_gets_other_arguments():
    strict = dict(tools=[dict(type="function", function=dict(LAMP, strict=True))])
    assert parsed(f"Free text {CALL}</s>", **strict)[1:3] == ("Free text", [LIT])
    assert parsed(CALL.replace("true", "3"), **strict) == "forbidden"
    assert parsed('<pad>lamp{"lit": true}<pad></s>', TEMPLATE, OWN, **strict)[2] == [LIT]
    assert parsed('<pad>lamp{"lit": 3}<pad></s>', TEMPLATE, OWN, **strict)[2:] == ([], "stop")


def test_with_tools_and_a_format_a_reply_is_either():
    both = dict(tools=TOOLS, response_format=dict(type="json_object"))
    assert parsed(f"{CALL}</s>", **both)[2] == [LIT] and parsed('{"a": 1}</s>', **both)[1] == '{"a": 1}'
    assert parsed("Words", **both) == parsed('{"a": "<pad>', **both) == "forbidden"


@pytest.mark.parametrize(
    ("template", "fields", "name"),
    [
        ("{{ messages[0].content }}", dict(tools=TOOLS), "tools"),
        (
            "{{ messages[-1].content }}",
            dict(messages=[dict(role=one, content="Hi") for one in ("system", "user")]),
            "messages[0]",
        ),
        ("{{ raise_exception('No') }}", {}, "messages"),
        (None, {}, "messages"),
    ],
)
def test_what_a_template_drops_is_refused(template, fields, name):
    with pytest.raises(ApiError) as caught:
        answer_to(template, **fields)
    assert (caught.value.param, caught.value.status) == (name, 400)


@pytest.mark.parametrize(
    "schema",
    [
        dict(allOf=[dict(type="integer"), dict(minimum=3)]),
        dict(oneOf=[dict(type="integer"), dict(type="number")]),
        dict(type="number", multipleOf=0.5),
        dict(type="string", pattern="a+", maxLength=2),
        dict(anyOf=[dict(type="integer")], minimum=3),
        dict(type="string", pattern="(?!a)."),
        dict(type="string", format="email", pattern="a"),
        dict(type="integer", multipleOf=3, minimum=5),
        dict(type="integer", multipleOf=5000),
        dict(enum=[1, 5], minimum=3),
        dict(anyOf=[dict(type="integer")], allOf=[dict(minimum=3)]),
        dict(type="object", required=["a"], patternProperties=dict(a=dict(type="integer"))),
        dict(type="object", maxProperties=2),
        dict(type="array", contains=False),
        {"$ref": "other.json"},
        {"$ref": "#anchor"},
    ],
    ids=str,
)
def test_a_schema_that_would_not_be_enforced_is_refused(schema):
    with pytest.raises(ApiError, match="cannot enforce"):
        enforceable(dict(type="object", properties={"not": dict(type="array", items=schema)}), "schema")


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (dict(minimum=3), "4", "1"),
        (dict(type=["array", "null"], minItems=1), "[1]", "[]"),
        (dict(maxItems=1), "[1]", "[1, 2]"),
        (dict(type="string", anyOf=[dict(maxLength=1), dict(const="abc")]), '"abc"', '"ab"'),
        (dict(type=["integer", "null"], enum=[1, None, "a"]), "null", '"a"'),
        (dict(type="integer", enum=[1, 2.5]), "1", "2.5"),
        (dict(const=None), "null", "1"),
        ({"$defs": dict(a=dict(pattern="^a$")), "$ref": "#/$defs/a"}, '"a"', '"b"'),
    ],
    ids=str,
)
def test_a_bound_holds_wherever_its_type_is_given(schema, good, bad):
    wanted = dict(type="json_schema", json_schema=dict(name="a", description=None, schema=schema))
    assert parsed(f"{good}</s>", response_format=wanted)[1] == good
    assert parsed(f"{bad}</s>", response_format=wanted) == "forbidden"


def test_a_schema_that_would_take_long_to_compile_is_refused():
    with pytest.raises(ApiError, match="120,000 characters"):
        enforceable(dict(enum=list(range(50_000))), "schema")


def test_a_required_property_need_not_be_declared():
    wanted = dict(type="json_schema", json_schema=dict(name="a", schema=dict(type="object", required=["not"])))
    assert parsed('{"not": [1]}</s>', response_format=wanted)[1] == '{"not": [1]}'
    assert parsed("{}", response_format=wanted) == "forbidden"


@pytest.mark.parametrize("tools", [[], TOOLS], ids=["plain", "parsed"])
def test_a_stop_string_may_hold_a_special_token(tools):
    assert parsed("a<s>bc<s>user: d", stop="<s>user", tools=tools)[1:] == ("abc", [], "stop")


@pytest.mark.parametrize("text", ["<think>Hm</think>\n\nY<s>es</s>", "<think></think>Yes<s></s>", f"Yes\n{CALL}</s>"])
def test_logprobs_are_those_of_the_content(text):
    answer, tokenizer = answer_to(THINKS, logprobs=True, tools=TOOLS)
    choice = choice_of(answer, tokenizer.encode(text))
    assert "".join(entry["token"] for entry in choice["logprobs"]["content"]) == choice["message"]["content"] == "Yes"


@pytest.mark.parametrize("prompt", ["a", "é", "\N{REPLACEMENT CHARACTER}"])
def test_characters_of_several_tokens_in_a_completion(prompt):
    served = Served(toys.causal_lm(vocab_size=256), tokenizer := byte_tokenizer(), ["toy"])
    answer = CompletionAnswer(served, json.dumps(dict(prompt=prompt, logprobs=0, stop="本語")).encode())
    choice = choice_of(answer, tokenizer.encode("日aé本語b"))
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("日aé", [1, 1, 1, 2, 3, 3])


def test_stops_cut_where_a_search_of_the_whole_text_would():
    draw = random.Random(0)
    for _ in range(500):
        stop, *pieces = ("".join(draw.choices("ab", k=draw.randint(1, 4))) for _ in range(6))
        stops = Stops([stop])
        sent = "".join(stops.feed(piece) for piece in pieces if not stops.is_met)
        assert sent + stops.held == "".join(pieces).partition(stop)[0]
