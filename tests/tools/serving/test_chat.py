"""Chat completions and completions, through the official client. A field works as specified, or is refused by name."""

import collections
import io
import json

import pytest
import torch
from openai.types import Completion, completion_create_params
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat import completion_create_params as chat_params

from .models import CONTEXT, LAMP, LIT, TOKENIZER, TOOLS, plain, plain_ids, prompt, target
from .running import TOKENS, refused, text_of

both_ways = pytest.mark.parametrize("stream", [False, True])
ALONE = json.dumps(dict(speculative_config=dict(draft_length=2)))  # options of its own keep it from sharing passes
on_both_paths = pytest.mark.parametrize("path", [{}, dict(generation_config=ALONE)], ids=["shared", "alone"])


def schema_format(schema):
    return dict(type="json_schema", json_schema=dict(name="it", schema=schema))


@both_ways
@on_both_paths
def test_a_greedy_reply_is_plains(server, stream, path):
    assert text_of(server.ask(stream=stream, **path)) == plain()


@pytest.mark.parametrize(
    ("fields", "settings"),
    [
        (dict(temperature=1), dict(top_k=0)),
        (dict(temperature=None, top_p=0.8), dict(top_k=0, top_p=0.8)),
        (dict(temperature=1.5, top_k=5, min_p=0.1), dict(temperature=1.5, top_k=5, min_p=0.1)),
        (dict(temperature=1, top_k=-1, repetition_penalty=2), dict(top_k=0, repetition_penalty=2.0)),
        (dict(temperature=1.2, generation_config='{"do_sample": true}'), dict(temperature=1.2)),
        (dict(temperature=1, top_k=9, generation_config=ALONE, logprobs=True), dict(top_k=9)),
    ],
    ids=str,
)
def test_a_seed_gives_plains_sample(server, fields, settings):
    assert text_of(server.ask(seed=5, **fields)) == plain(seed=5, do_sample=True, **settings) != plain()


def test_without_a_word_on_sampling_the_models_config_decides(server):
    assert text_of(server.ask(temperature=None, seed=1)) == text_of(server.ask(temperature=1e-40)) == plain()
    assert text_of(server.ask(temperature=1)) != text_of(server.ask(temperature=1))


@both_ways
@on_both_paths
def test_a_stop_string_is_left_out(server, stream, path):
    whole = plain()
    assert text_of(server.ask(stop=["never", whole[8:11]], stream=stream, **path)) == whole[:8]
    assert text_of(server.ask(stop=whole[-2:] + "never", stream=stream, **path)) == whole


def test_the_reasons_and_the_counts(server):
    ids = plain_ids()
    stopped, cut = server.ask(generation_config=dict(eos_token_id=ids[5])), server.ask(max_completion_tokens=3)
    assert (stopped.choices[0].finish_reason, stopped.usage.completion_tokens) == ("stop", ids.index(ids[5]) + 1)
    assert (cut.choices[0].finish_reason, cut.usage.completion_tokens) == ("length", 3)
    assert cut.usage.total_tokens == 3 + cut.usage.prompt_tokens == 3 + prompt().input_ids.shape[1]


@on_both_paths
def test_penalties_count_the_replys_tokens(server, path):
    start, banned = prompt().input_ids.shape[1], plain_ids()[0]

    def reference(ids, scores):
        for token, count in collections.Counter(ids[0, start:].tolist()).items():
            scores[0, token] -= -0.7 * count + 1.9
        scores[0, banned] -= 100
        return scores

    reply = server.ask(frequency_penalty=-0.7, presence_penalty=1.9, logit_bias={banned: -100}, max_tokens=60, **path)
    assert text_of(reply) == plain(logits_processor=[reference], max_new_tokens=60)


@on_both_paths
def test_logprobs_are_the_models_own(server, path):
    reply = server.ask(logprobs=True, top_logprobs=3, temperature=1.7, repetition_penalty=1.5, seed=0, **path)
    ids = plain_ids(do_sample=True, temperature=1.7, repetition_penalty=1.5, top_k=0)
    logits = target()(torch.cat([prompt().input_ids, torch.tensor([ids])], 1)).logits[0, -len(ids) - 1 : -1]
    entries = reply.choices[0].logprobs.content
    assert len(entries) == len(ids)
    for entry, token, expected in zip(entries, ids, logits.log_softmax(-1).tolist(), strict=True):
        assert entry.token == bytes(entry.bytes).decode() == TOKENIZER.decode([token])
        assert entry.logprob == pytest.approx(expected[token], abs=1e-3)
        assert [one.logprob for one in entry.top_logprobs] == pytest.approx(sorted(expected)[:-4:-1], abs=1e-3)


