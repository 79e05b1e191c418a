"""`hf-specsample serve` on a free loopback port: in a process of its own, or on a thread, which starts sooner."""

import argparse
import contextlib
import json
import os
import queue
import re
import signal
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from concurrent.futures import Future
from unittest import mock

import openai
import pytest

import hf_specsample
from hf_specsample.plugin.checkpoints.checkpoint import Checkpoint
from hf_specsample.tools.cli import serve
from hf_specsample.tools.serving import server as servers

from ... import toys

TOKENS = 24
PATIENCE = 600  # seconds: only a hang should reach it


class Server:
    def __init__(self, process):
        self.process, self._lines, self.seen = process, queue.Queue(), []
        self.reader = threading.Thread(target=self._read, daemon=True)
        self.reader.start()

    def expect(self, pattern):
        """The match in the next line of the log that has one."""
        while (line := self._lines.get(timeout=PATIENCE)) is not None:
            self.seen.append(line)
            if match := re.search(pattern, line):
                return match
        raise AssertionError(f"the server ended before it wrote {pattern!r}:\n{''.join(self.seen)}")

    def _read(self):
        for line in self.process.stdout:
            self._lines.put(line)
        self._lines.put(None)


@contextlib.contextmanager
def serving(*flags):
    command = [sys.executable, "-m", "hf_specsample.tools.cli", "serve", "--port", "0", *map(str, flags)]
    pipes = dict(stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    with subprocess.Popen(command, **pipes) as process:
        server = Server(process)
        try:
            server.url = server.expect(r"serve it at (\S+)")[1]
            server.expect("^Ready")
            yield server
        finally:
            process.send_signal(signal.SIGTERM if os.name == "nt" else signal.SIGINT)
            try:
                process.wait(PATIENCE)
            finally:
                process.kill()
                server.reader.join()


class Running:
    def __init__(self, url):
        self.url = url
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, timeout=PATIENCE)

    def ask(self, content="Hello", **fields):
        """Fields that the client does not know go as they are."""
        messages = [dict(role="user", content=content)]
        stream = fields.pop("stream", False)
        fields = dict(model=None, messages=messages, max_tokens=TOKENS, temperature=0) | fields
        return self.client.chat.completions.create(model="", messages=[], stream=stream, extra_body=fields)

    def fetch(self, path, body=None, **headers):
        """The status and the text."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        try:
            response = urllib.request.urlopen(urllib.request.Request(self.url + path, data, headers), timeout=PATIENCE)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            self.headers = response.headers
            return response.status, response.read().decode()

    def metric(self, name):
        return float(re.search(rf"^hf_specsample_{re.escape(name)} (.*)", self.fetch("/metrics")[1], re.MULTILINE)[1])


@contextlib.contextmanager
def started(*flags):
    if why_not := _why_no_server():
        pytest.skip(why_not)
    serve.add_arguments(parser := argparse.ArgumentParser())
    args, ready = parser.parse_args(["--port", "0", "--device-map", "cpu", *map(str, flags)]), Future()

    class Announced(servers.Server):
        def run(self):
            ready.set_result(self)
            super().run()

    def run():
        try:
            serve.run(args)
        except BaseException as error:
            ready.set_exception(error)

    with mock.patch.object(servers, "Server", Announced), mock.patch.object(serve.terminal, "show"):
        (thread := threading.Thread(target=run, daemon=True)).start()
        server = ready.result(PATIENCE)
    running = Running("http://{}:{}".format(*server._listener.getsockname()))
    running.worker = server._worker
    try:
        yield running
    finally:
        running.client.close()
        server.drain()
        thread.join(PATIENCE)


def _why_no_server():
    try:
        serve.compat.require_server()
    except ImportError as error:
        return str(error)


def text_of(reply):
    if isinstance(reply, openai.Stream):
        return "".join(chunk.choices[0].delta.content or "" for chunk in reply if chunk.choices)
    return reply.choices[0].message.content


@contextlib.contextmanager
def refused(name):
    with pytest.raises(openai.BadRequestError) as caught:
        yield
    assert name in caught.value.body["message"]


def assert_served_with_drafts(*flags):
    """At a fixed length lookup is off, so whatever is drafted comes from the draft that `flags` name."""
    checkpoint, inputs = Checkpoint.find(flags[flags.index("--target") + 1]), toys.prompts(30)
    output = checkpoint.load().generate(**inputs, max_new_tokens=TOKENS, do_sample=False)
    expected = checkpoint.tokenizer().decode(output[0, 30:], skip_special_tokens=True)
    with started(*flags, "--draft-length", 2) as server:
        reply = server.client.completions.create(model=None, prompt=inputs["input_ids"][0].tolist(), max_tokens=TOKENS)
        worker = server.worker
        stats = worker._request.stats if worker._shares else hf_specsample.last_stats(worker._model)
    assert reply.choices[0].text == expected and stats.drafted and stats.fallback is None
