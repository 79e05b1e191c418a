"""What the parts cost. `start` and the two for memory need a process of their own; the others can share one.

python -m benchmarks.costs start    # the first call; with NUMBA_CACHE_DIR an empty folder, it compiles the kernels
python -m benchmarks.costs passes   # the target scoring n tokens, and the share outside products and attention
python -m benchmarks.costs context  # a pass of the target and a step of the draft, early and late in a text
python -m benchmarks.costs prompt   # reading a prompt, beside the machine's matrix rate
python -m benchmarks.costs memory   # and "memory-assisted", for stock assisted generation
"""

import argparse
import functools
import random
import resource
from collections import defaultdict
from statistics import mean, median
from unittest import mock

import numpy as np
import torch
import transformers as tf
from hf_specsample.drafters.opening import open_draft
from hf_specsample.runners.batch import Batch

import hf_specsample
from hf_specsample.prompts import Example
from hf_specsample.runners import compat
from hf_specsample.runners.choice import on_cpu
from hf_specsample.runners.cpu.obstacles import torch_reads_faster
from hf_specsample.runners.cpu.swap import fast_kernels
from hf_specsample.runners.store import KVStore
from hf_specsample.tools.text.tables import markdown

from .timer import seconds, timed

QUESTION = "Explain in a few sentences how a refrigerator keeps food cold."
WIDTHS = (1, 2, 5, 8, 12, 16, 24)
CONTEXTS = (100, 1000, 3000)  # tokens in the cache
PROMPTS = ((1, 64), (1, 512), (4, 64))  # rows and tokens
REPEATS = 5


