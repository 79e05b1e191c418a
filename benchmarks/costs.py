"""What the parts cost. Run each in a process of its own.

python -m benchmarks.costs start    # the first call; with NUMBA_CACHE_DIR an empty folder, it compiles the kernels
python -m benchmarks.costs passes   # the target scoring n tokens
python -m benchmarks.costs steps    # a step of the draft, early and late in a text
python -m benchmarks.costs prompt   # reading a prompt, beside the machine's matrix rate
python -m benchmarks.costs memory   # and "memory-assisted", for stock assisted generation
"""

import argparse
import random
import resource
import statistics
import time
from unittest import mock

import torch
import transformers as tf

import hf_specsample
from hf_specsample import compat
from hf_specsample.kernels import threads
from hf_specsample.kernels.draft import fused_draft
from hf_specsample.kernels.swap import fast_kernels
from hf_specsample.prompts import Example

QUESTION = "Explain in a few sentences how a refrigerator keeps food cold."
BLOCKS = (1, 2, 4, 5, 6, 8, 12, 16, 24)
EARLY, LATE = 100, 3000  # tokens before a draft step
PROMPTS = ((1, 64), (1, 512), (4, 128))  # rows and tokens
REPEATS = 7


def seconds(function, *args, **kwargs):
    began = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - began


def repeated(ids, rows, tokens):
    return ids.repeat(rows, tokens // ids.shape[1] + 1)[:, :tokens]


def start(target, draft, ids):
    for model in (target, draft):
        model(ids[:, :1])  # pages the weights in, which any first call pays for
    options = dict(assistant_model=draft, max_new_tokens=8, speculative_config=dict(draft_length=4))
    first, *later = (seconds(hf_specsample.generate, target, ids, **options) for _ in range(3))
    print(f"the first call takes {first - statistics.mean(later):.1f} s more than later ones")


def passes(target, draft, ids):
    totals, outside, inside = {count: [] for count in BLOCKS}, {count: [] for count in BLOCKS}, []

    def timing(name):
        run = getattr(threads, name)
        return mock.patch.object(threads, name, lambda *args: inside.append(seconds(run, *args)))

    order = list(BLOCKS * REPEATS)
    random.Random(0).shuffle(order)  # on some CPUs a wide pass slows the next one down
    with fast_kernels([target]), timing("run"), timing("run_alone"):
        cache = compat.cache_in(target(repeated(ids, 1, EARLY)))
        for count in order:
            inside.clear()
            totals[count].append(seconds(target, ids[:, :count], **{compat.CACHE_KEYWORD: cache}))
            outside[count].append(1 - sum(inside) / totals[count][-1])
            cache.crop(-count)
    for count in BLOCKS:
        total, share = statistics.median(totals[count]), statistics.median(outside[count])
        print(f"scoring {count} tokens: {1000 * total:.0f} ms, {share:.1%} of it outside the kernels")


def steps(target, draft, ids):
    weights, ids = fused_draft(draft), repeated(ids, 1, LATE + 1)
    texts, times = {length: weights.text() for length in (EARLY, LATE)}, {EARLY: [], LATE: []}
    for length in (EARLY, LATE) * 10 * REPEATS:
        texts[length].keep(length)
        times[length].append(seconds(texts[length].read, ids[:, : length + 1], None))
    for length, taken in times.items():
        print(f"a draft step after {length} tokens: {1000 * statistics.median(taken):.1f} ms")


def prompt(target, draft, ids):
    def report(name, model, read):
        weights = sum(weight.numel() for weight in model.model.layers.parameters())
        read(ids)
        for rows, tokens in PROMPTS:
            taken = seconds(read, repeated(ids, rows, tokens))
            print(f"{name}, {rows} x {tokens} tokens: {taken:.2f} s, {rows * tokens * weights / taken / 1e9:.0f}")

    print("billions of multiply-adds a second")
    for dtype in (torch.float32, target.dtype):
        inputs, weight = torch.ones(512, 2048, dtype=dtype), torch.ones(8192, 2048, dtype=dtype)
        taken = statistics.median(seconds(torch.nn.functional.linear, inputs, weight) for _ in range(REPEATS))
        print(f"torch's {dtype} product alone: {len(inputs) * weight.numel() / taken / 1e9:.0f}")
    with fast_kernels([target]):
        report("the target", target, lambda ids: target(ids, logits_to_keep=1))
    weights = fused_draft(draft)
    report("the fused draft", draft, lambda ids: weights.text().read(ids, None))


def memory(target, draft, ids, generate=hf_specsample.generate):
    generate(target, ids, assistant_model=draft, max_new_tokens=32)
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB")


def main():
    parts = dict(start=start, passes=passes, steps=steps, prompt=prompt, memory=memory)
    parts["memory-assisted"] = lambda *pair: memory(*pair, generate=tf.GenerationMixin.generate)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    ids = torch.tensor([Example.asking(QUESTION).encode(tf.AutoTokenizer.from_pretrained(args.target))])
    with torch.no_grad():
        parts[args.part](*map(tf.AutoModelForCausalLM.from_pretrained, (args.target, args.draft)), ids)


if __name__ == "__main__":
    main()
