"""What the parts cost: the first call, a draft step, scoring n tokens, and peak memory.

python -m benchmarks.costs start    # with NUMBA_CACHE_DIR set to an empty folder: kernels not cached
python -m benchmarks.costs passes
python -m benchmarks.costs memory   # and "memory-assisted", each in a process of its own
"""

import argparse
import random
import resource
import statistics
import time

import torch
import transformers as tf

import hf_specsample
from hf_specsample import compat
from hf_specsample.kernels.swap import fast_kernels
from hf_specsample.models.draft import DraftInputs
from hf_specsample.models.reader import Reader

WIDTHS = (1, 2, 4, 5, 8, 12, 16, 24)


def seconds(function, *args, **kwargs):
    began = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - began


def start(target, draft, ids):
    for model in (target, draft):
        model(ids[:, :1])  # pages the weights in, which any first call pays for
    options = dict(assistant_model=draft, max_new_tokens=8)
    first, *later = (seconds(hf_specsample.generate, target, ids, **options) for _ in range(3))
    print(f"the first call takes {first - statistics.mean(later):.1f} s more than later ones")


def passes(target, draft, ids):
    times = {width: [] for width in WIDTHS}
    with fast_kernels([target]):
        cache = compat.cache_in(target(ids))
        order = list(WIDTHS * 9)
        random.Random(0).shuffle(order)  # on some CPUs a wide pass slows the next one down
        for width in order:
            times[width].append(seconds(target, ids[:, :width], **{compat.CACHE_KEYWORD: cache}))
            cache.crop(-width)
    for width, taken in times.items():
        print(f"scoring {width} tokens: {1000 * statistics.median(taken):.0f} ms")
    reader, text = Reader(draft), ids.repeat(1, 3)
    reader.begin(DraftInputs(), fuse=True)
    steps = [seconds(reader.logits, text[:, :end]) for end in range(1, 66)]
    print(f"a draft step: {1000 * statistics.mean(steps[1:]):.1f} ms")


def memory(target, draft, ids, generate=hf_specsample.generate):
    generate(target, ids, assistant_model=draft, max_new_tokens=32)
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB")


def main():
    parts = dict(start=start, passes=passes, memory=memory)
    parts["memory-assisted"] = lambda *pair: memory(*pair, generate=tf.GenerationMixin.generate)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    chat = [dict(role="user", content="Explain in a few sentences how a refrigerator keeps food cold.")]
    ids = tf.AutoTokenizer.from_pretrained(args.target).apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt"
    )["input_ids"]
    with torch.no_grad():
        parts[args.part](*map(tf.AutoModelForCausalLM.from_pretrained, (args.target, args.draft)), ids)


if __name__ == "__main__":
    main()
