"""A streamed reply through `hf-specsample serve`, against the same call in Python. Needs the `serve` extra."""

import argparse
import contextlib
import subprocess
import sys
from collections.abc import Iterator
from statistics import geometric_mean, median

import openai

import hf_specsample
from hf_specsample.tools.bench import builtin, workload
from hf_specsample.tools.bench.modes import tuned
from hf_specsample.tools.bench.timing import take_turns, time_call
from hf_specsample.tools.cli import values
from hf_specsample.tools.text.tables import aligned

from .timer import timed

PROMPTS = 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-new-tokens", type=values.positive_int, default=64)
    parser.add_argument("--repeats", type=values.positive_int, default=3)
    args = parser.parse_args()

    with _client(args.target, args.draft) as client:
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


@contextlib.contextmanager
def _client(target: str, draft: str) -> Iterator[openai.OpenAI]:
    """Of a server on a free loopback port, which holds the first request until it has loaded."""
    command = [
        sys.executable,
        "-m",
        "hf_specsample.tools.cli",
        "serve",
        "--target",
        target,
        "--draft",
        draft,
        "--port",
        "0",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            if not (line := server.stdout.readline()):
                raise SystemExit("the server did not start")
            yield openai.OpenAI(base_url=line.split()[-1], api_key="unused")
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
