"""Many requests at once, and those that go wrong."""

import contextlib
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import openai
import pytest

from hf_specsample.engine.target import Target
from hf_specsample.tools.serving.scores import Penalties

from .models import plain
from .running import PATIENCE, Running, serving, started, text_of


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def endless(server, **fields):
    stream = server.ask(max_tokens=None, stream=True, **fields)
    next(chunk for chunk in stream if chunk.choices[0].delta.content)
    return stream


def test_fifty_clients_at_once_each_get_the_text_that_they_would_get_alone(server):
    def settings(number):
        return dict(temperature=0.5 + number / 50, top_k=number) if number % 3 else {}

    def question(number):
        return "A shared start. " * (number % 4) + f"Client {number}"

    def served(number):
        return text_of(server.ask(question(number), seed=number, stream=number % 2 == 0, **settings(number)))

    with endless(server), ThreadPoolExecutor(50) as pool:
        replies = list(pool.map(served, range(50)))
        assert server.metric("replies_running") == 1  # so they went beside it
    assert replies == [plain(question(n), n, do_sample=bool(n % 3), **settings(n)) for n in range(50)]


@pytest.mark.parametrize("path", [{}, dict(generation_config=dict(speculative_config=dict(lookup=False)))], ids=str)
@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_stops_its_generation(server, stream, path):
    before = server.metric("completion_tokens_total")
    if stream:
        endless(server, **path).close()
    else:
        server.client.timeout = 0.3
        with pytest.raises(openai.APITimeoutError):
            server.ask(max_tokens=None, **path)
        server.client.timeout = PATIENCE
    assert text_of(server.ask()) == plain()
    wait_for(lambda: not server.metric("replies_running"))
    assert server.metric("completion_tokens_total") - before < 10_000


def test_a_reply_that_fails_costs_the_others_nothing(server, monkeypatch, survived):
    monkeypatch.setattr(Penalties, "__call__", lambda *_: 1 / 0)
    with server.ask(max_tokens=300, stream=True) as other:
        with pytest.raises(openai.InternalServerError):
            server.ask(presence_penalty=1)
        with pytest.raises(openai.APIError, match="ZeroDivisionError"):
            text_of(server.ask(presence_penalty=1, stream=True))
        *_, last = server.client.responses.create(
            model="toy", input="Hi", stream=True, extra_body=dict(presence_penalty=1)
        )
        assert last.type == "response.failed" and text_of(other) == plain(max_new_tokens=300)


@pytest.mark.parametrize("error", [MemoryError, ValueError])
def test_the_server_outlives_a_pass_that_fails(server, monkeypatch, survived, error):
    with monkeypatch.context() as patch, pytest.raises(openai.InternalServerError):
        patch.setattr(Target, "score", mock.Mock(side_effect=error))
        server.ask()
    assert text_of(server.ask()) == plain()


def test_a_short_request_does_not_wait_for_a_long_prompt(server, monkeypatch):
    read, prompts = Target.read, []

    def noted(target, excerpt):
        wait_for(lambda: prompts or not server.worker._inbox.empty())  # the short one comes during the first piece
        prompts.extend(text.prompt for text in excerpt.texts)
        return read(target, excerpt)

    monkeypatch.setattr(Target, "read", noted)
    with server.ask("A long one. " * 300, max_tokens=1, stream=True) as long:
        wait_for(lambda: server.metric("replies_running"))
        assert text_of(server.ask()) == plain()
        assert text_of(long) == plain("A long one. " * 300, max_new_tokens=1)
    assert prompts[0] == prompts[2] == prompts[-1] > prompts[1]


def test_a_reply_goes_on_to_the_end_of_the_context(folder):
    with started("--target", folder / "target", "--max-model-len", 1100, "--no-prefix-cache") as server:
        replies = [server.ask(max_tokens=None), server.ask("a" * 1070, max_tokens=5000)]
    for reply in replies:
        assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (1100, "length")
        assert not reply.usage.prompt_tokens_details.cached_tokens


def test_the_queue_has_a_limit(folder):
    with started("--target", folder / "target", "--max-requests", 2, "--max-batch-size", 1) as server:
        with endless(server), server.ask(stream=True):
            wait_for(lambda: server.metric("replies_waiting") == 1)
            with pytest.raises(openai.RateLimitError):
                server.ask()
            assert server.fetch("/health")[0] == 200
        wait_for(lambda: not server.metric("replies_running"))
        assert text_of(server.ask()) == plain()


def test_sigterm_lets_a_running_reply_end_and_the_log_has_no_text(folder):
    pytest.importorskip("transformers", minversion="5.25")
    with serving("--target", folder / "target", "--device-map", "cpu") as server:
        with Running(server.url.removesuffix("/v1")).ask(max_tokens=300, stream=True) as stream:
            first = next(chunk.choices[0].delta.content for chunk in stream if chunk.choices[0].delta.content)
            server.process.send_signal(signal.SIGTERM)
            assert first + text_of(stream) == plain(max_new_tokens=300)
        assert server.process.wait(PATIENCE) == 0
        server.expect(r"^Reply in \S+ s: 300 tokens, \d+ of them from drafts, for a prompt of \d+ with 0 cached$")
        assert "Hello" not in json.dumps(server.seen)


@pytest.mark.skipif(os.name == "nt", reason="it has no such signal")
def test_sigint_stops_a_server_that_a_shell_started_in_the_background(folder):
    pytest.importorskip("transformers", minversion="5.25")
    with contextlib.ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.SIG_IGN))
        server = stack.enter_context(serving("--target", folder / "target", "--device-map", "cpu"))
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(PATIENCE) is not None
