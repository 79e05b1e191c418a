"""What `hf-specsample serve` costs. Needs the `serve` extra.

time: a streamed reply, against the same call in Python. memory: the server's size over many requests to a toy model.
"""

import argparse
import contextlib
import itertools
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from statistics import geometric_mean, median

import openai
import psutil

import hf_specsample
from hf_specsample.tools.bench import builtin, workload
from hf_specsample.tools.bench.modes import tuned
from hf_specsample.tools.bench.timing import take_turns, time_call
from hf_specsample.tools.cli import values
from hf_specsample.tools.text.tables import aligned
from tests import toys

from .timer import timed

PROMPTS = 4
KINDS: list[dict] = [
    dict(temperature=0),
    dict(temperature=1, n=2, logprobs=True, top_logprobs=3),
    dict(temperature=1, stream=True, max_tokens=300),
    dict(response_format=dict(type="json_object"), presence_penalty=1),
    dict(stop=["a"], prediction=dict(type="content", content="A guess")),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", nargs="?", choices=("time", "memory"), default="time")
    parser.add_argument("--requests", type=values.positive_int, default=1000, help="for memory")
    parser.add_argument("--no-prefix-cache", action="store_true", help="for memory, which grows until that is full")
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-new-tokens", type=values.positive_int, default=64)
    parser.add_argument("--repeats", type=values.positive_int, default=3)
    args = parser.parse_args()
    if args.measure == "time":
        _time(args)
    else:
        _memory(args.requests, ["--no-prefix-cache"] * args.no_prefix_cache)


def _time(args: argparse.Namespace) -> None:
    with _server(args.target, args.draft, "--no-prefix-cache") as (client, _):  # the prompts are repeated
        model, draft, tokenizer = hf_specsample.load_pair(args.target, args.draft)

        def in_python(messages: list) -> str:
            inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
            arguments = dict(inputs.to(model.device), max_new_tokens=args.max_new_tokens, do_sample=False)
            run = time_call(model, tuned("draft", {"assistant_model": draft}), arguments, seed=0)
            return tokenizer.decode(run.tokens[0], skip_special_tokens=True)

        def served(messages: list) -> str:
            settings = dict(max_tokens=args.max_new_tokens, temperature=0, stream=True)
            chunks = client.chat.completions.create(model=args.target, messages=messages, **settings)
            return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

        ways, examples = [in_python, served], workload.select(builtin.EXAMPLES, PROMPTS)
        chats = [example.messages for example in examples]
        trials = list(take_turns(timed, ways, chats, repeats=args.repeats, warm_up=builtin.EXAMPLES[-1].messages))

    rows, ratios = [["prompt", "Python, s", "server, s", "server / Python", "same text"]], []
    for index, example in enumerate(examples):
        repeats = [trial.runs for trial in trials if trial.job == index]
        direct, through = (median(runs[way][1] for runs in repeats) for way in ways)
        texts = {text for runs in repeats for text, _ in runs.values()}
        ratios.append(through / direct)
        figures = (f"{figure:.2f}" for figure in (direct, through, ratios[-1]))
        rows.append([example.category, *figures, "yes" if len(texts) == 1 else "no"])
    print(aligned([*rows, ["mean", "", "", f"{geometric_mean(ratios):.2f}", ""]]))


def _memory(requests: int, flags: list[str]) -> None:
    """Eight clients send each of the `KINDS` in turn, with prompts that differ."""
    with tempfile.TemporaryDirectory() as folder:
        names = [f"{folder}/target", f"{folder}/draft"]
        for name, model in zip(names, toys.pair(**toys.WIDE, head_dim=64), strict=True):
            model.save_pretrained(name)
            toys.tokenizer(chat=True).save_pretrained(name)
        with _server(*names, *flags) as (client, process), ThreadPoolExecutor(8) as clients:

            def ask(number: int) -> None:
                messages = [dict(role="user", content=f"Request {number}. " * (1 + number % 9))]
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