def repeated(ids, rows, tokens):
    return ids.repeat(rows, tokens // ids.shape[1] + 1)[:, :tokens]


def cache_of(target, ids, length):
    """Copies of a short text's keys and values, which cost as much to attend to as a long text's."""
    cache = compat.cache_in(target(ids, logits_to_keep=1))
    columns = torch.arange(length) % ids.shape[1]
    for layer in cache.layers:
        layer.keys, layer.values = layer.keys[:, :, columns], layer.values[:, :, columns]
    return cache


def target_batch(target, rows=1):
    return Batch(on_cpu(target, KVStore([size for _, size in compat.attention_layers(target.config)], rows)))


def draft_batch(draft, ids):
    """On the runner that a call would give it, which is over an int8 copy unless the draft is tiny."""
    return open_draft(draft, ids, {}, depth=1, kernels=True, rounds=True)[0]


def target_after(target, ids, length):
    runner = target_batch(target).runner
    runner.store.adopt(cache_of(target, ids, length), np.ones((1, length), bool))
    return Batch(runner, length)


def pass_seconds(batch, ids, width):
    length = batch.length
    taken = seconds(batch.run, repeated(ids, 1, length + width), width)
    batch.keep(length)
    return taken


def torch_step_seconds(target, ids, cache):
    taken = seconds(target, ids[:, :1], **{compat.CACHE_KEYWORD: cache})
    cache.crop(-1)
    return taken


def start(target, draft, ids):
    for model in (target, draft):
        model(ids[:, :1])  # pages the weights in, which any first call pays for
    options = dict(assistant_model=draft, max_new_tokens=8, speculative_config=dict(draft_length=4))
    first, *later = (seconds(hf_specsample.generate, target, ids, **options) for _ in range(3))
    print(f"the first call takes {first - mean(later):.1f} s more than later ones")


def passes(target, draft, ids):
    """The layers are one call, so their small operations take as long as a call whose products do nothing."""
    # Not at the top, or `start` would not pay for importing Numba.
    from hf_specsample.kernels import linear, threads

    from .idle import idle_worker

    def timed_pass(width, idle):
        layers, others = [], []

        def run(worker, job):
            if idle:
                job["product_worker"] = job["attention_worker"] = idle_worker().address
            return run_timed(layers, stock_run, worker, job)

        def product(*args, **kwargs):
            return run_timed(others, stock_product, *args, **kwargs)

        with mock.patch.object(threads, "run_leading", run), mock.patch.object(linear, "product", product):
            return pass_seconds(batch, ids, width), sum(layers), sum(others)

    stock_run, stock_product = threads.run_leading, linear.product
    totals, shares, order = defaultdict(list), defaultdict(list), list(WIDTHS * REPEATS)
    random.Random(0).shuffle(order)  # on some CPUs a wide pass slows the next one down
    with fast_kernels([target]):
        batch = target_after(target, ids, CONTEXTS[0])
        for width in order:
            (total, layers, others), (_, small, _) = timed_pass(width, idle=False), timed_pass(width, idle=True)
            totals[width].append(total)
            shares[width].append((total - layers - others + small) / total)
    rows = [["Tokens scored", *map(str, WIDTHS)]]
    rows.append(["Milliseconds", *(f"{1000 * median(totals[width]):.0f}" for width in WIDTHS)])
    rows.append(["Outside products and attention", *(f"{median(shares[width]):.1%}" for width in WIDTHS)])
    print(markdown(rows))


def run_timed(times, function, *args, **kwargs):
    result, taken = timed(function, *args, **kwargs)
    times.append(taken)
    return result


def context(target, draft, ids):
    times = defaultdict(lambda: defaultdict(list))
    with fast_kernels([target]):
        batches = {length: target_after(target, ids, length) for length in CONTEXTS}
        for length in CONTEXTS * REPEATS:
            for width in (1, 5):
                times[f"The target over {width}"][length].append(pass_seconds(batches[length], ids, width))
    batches.clear()
    caches = {length: cache_of(target, ids, length) for length in CONTEXTS}
    for length in CONTEXTS * 3:
        times["The target over 1, in PyTorch"][length].append(torch_step_seconds(target, ids, caches[length]))
    for length in CONTEXTS:
        batches[length] = draft_batch(draft, ids)
        batches[length].run(repeated(ids, 1, length))
    for length in CONTEXTS * 10 * REPEATS:
        times["A draft step"][length].append(pass_seconds(batches[length], ids, 1))
    rows = [[name, *(f"{1000 * median(taken):.1f}" for taken in own.values())] for name, own in times.items()]
    print(markdown([["Milliseconds, after", *map(str, CONTEXTS)], *rows]))


def prompt(target, draft, ids):
    def rates(name, model, reader):
        """`reader` gives the function that reads some ids, so that setting it up is not timed."""
        weights = sum(weight.numel() for weight in model.model.layers.parameters())
        reader(ids)(ids)
        taken = [seconds(reader(text), text) for text in (repeated(ids, *shape) for shape in PROMPTS)]
        own = (rows * tokens * weights / part / 1e9 for (rows, tokens), part in zip(PROMPTS, taken, strict=True))
        return [name, *(f"{rate:.0f}" for rate in own)]

    def in_torch(_):
        return functools.partial(target, logits_to_keep=1)

    def as_in_a_call(text):
        return in_torch(text) if torch_reads_faster(target, text.shape[1]) else target_batch(target, len(text)).run

    rows = [["Billions of multiply-adds a second", *(f"{rows} x {tokens}" for rows, tokens in PROMPTS)]]
    rows.append(rates("The target, in PyTorch", target, in_torch))
    with fast_kernels([target]):
        rows.append(rates("The target", target, as_in_a_call))
    rows.append(rates("The int8 draft", draft, lambda text: draft_batch(draft, text).run))
    print(markdown(rows))
    inputs, weight = (torch.ones(lines, 2048, dtype=target.dtype) for lines in (512, 8192))
    taken = median(seconds(torch.nn.functional.linear, inputs, weight) for _ in range(REPEATS))
    print(f"PyTorch's product alone, over 512 rows: {len(inputs) * weight.numel() / taken / 1e9:.0f}")


def memory(target, draft, ids, generate=hf_specsample.generate):
    generate(target, ids, assistant_model=draft, max_new_tokens=32)
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB")


def main(argv=None):
    parts = dict(start=start, passes=passes, context=context, prompt=prompt, memory=memory)
    parts["memory-assisted"] = lambda *pair: memory(*pair, generate=tf.GenerationMixin.generate)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", choices=parts, nargs="+")
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="of the Llama family")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="of the Llama family")
    args = parser.parse_args(argv)
    ids = torch.tensor([Example.asking(QUESTION).encode(tf.AutoTokenizer.from_pretrained(args.target))])
    target, draft = map(tf.AutoModelForCausalLM.from_pretrained, (args.target, args.draft))
    with torch.no_grad():
        for part in args.parts:
            parts[part](target, draft, ids)


if __name__ == "__main__":
    main()
