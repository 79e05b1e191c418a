"""Who may call the server, and what the command line refuses."""

import contextlib
import http.client
import json
import socket

import openai
import pytest
import transformers as tf
from starlette.datastructures import Headers

from hf_specsample.runners import compat
from hf_specsample.tools.cli import serve
from hf_specsample.tools.cli.main import main
from hf_specsample.tools.serving import gate
from hf_specsample.tools.serving.errors import ApiError
from hf_specsample.tools.serving.gate import Access

from .models import TEMPLATE, plain, prompt
from .running import refused, started, text_of

pytest.importorskip("transformers", minversion="5.25")

CHAT, BODY = "/v1/chat/completions", dict(messages=[dict(role="user", content="Hi")], max_tokens=2)
PAGE = "https://page.example"


def test_its_names(server):
    assert [model.id for model in server.client.models.list()] == ["toy", "org/other"]
    assert server.client.models.retrieve("org/other").id == "org/other"
    with pytest.raises(openai.NotFoundError):
        server.client.models.retrieve("another")


@pytest.mark.parametrize(
    ("path", "body", "headers", "status"),
    [
        (CHAT, BODY, dict(Origin=PAGE), 403),
        (CHAT, BODY, dict(Origin="null"), 403),
        (CHAT, BODY, dict(Host="page.example", Origin="http://page.example"), 403),
        ("/v1/models", None, dict(Host="localhost.page.example"), 403),
        (CHAT, b" " * 8_000_001, {}, 413),
        (CHAT, b"{", {}, 400),
        (CHAT, b"[" * 10_000, {}, 400),
        (CHAT, [], {}, 400),
        (CHAT, dict(messages=[dict(role="user", content="\ud800")]), {}, 400),
        (CHAT, None, {}, 405),
        ("/v1/audio/transcriptions", b"", {}, 400),
        ("/reset", {}, {}, 404),
        ("/docs", None, {}, 404),
        ("/openapi.json", None, {}, 404),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_refusal_has_openais_shape(server, path, body, headers, status):
    answer, text = server.fetch(path, body, **headers)
    assert answer == status and json.loads(text)["error"].keys() == {"message", "type", "param", "code"}


def test_a_large_body_is_refused_before_it_is_sent(server):
    with contextlib.closing(http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=60)) as connection:
        connection.request("POST", CHAT, headers={"Content-Length": str(10**10)})
        response = connection.getresponse()
        assert response.status == 413 and b"--max-body-size" in response.read()


def test_a_body_that_never_comes_gives_up_its_place(server, monkeypatch):
    monkeypatch.setattr(gate, "SILENCE", 0.01)
    with contextlib.closing(http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=60)) as connection:
        connection.request("POST", CHAT, headers={"Content-Length": "10"})
        assert connection.getresponse().status == 408


def test_a_large_body_of_no_stated_length_is_refused(server):
    with contextlib.closing(http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=60)) as connection:
        for chunks, status in [([b" " * 10**6] * 20, 413), ([json.dumps(BODY).encode()], 200)]:
            connection.request("POST", CHAT, iter(chunks))
            response = connection.getresponse()
            assert response.status == status and json.load(response)


def test_a_stream_ends_with_done_and_is_counted(server):
    requests = f'requests_total{{route="{CHAT}",status="200"}}'
    server.ask()
    tokens, before = server.metric("completion_tokens_total"), server.metric(requests)
    assert server.fetch(CHAT, BODY | dict(stream=True), Host="localhost:1")[1].endswith("}\n\ndata: [DONE]\n\n")
    assert server.metric("completion_tokens_total") == tokens + 2
    assert server.metric(requests) == before + 1