def test_several_choices_streamed_or_not(server):
    fields = dict(n=3, temperature=1, seed=3, logprobs=True, stream_options=dict(include_usage=True))
    whole = ChatCompletion.model_validate(server.ask(**fields).to_dict(), strict=True)
    *chunks, last = (ChatCompletionChunk.model_validate(one.to_dict()) for one in server.ask(stream=True, **fields))
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert own[0].delta.role == "assistant" and own[-1].finish_reason == choice.finish_reason
        assert "".join(one.delta.content or "" for one in own) == choice.message.content
    assert len({choice.message.content for choice in whole.choices}) == 3
    assert not last.choices and last.usage.completion_tokens == whole.usage.completion_tokens == 3 * TOKENS
    assert whole.usage.prompt_tokens == prompt().input_ids.shape[1]


@on_both_paths
def test_a_second_turn_reads_neither_the_first_nor_its_reply(server, path):
    chat = [dict(role="user", content=f"A question that nobody else has asked {path}")]
    fields = dict(logit_bias=dict.fromkeys(range(3), -100), **path)  # a special token is no part of the text
    first = server.ask(messages=chat, **fields)
    chat += [first.choices[0].message.model_dump(), dict(role="user", content="Go on.")]
    assert server.ask(messages=chat, **fields).usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1
    assert first.usage.prompt_tokens_details.cached_tokens < first.usage.prompt_tokens - 10


@on_both_paths
def test_a_prediction_is_counted_and_changes_no_text(server, path):
    fields = dict(logit_bias=dict.fromkeys(range(3), -100), **path)
    whole = text_of(server.ask(**fields))
    reply = server.ask(prediction=dict(type="content", content=[dict(type="text", text=whole + "Extra")]), **fields)
    details = reply.usage.completion_tokens_details
    assert (text_of(reply), details.accepted_prediction_tokens, details.rejected_prediction_tokens) == (
        whole,
        TOKENS,
        5,
    )


@on_both_paths
@pytest.mark.parametrize("seed", range(3))
def test_a_schema_is_obeyed(server, seed, path):
    schema = dict(
        LIT, properties=LIT["properties"] | dict(word=dict(type="string", maxLength=4)), required=["lit", "word"]
    )
    reply = server.ask(response_format=schema_format(schema), max_tokens=200, temperature=1, seed=seed, **path)
    lit, word = json.loads(text_of(reply)).values()
    assert isinstance(lit, bool) and len(word) <= 4 and reply.choices[0].finish_reason == "stop"


def test_json_mode_writes_an_object(server):
    bias = {TOKENIZER.convert_tokens_to_ids(character): 20 for character in '}"'}
    reply = server.ask(response_format=dict(type="json_object"), logit_bias=bias, max_tokens=200)
    assert isinstance(json.loads(text_of(reply)), dict)


@pytest.mark.parametrize(
    "choice",
    [
        dict(type="function", function=dict(name="lamp")),
        dict(type="allowed_tools", allowed_tools=dict(mode="required", tools=TOOLS[:1])),
    ],
    ids=["named", "allowed"],
)
def test_a_forced_call(server, choice):
    fields = dict(
        messages=[dict(role="user", content="Hi")], tools=TOOLS, tool_choice=choice, parallel_tool_calls=False
    )
    whole = server.ask(max_tokens=200, **fields).choices[0]
    (call,) = whole.message.tool_calls
    assert (whole.finish_reason, whole.message.content, call.function.name) == ("tool_calls", None, "lamp")
    assert json.loads(call.function.arguments) in ({"lit": True}, {"lit": False})
    strict = [dict(type="function", function=dict(tool["function"], strict=True)) for tool in TOOLS]
    with server.client.chat.completions.stream(model="toy", temperature=0, **fields | dict(tools=strict)) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.function.arguments == call.function.arguments
    cut = server.ask(max_tokens=30, **fields).choices[0]
    assert cut.finish_reason == "length" and not cut.message.tool_calls


def test_what_the_model_is_told(server):
    def count(*messages, **fields):
        return server.ask(
            messages=[*messages, dict(role="user", content="Hi")], max_tokens=1, **fields
        ).usage.prompt_tokens

    assert count(dict(role="developer", content="Be brief")) == count(dict(role="system", content="Be brief"))
    assert count(tools=TOOLS) > count(tools=TOOLS[:1]) > count(tools=TOOLS, tool_choice="none") == count(tools=[])
    assert count(chat_template_kwargs=dict(lead="Well")) == count() + 4
    call = dict(id="1", type="function", function=dict(name="lamp", arguments='{"lit": true}'))
    spelt = '<tool_call>\n{"name": "lamp", "arguments": {"lit": true}}\n</tool_call>'
    assert count(dict(role="assistant", tool_calls=[call])) == count(dict(role="assistant", content=spelt))


@pytest.mark.parametrize(
    "fields",
    [
        dict(stop=[], logit_bias={}, n=1, tools=[], logprobs=False, top_logprobs=0, audio=None),
        dict(user="me", metadata=dict(a="b"), store=False, service_tier="auto", modalities=["text"]),
        dict(generation_config='{"_from_model_config": true, "pad_token_id": 0, "top_k": null, "use_cache": null}'),
        dict(model="org/other", response_format=dict(type="text"), reasoning_effort="none", seed=-1, stop=""),
        dict(tools=[dict(type="function", function=dict(LAMP, strict=None, description=None))], tool_choice="none"),
        dict(tools=TOOLS, tool_choice=dict(type="allowed_tools", allowed_tools=dict(mode="auto", tools=[]))),
    ],
    ids=str,
)
def test_values_that_change_nothing(server, fields):
    reply = server.ask(**fields)
    assert text_of(reply) == plain() and reply.model == "toy"


