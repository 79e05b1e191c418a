"""The memory of `hf-specsample serve` over many requests to a toy model. Needs the `serve` extra."""

import argparse
import contextlib
import itertools
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil

from hf_specsample.tools.cli import values
from hf_specsample.tools.text.tables import aligned
from tests import toys

KINDS: list[dict] = [
    dict(temperature=0),
    dict(temperature=1, n=2, logprobs=True, top_logprobs=3),
    dict(temperature=1, stream=True, max_tokens=300),
    dict(response_format=dict(type="json_object"), presence_penalty=1),
    dict(stop=["a"], prediction=dict(type="content", content="A guess")),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=values.positive_int, default=1000)
    parser.add_argument("--no-prefix-cache", action="store_true", help="with one, memory grows until it is full")
    args = parser.parse_args()
    _memory(args.requests, ["--no-prefix-cache"] * args.no_prefix_cache)


def _memory(requests: int, flags: list[str]) -> None:
    """Eight clients send each of the `KINDS` in turn, with prompts that differ but grow no longer."""
    with tempfile.TemporaryDirectory() as folder:
        names = [f"{folder}/target", f"{folder}/draft"]
        for name, model in zip(names, toys.pair(**toys.WIDE, head_dim=64), strict=True):
            model.save_pretrained(name)
            toys.tokenizer(chat=True).save_pretrained(name)
        with _server(*names, *flags) as (client, process), ThreadPoolExecutor(8) as clients:

            def ask(number: int) -> None:
                messages = [dict(role="user", content=f"Request {number:05}. " * (1 + number % 9))]
                fields = dict(model=names[0], messages=messages, max_tokens=16) | KINDS[number % len(KINDS)]
                if isinstance(reply := client.chat.completions.create(**fields), openai.Stream):
                    with reply:
                        list(itertools.islice(reply, 4))  # and hang up

            rows, step = [["requests", "resident, MB"]], max(requests // 10, 1)
            for start in range(0, requests, step):
                list(clients.map(ask, range(start, start + step)))
                rows.append([str(start + step), f"{process.memory_info().rss / 1e6:.1f}"])
    print(aligned(rows))


@contextlib.contextmanager
def _server(target: str, draft: str, *flags: str) -> Iterator[tuple[openai.OpenAI, psutil.Process]]:
    """On a free loopback port. It holds the first request until it has loaded."""
    command = [sys.executable, "-m", "hf_specsample.tools.cli", "serve", "--port", "0"]
    command += ["--target", target, "--draft", draft, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            if not (line := server.stdout.readline()):
                raise SystemExit("the server did not start")
            yield openai.OpenAI(base_url=line.split()[-1], api_key="unused", max_retries=0), psutil.Process(server.pid)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