def test_a_key_and_a_page_that_is_allowed(folder, monkeypatch):
    monkeypatch.setenv(serve.API_KEY, "sesame")
    with started("--target", folder / "target", "--enable-cors", PAGE) as server:
        with pytest.raises(openai.AuthenticationError):
            server.ask()
        assert [server.fetch(path)[0] for path in ("/health", "/metrics", "/v1/models")] == [200, 401, 401]
        server.client.api_key = "sesame"
        assert text_of(server.ask()) == plain()
        assert server.fetch(CHAT, BODY, Origin="https://other.example", Authorization="Bearer sesame")[0] == 403
        assert server.fetch(CHAT, BODY, Origin=PAGE, Authorization="Bearer sesame")[0] == 200
        assert server.headers["Access-Control-Allow-Origin"] == PAGE


@pytest.mark.parametrize(
    ("settings", "host", "is_allowed"),
    [
        ({}, "[::1]:8000", True),
        ({}, "192.0.2.1", False),
        ({}, "[", False),
        (dict(origins=["*"]), "page.example", True),
        (dict(origins=[PAGE]), "page.example", True),
        (dict(is_local=False), "192.0.2.1:8000", True),
        (dict(is_local=False), "page.example", False),
        (dict(is_local=False, api_key="key"), "page.example", True),
    ],
)
def test_the_names_that_a_server_answers_to(settings, host, is_allowed):
    try:
        Access(1, 1, **settings).check(Headers(dict(host=host, authorization="Bearer key")), CHAT)
    except ApiError as error:
        assert not is_allowed and error.status == 403
    else:
        assert is_allowed


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--target", "./missing"], "neither a folder"),
        (["--target", "t5"], "is an encoder-decoder model"),
        (["--draft-length", "999"], "draft_length must be"),
        (["--port", "65536"], "a port from 0"),
        (["--host", ""], "--host is empty"),
        (["--host", "0.0.0.0"], "give --api-key"),
        (["--api-key", ""], "the API key is empty"),
        (["--chat-template", "missing.jinja"], "neither a file nor a template"),
        (["--chat-template", "{% if"], "TemplateSyntaxError"),
    ],
)
def test_bad_input_is_one_line_before_anything_listens(folder, monkeypatch, capsys, flags, cause):
    monkeypatch.chdir(folder)
    monkeypatch.delenv(serve.API_KEY, raising=False)
    monkeypatch.setattr(socket, "create_server", None)
    tf.T5Config().save_pretrained("t5")
    assert main(["serve", "--port", "0", "--target", "target", *flags])
    error = capsys.readouterr().err
    assert cause in error and error.count("\n") == 1


def test_a_port_in_use_is_named_before_the_model_loads(folder, monkeypatch, capsys):
    monkeypatch.setattr(serve.loading, "load", None)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "--target", str(folder / "target"), "--port", str(taken.getsockname()[1])]) == 1
    assert "cannot listen on 127.0.0.1" in capsys.readouterr().err


def test_an_older_transformers_is_told_which_release_it_needs(monkeypatch, capsys):
    monkeypatch.setattr(compat.tf, "__version__", "5.24.1")
    assert main(["serve", "--port", "0", "--target", "unused"]) == 1
    assert "needs transformers 5.25 or later" in capsys.readouterr().err


def test_the_flags_of_the_first_release(folder):
    flags = "--draft-length 2 --verification block --lookup --no-fast-kernels --dtype float32 --seed 1"
    flags += ' --max-model-len 60 --enable-cors --chat-template-kwargs {"lead":"Well"}'
    texts = []
    for _ in range(2):
        with started("--target", folder / "target", "--chat-template", TEMPLATE, *flags.split()) as server:
            texts.append(text_of(server.ask(temperature=1)))
            assert server.ask().usage.prompt_tokens == prompt().input_ids.shape[1] + len("Well")
            assert text_of(server.ask(chat_template_kwargs=dict(lead=""))) == plain()
            assert server.fetch(CHAT, BODY, Origin=PAGE)[0] == 200
            with refused("messages"):
                server.ask("a" * 60)
    assert texts[0] == texts[1]
