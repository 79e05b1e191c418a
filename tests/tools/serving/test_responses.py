import json

import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent, response_create_params

from hf_specsample.tools.serving.routes.response_fields import ResponseRequest

from .models import LAMP, LIT, plain, plain_ids
from .running import TOKENS, refused

TOOLS = [dict(LAMP, type="function", strict=True)]
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture(params=["whole", "streamed"])
def create(server, request):
    def create(**fields):
        fields = dict(model="toy", input="Hello", temperature=0, max_output_tokens=TOKENS) | fields
        if request.param == "whole":
            return Response.model_validate(server.client.responses.create(**fields).to_dict())
        events = [EVENT.validate_python(one.to_dict()) for one in server.client.responses.create(stream=True, **fields)]
        response = events[-1].response
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert events[-1].type == f"response.{response.status}"
        assert "".join(one.delta for one in events if one.type == "response.output_text.delta") == response.output_text
        assert [one.item for one in events if one.type == "response.output_item.done"] == response.output
        return response

    return create


def test_a_response_that_is_cut_short_is_incomplete(create):
    response = create(include=["message.output_text.logprobs"], metadata=dict(a="b"))
    assert response.output_text == plain() and response.usage.output_tokens == TOKENS
    assert response.status == response.output[0].status == "incomplete"
    assert response.incomplete_details.reason == "max_output_tokens" and response.metadata == dict(a="b")
    assert len(response.output[0].content[0].logprobs) == TOKENS


def test_an_empty_response_is_complete(create):
    response = create(extra_body=dict(generation_config=dict(eos_token_id=plain_ids()[0])))
    assert (response.status, response.output_text, len(response.output)) == ("completed", "", 1)


def test_a_schema_is_obeyed(create):
    response = create(text=dict(format=dict(type="json_schema", name="lamp", schema=LIT)), max_output_tokens=200)
    assert list(json.loads(response.output_text)) == ["lit"] and response.status == "completed"


def test_a_call_and_its_output_go_back_as_a_chat_would(create, server):
    (call,) = create(tools=TOOLS, tool_choice=dict(type="function", name="lamp"), max_output_tokens=200).output
    assert call.name == "lamp" and list(json.loads(call.arguments)) == ["lit"]
    question = dict(role="user", content=[dict(type="input_text", text="Hello")])
    output = dict(type="function_call_output", call_id=call.call_id, output="It is lit")
    chat = [
        dict(role="system", content="Be brief"),
        dict(role="user", content="Hello"),
        dict(role="assistant", tool_calls=[dict(function=dict(name="lamp", arguments=call.arguments))]),
        dict(role="tool", content="It is lit"),
    ]
    response = create(instructions="Be brief", input=[question, call.model_dump(), output])
    assert response.output_text == server.ask(messages=chat).choices[0].message.content


def test_an_error_names_the_item_that_is_at_fault(create):
    image = dict(role="user", content=[dict(type="input_image", image_url="data:;base64,AAAA")])
    with refused("input[0].content[0].image_url"):
        create(instructions="Be brief", input=[image])


def test_reasoning_goes_back_with_the_turn_that_it_began():
    thought = dict(type="reasoning", content=[dict(type="reasoning_text", text="Hm")])
    call = dict(type="function_call", call_id="1", name="lamp", arguments="{}")
    items = [
        thought,
        dict(role="user", content="Hi"),
        thought,
        dict(role="assistant", content="So"),
        call,
        thought,
        call,
    ]
    messages = ResponseRequest(input=items).messages()
    assert {place: (one.reasoning_content, len(one.tool_calls)) for place, one in messages.items()} == {
        "input[1]": (None, 0),
        "input[3]": ("Hm", 1),
        "input[6]": ("Hm", 1),
    }


def test_the_clients_own_stream_adds_up(server):
    fields = dict(
        model="toy", input="Hello", temperature=0, text=dict(format=dict(type="json_schema", name="a", schema=LIT))
    )
    with server.client.responses.stream(**fields) as stream:
        assert list(json.loads(stream.get_final_response().output_text)) == ["lit"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("previous_response_id", "resp_1"),
        ("store", True),
        ("background", True),
        ("truncation", "auto"),
        ("tools", [dict(type="web_search")]),
        ("input", [dict(type="item_reference", id="msg_1")]),
    ],
)
def test_what_needs_storage_or_services_is_refused(create, name, value):
    with refused(name):
        create(**{name: value})


def test_no_field_of_openais_takes_nonsense_in_silence(server):
    for name in response_create_params.ResponseCreateParamsBase.__annotations__:
        status, text = server.fetch("/v1/responses", dict(input="Hi", max_output_tokens=1) | {name: [[{}]]})
        assert status == 400 and json.loads(text)["error"]["param"].startswith(name)