def image(url):
    return [dict(role="user", content=[dict(type="image_url", image_url=dict(url=url))])]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("model", "another"),
        ("messages", []),
        ("messages", [dict(role="wizard", content="Hi")]),
        ("messages", [dict(role="user")]),
        ("messages", [dict(role="user", content="Hi", images=["AAAA"])]),
        ("messages", [dict(role="user", content=[dict(type="file", file={})])]),
        ("messages", [dict(role="user", content="long " * 1_000_000)]),
        ("messages", [dict(role="user", content="a" * CONTEXT)]),
        ("messages", image("data:image/png;base64,AAAA")),
        ("max_tokens", 0),
        ("temperature", 2.5),
        ("temperature", "hot"),
        ("n", 1000),
        ("stop", [1]),
        ("top_logprobs", 2),
        ("logit_bias", {"96": 1}),
        ("logit_bias", {"the": 1}),
        ("store", True),
        ("modalities", ["audio"]),
        ("reasoning_effort", "high"),
        ("tools", [dict(type="custom", custom=dict(name="any"))]),
        ("tools", [dict(type="function", function=dict(name="f", strict=True, parameters={"not": {}}))]),
        ("tool_choice", "required"),
        ("tool_choice", dict(type="function", function=dict(name="missing"))),
        ("response_format", dict(type="json_schema")),
        ("response_format", schema_format(dict(type="nothing"))),
        ("response_format", schema_format(dict(type="array", uniqueItems=True))),
        ("response_format", schema_format(dict(properties=3))),
        ("chat_template_kwargs", dict(chat_template="{{ 1 }}")),
        ("generation_config", "{"),
        ("generation_config", "[" * 10_000),
        ("generation_config", '{"custom_generate": "folder"}'),
        ("generation_config", '{"assistant_model": "folder"}'),
        ("generation_config", '{"speculative_config": {"draft": "self"}}'),
        ("generation_config", '{"speculative_config": {"draft_length": 1000}}'),
        ("generation_config", '{"suppress_tokens": [96]}'),
        ("generation_config", json.dumps(dict(suppress_tokens=list(range(96))))),
        ("generation_config", json.dumps(dict(suppress_tokens=list(range(1, 96)), bad_words_ids=[[0]]))),
        ("generation_config", '{"bad_words_ids": []}'),
        ("temprature", 1),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_field_is_named_before_a_stream_begins(server, name, value):
    with refused(name):
        server.ask(stream=True, **{name: value})


def test_no_field_of_openais_takes_nonsense_in_silence(server):
    routes = {
        "/v1/chat/completions": (chat_params, dict(messages=[dict(role="user", content="Hi")])),
        "/v1/completions": (completion_create_params, dict(prompt="Hi")),
    }
    for path, (params, body) in routes.items():
        for name in params.CompletionCreateParamsBase.__annotations__:
            status, text = server.fetch(path, body | dict(max_tokens=1) | {name: [[{}]]})
            assert status == 400 and json.loads(text)["error"]["param"].startswith(name)


def test_completions(server):
    text, create = "<s>user: Hello</s><s>assistant: ", server.client.completions.create
    fields = dict(model="toy", max_tokens=TOKENS, temperature=0)
    reply = create(prompt=[text, "<s>user: Bye</s><s>assistant: "], n=2, **fields)
    assert [choice.text for choice in reply.choices] == [plain(), plain(), plain("Bye"), plain("Bye")]
    assert (
        "".join(one.choices[0].text for one in create(prompt=text, echo=True, stream=True, **fields)) == text + plain()
    )
    reply = Completion.model_validate(create(prompt=prompt().input_ids[0].tolist(), logprobs=2, **fields).to_dict())
    logprobs = reply.choices[0].logprobs
    assert logprobs.token_logprobs == [max(top.values()) for top in logprobs.top_logprobs]
    assert logprobs.text_offset[:2] == [len(text), len(text) + 1] and reply.choices[0].text == plain()
    for name, value in dict(suffix="end", best_of=2, prompt=[96], echo=True).items():
        with refused(name):
            create(**dict(fields, prompt=text, logprobs=1) | {name: value})
    with refused("prompt"):
        create(prompt="", **fields)


def test_transformers_chat(server, monkeypatch, tmp_path):
    from transformers.cli.chat import Chat

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\nn\n!save\n!exit\n"))  # "n": do not continue the reply
    Chat("toy", f"{server.url}/v1", ["do_sample=False", f"max_new_tokens={TOKENS}"], user="me", save_folder=tmp_path)
    (saved,) = tmp_path.glob("toy/chat_*.json")
    assert [turn["content"] for turn in json.loads(saved.read_text())["chat_history"]] == ["Hello", plain()]
