"""One real server, called with the official client."""

import contextlib
import io
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from hf_specsample.runners import compat

from ... import toys
from .running import PATIENCE, serving

try:
    compat.require_server()
except ImportError as error:
    pytest.skip(str(error), allow_module_level=True)

import openai

TOKENS, CONTEXT = 24, 100_000
STATS = r"Reply in \S+ s: (\d+) tokens in (\d+) rounds .* (\d+) of \d+ drafted"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, model in zip(["target", "draft"], toys.pair(max_position_embeddings=CONTEXT), strict=True):
        model.save_pretrained(folder / name)
        toys.tokenizer(chat=True).save_pretrained(folder / name)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    models = ["--target", folder / "target", "--draft", folder / "draft", "--device-map", "cpu"]
    with serving(*models, "--draft-length", 3, "--verification", "coupled") as server:
        yield server
    assert server.process.returncode == 130


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=server.url, api_key="unused", max_retries=0, timeout=PATIENCE) as client:
        yield client


@pytest.fixture
def ask(client, folder):
    def ask(text="Hello", settings=None, **options):
        body = {} if settings is None else {"generation_config": json.dumps(settings)}
        options = dict(model=str(folder / "target"), max_tokens=TOKENS, extra_body=body) | options
        return client.chat.completions.create(messages=[{"role": "user", "content": text}], **options)

    return ask


def text_of(reply):
    if isinstance(reply, openai.Stream):
        return "".join(chunk.choices[0].delta.content or "" for chunk in reply)
    return reply.choices[0].message.content


def plain(text="Hello", seed=0, **settings):
    tokenizer = toys.tokenizer(chat=True)
    chat = [{"role": "user", "content": text}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    model = toys.causal_lm(max_position_embeddings=CONTEXT)
    torch.manual_seed(seed)
    output = model.generate(**inputs, max_new_tokens=TOKENS, tokenizer=tokenizer, **settings)
    return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


@contextlib.contextmanager
def refused(cause):
    with pytest.raises(openai.BadRequestError) as caught:
        yield
    assert cause in caught.value.response.json()["detail"]


def next_stats(server):
    """New tokens, rounds and accepted tokens. Each test reads the lines of all its replies."""
    return tuple(map(int, server.expect(STATS).groups()))


def test_it_listens_on_loopback_and_lists_its_one_model(server, client, folder):
    assert server.url.startswith("http://127.0.0.1:")
    assert [model.id for model in client.models.list()] == [str(folder / "target")]


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_is_plains_and_its_stats_are_logged(server, ask, stream):
    assert text_of(ask(stream=stream)) == plain()
    tokens, rounds, accepted = next_stats(server)
    assert tokens == TOKENS and rounds < TOKENS and accepted


@pytest.mark.parametrize("stream", [False, True])
def test_a_seed_gives_plains_sample(server, ask, stream):
    reply = ask(settings=dict(do_sample=True), temperature=1.2, top_p=0.9, seed=5, stream=stream)
    assert text_of(reply) == plain(seed=5, do_sample=True, temperature=1.2, top_p=0.9) != plain()
    assert next_stats(server)[2]


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_ends_the_reply(server, ask, stream):
    stop = plain()[8:10]
    assert text_of(ask(stop=[stop], stream=stream)) == plain(stop_strings=[stop]) != plain()
    assert next_stats(server)[0] < TOKENS


def test_a_request_may_set_the_options(server, ask):
    assert text_of(ask(settings=dict(speculative_config=dict(draft_length=0)))) == plain()
    assert next_stats(server) == (TOKENS, TOKENS, 0)


def test_a_bare_prompt_and_the_responses_endpoint(server, client, folder):
    model, prompt = str(folder / "target"), "<s>user: Hello</s><s>assistant: "
    assert client.completions.create(model=model, prompt=prompt, max_tokens=TOKENS).choices[0].text == plain()
    assert client.responses.create(model=model, input="Hello", max_output_tokens=TOKENS).output_text == plain()
    assert next_stats(server)[2] and next_stats(server)[2]


def test_eight_clients_at_once_each_get_their_own_reply(server, ask):
    def sampled(number):
        return text_of(ask(f"Client {number}", dict(do_sample=True), seed=number, stream=number % 2 == 0))

    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(sampled, range(8)))
    assert replies == [plain(f"Client {number}", number, do_sample=True) for number in range(8)]
    assert len(set(replies)) == 8 and all(next_stats(server)[2] for _ in replies)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_stops_its_generation(server, ask, stream):
    endless = CONTEXT - 100
    if stream:
        with ask(max_tokens=endless, stream=True) as reply:
            assert next(chunk for chunk in reply if chunk.choices[0].delta.content)
    else:
        with pytest.raises(openai.APITimeoutError):
            ask(max_tokens=endless, timeout=1.5)
    assert next_stats(server)[0] < endless
    assert ("the client hung up" in server.seen[-1]) == stream
    assert text_of(ask()) == plain() and next_stats(server)[0] == TOKENS


def test_a_request_cannot_name_another_model_or_draft(ask, folder):
    other = str(folder / "draft")
    with refused("pinned to"):
        ask(model=other)
    for settings in (dict(speculative_config=dict(draft=other)), dict(custom_generate=other)):
        with refused("a request cannot"):
            ask(settings=settings)
        with pytest.raises(openai.APIError):
            text_of(ask(settings=settings, stream=True))


@pytest.mark.parametrize("path", ["/reset", "/v1/systemone", "/docs", "/openapi.json"])
def test_an_undocumented_route_does_not_exist(server, client, ask, path):
    with pytest.raises(openai.NotFoundError):
        client.post(server.url.removesuffix("/v1") + path, cast_to=object, body={})
    assert text_of(ask()) == plain() and next_stats(server)[0] == TOKENS


def test_a_request_may_set_plain_template_values_only(server, ask):
    reply = ask(extra_body=dict(chat_template_kwargs=dict(enable_thinking=False, effort="low")))
    assert text_of(reply) == plain() and next_stats(server)[0] == TOKENS
    with refused("cannot set chat_template"):
        ask(extra_body=dict(chat_template_kwargs=dict(chat_template="other")))


def test_a_bad_setting_is_a_bad_request_and_the_server_goes_on(server, ask):
    with refused("max_new_tokens"):
        ask(max_tokens=-1)
    assert text_of(ask()) == plain() and next_stats(server)[0] == TOKENS


def test_transformers_chat(server, folder, monkeypatch):
    from transformers.cli.chat import Chat

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\nn\n!save\n!exit\n"))  # "n": do not continue the reply
    flags = ["do_sample=False", f"max_new_tokens={TOKENS}"]
    Chat(str(folder / "target"), server.url, flags, user="user")
    (saved,) = (folder / "target").glob("chat_*.json")  # it saves under the model's name
    assert [turn["content"] for turn in json.loads(saved.read_text())["chat_history"]] == ["Hello", plain()]
    assert next_stats(server)[2]
