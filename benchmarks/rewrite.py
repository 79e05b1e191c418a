"""A file rewritten with a small change: with no draft, with lookup from the prompt, and given its prediction.

python -m benchmarks.rewrite
"""

import argparse
from pathlib import Path

import transformers as tf

import hf_specsample
from hf_specsample.engine.planning import clock
from hf_specsample.prompts import Example
from hf_specsample.tools.bench import workload
from hf_specsample.tools.bench.modes import LOOKUP_ALONE, OFF, Mode
from hf_specsample.tools.bench.timing import take_turns, time_call
from hf_specsample.tools.text.tables import markdown

WARM_UP_TOKENS = 16


def parse_arguments(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--file", type=Path, default=Path(clock.__file__), help="default: one of 61 lines")
    parser.add_argument("--change", default="Rename `_marks` to `_times`.")
    return parser.parse_args(argv)


def main(argv=None):
    args = parse_arguments(argv)
    tf.logging.set_verbosity_error()
    target, _, tokenizer = hf_specsample.load_pair(args.target)
    text = args.file.read_text(encoding="utf-8")
    predicted = tokenizer.encode(text, add_special_tokens=False)
    question = f"```python\n{text}```\n\n{args.change} Reply with the whole file, and change nothing else."
    prompt = Example([{"role": "user", "content": question}], origin="the file").encode(tokenizer)
    given = Mode("prediction", arguments={"speculative_config": {}, "predicted_ids": [predicted]})

    def measure(mode, job):
        ids, tokens = job
        return time_call(target, mode, workload.padded([ids], target, padding=0) | dict(max_new_tokens=tokens), seed=0)

    job, warm_up = (prompt, len(predicted) + WARM_UP_TOKENS), (prompt[-WARM_UP_TOKENS:], WARM_UP_TOKENS)
    (trial,) = take_turns(measure, [OFF, LOOKUP_ALONE, given], [job], warm_up=warm_up)
    off = trial.runs[OFF]
    changed = set(tokenizer.decode(off.tokens[0]).splitlines()) - set(text.splitlines())
    print(f"{len(off.tokens[0])} tokens, with {len(changed)} lines that are not in the file")
    rows = [["Mode", "Decoding, tokens/s", "Over off", "Tokens a round", "Same text"]]
    for mode, run in trial.runs.items():
        figures = run.tokens_per_second, run.tokens_per_second / off.tokens_per_second, run.stats.tokens_per_round
        rows.append([mode.name, *(f"{figure:.2f}" for figure in figures), str(run.tokens == off.tokens)])
    print(markdown(rows))


if __name__ == "__main__":
    main()
