"""Play a range of seeds, and print each scenario that goes wrong."""

import argparse
import contextlib
import sys
import traceback
import warnings
from collections import Counter
from dataclasses import replace

import transformers as tf

from benchmarks.tape import taped

from .drawing import draw
from .playing import play


def for_tapes(scenario):
    """A tape cannot record the CPU kernels, and a GPU that holds the target has no use for a 4-bit copy."""
    turns = tuple(replace(turn, config=turn.config | {"fast_kernels": False}) for turn in scenario.turns)
    return replace(scenario, turns=turns, draft="copy" if scenario.draft == "self" else scenario.draft)


def main():
    parser = argparse.ArgumentParser("python -m tests.scenarios", description=__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("end", type=int, nargs="?", help="the seed to stop before (default: play only the first)")
    parser.add_argument("--taped", action="store_true", help="switch graphs on, with tapes in their place")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    tf.logging.set_verbosity(tf.logging.CRITICAL)

    seeds = range(options.first, options.first + 1 if options.end is None else options.end)
    counts, wrong = Counter(), []
    for seed in seeds:
        story = []
        try:
            with taped() if options.taped else contextlib.nullcontext():
                counts += play(for_tapes(draw(seed)) if options.taped else draw(seed), story.append)
        except Exception:
            wrong.append(seed)
            print(*story, traceback.format_exc(limit=-5), sep="\n", flush=True)
    print(f"{len(seeds)} scenarios, {len(wrong)} wrong", *wrong)
    print(", ".join(f"{count} {name}" for name, count in counts.most_common()))
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
