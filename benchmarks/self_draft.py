"""A model as its own draft: the copy's size and time, how often it is right, and the speed-up.

python -m benchmarks.self_draft
python -m benchmarks.self_draft --max-memory 1.5GB
python -m benchmarks.self_draft --target HuggingFaceTB/SmolLM3-3B --draft auto
"""

import argparse
import statistics

import torch
import transformers as tf

import hf_specsample
from hf_specsample.drafters import copy_obstacles
from hf_specsample.runners.cpu.rounding import rounded_model
from hf_specsample.runners.projections import projections_of
from hf_specsample.tools.bench import workload
from hf_specsample.tools.bench.builtin import EXAMPLES
from hf_specsample.tools.bench.modes import OFF, Mode
from hf_specsample.tools.bench.timing import take_turns, time_call
from hf_specsample.tools.text.tables import markdown

from .timer import seconds

AGREEMENT_LENGTH = 6
WARM_UP_TOKENS = 16


class Origins:
    """A streamer that counts the guesses that were right, and those that were wrong after right ones."""

    def __init__(self):
        self.accepted = self.recovered = 0

    def put_origins(self, origins):
        self.accepted += origins.count("accepted")
        self.recovered += origins.count("recovered")

    def put(self, tokens):
        pass

    def end(self):
        pass


def load(args, draft):
    placement = {"max_memory": {"cpu": args.max_memory}, "cache_tokens": args.cache_tokens} if args.max_memory else {}
    target, _, tokenizer = hf_specsample.load_pair(args.target, draft, **placement)
    return hf_specsample.disable(target), tokenizer


def inputs_of(target, prompt, tokens):
    return workload.padded([prompt], target, padding=0) | dict(max_new_tokens=tokens, do_sample=False)


def report_copy(target):
    layers = projections_of(target)
    if reason := copy_obstacles.in_target(target):
        raise SystemExit(reason)
    taken, size = seconds(rounded_model, target, bits=4), copy_obstacles.size_of(layers)
    share = size / (2 * target.num_parameters())
    print(f"The copy: {size / 1e6:.0f} MB, {share:.3f} of the weights at 16 bits, made in {taken:.1f} s", flush=True)


def report_agreement(target, prompts, tokens):
    origins, config = Origins(), {"draft": "self", "draft_length": AGREEMENT_LENGTH}
    for prompt in prompts.values():
        hf_specsample.generate(target, **inputs_of(target, prompt, tokens), speculative_config=config, streamer=origins)
    guesses = origins.accepted + origins.recovered
    print(f"It guessed the target's token {origins.accepted} times of {guesses}: {origins.accepted / guesses:.3f}")


def report_speed(undrafted_target, target, draft, prompts, tokens):
    def measure(mode, job):
        model = undrafted_target if mode == OFF else target
        return time_call(model, mode, inputs_of(model, *job), seed=0)

    drafted = Mode("auto", draft, arguments={"speculative_config": {"draft": draft}})
    jobs, rows = [(prompt, tokens) for prompt in prompts.values()], {}
    trials = take_turns(measure, [OFF, drafted], jobs, warm_up=(jobs[0][0], WARM_UP_TOKENS))
    for name, trial in zip(prompts, trials, strict=True):
        slow, fast = trial.runs[OFF], trial.runs[drafted]
        if fast.stats.fallback:
            raise SystemExit(fast.stats.fallback)
        speeds = [slow.tokens_per_second, fast.tokens_per_second]
        rows[name] = [*speeds, speeds[1] / speeds[0], slow.seconds / fast.seconds, fast.stats.tokens_per_round]
    rows["geometric mean"] = [statistics.geometric_mean(column) for column in zip(*rows.values(), strict=True)]
    heading = ["Prompt", "Undrafted, tokens/s", "Drafted, tokens/s", "Decoding", "Whole call", "Tokens a round"]
    print(markdown([heading, *([name, *(f"{value:.2f}" for value in row)] for name, row in rows.items())]))


def parse_arguments(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", choices=("self", "auto"), default="self", help="auto has lookup guess for the copy")
    parser.add_argument("--max-memory", help="for the target, its cache and the copy; undrafted, the target has it all")
    parser.add_argument("--cache-tokens", type=int, default=1024)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--agreement", action="store_true", help="count right guesses, in place of timing replies")
    return parser.parse_args(argv)


def main(argv=None):
    args = parse_arguments(argv)
    tf.logging.set_verbosity_error()
    tf.logging.disable_progress_bar()
    print(f"torch {torch.__version__}, transformers {tf.__version__}, {torch.get_num_threads()} threads")
    target, tokenizer = load(args, args.draft)
    report_copy(target)
    if args.agreement:
        report_agreement(target, dict(enumerate(example.encode(tokenizer) for example in EXAMPLES)), args.tokens)
        return
    prompts = {example.category: example.encode(tokenizer) for example in reversed(EXAMPLES)}  # the first of each kind
    undrafted_target = load(args, None)[0] if args.max_memory else target
    report_speed(undrafted_target, target, args.draft, dict(sorted(prompts.items())), args.tokens)


if __name__ == "__main__":
    main()
