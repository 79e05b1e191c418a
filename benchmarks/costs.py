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

import hf_specsample
from hf_specsample.drafters.draft_model import DraftModel, DraftOptions
from hf_specsample.prompts import Example
from hf_specsample.runners import compat
from hf_specsample.runners.choice import on_cpu
from hf_specsample.runners.cpu.obstacles import torch_reads_faster
from hf_specsample.runners.cpu.swap import fast_kernels, scoring
from hf_specsample.runners.reader import Reader
from hf_specsample.runners.store import KVStore
from hf_specsample.runners.texts import Excerpt, Text
from hf_specsample.tools.text.tables import markdown

from .timer import seconds, timed

QUESTION = "Explain in a few sentences how a refrigerator keeps food cold."
WIDTHS = (1, 2, 5, 8, 12, 16, 24)
CONTEXTS = (100, 1000, 3000)  # tokens in the cache
PROMPTS = ((1, 64), (1, 512), (4, 64))  # rows and tokens
REPEATS = 5


def repeated(ids, rows, tokens):
    """Rows begin differently, or what they share would be read only once."""
    return torch.cat([ids.roll(row, 1) for row in range(rows)]).repeat(1, tokens // ids.shape[1] + 1)[:, :tokens]


def cache_of(target, ids, length):
    """Copies of a short text's keys and values, which cost as much to attend to as a long text's."""
    cache = compat.cache_in(target(ids, logits_to_keep=1))
    columns = torch.arange(length) % ids.shape[1]
    for layer in cache.layers:
        layer.keys, layer.values = layer.keys[:, :, columns], layer.values[:, :, columns]
    return cache


def excerpt_of(ids):
    return Excerpt.of([Text(row) for row in ids.tolist()], [ids.shape[1]] * len(ids), ids.device)


def target_reader(target, texts, column=0):
    reader = Reader(on_cpu(target, KVStore([size for _, size in compat.attention_layers(target.config)], len(texts))))
    for text in texts:
        reader.join(text, column=column)
    return reader


def draft_model(draft, rows=1):
    """On the runner that a call would give it, which is over an int8 copy unless the draft is tiny."""
    model = DraftModel(draft, DraftOptions(depth=1, height=rows, kernels=True, may_round=True))
    assert model.runner  # which chooses it now, so that no timing includes that
    return model


def target_after(target, ids, length):
    """A reader, and what it has read."""
    excerpt = excerpt_of(repeated(ids, 1, length))
    reader = target_reader(target, excerpt.texts, length)
    reader.runner.store.adopt(cache_of(target, ids, length), np.ones((1, length), bool))
    return reader, excerpt


def pass_seconds(reader, read, ids, width):
    """Over `width` tokens after `read`. A draft model takes one at a time."""
    excerpt = Excerpt(read.texts, read.starts, repeated(ids, 1, width))
    with scoring():
        taken = seconds(reader.run, excerpt, width) if width > 1 else seconds(reader.run, excerpt)
    reader.keep({read.texts[0]: int(read.starts[0])})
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
                steps = read[0].runner._stack._steps[: int(job["count"][0])].copy()
                steps["worker"] = steps["prompt_worker"] = idle_worker().address
                job["steps"] = steps.ctypes.data
            return run_timed(layers, stock_run, worker, job)

        def product(*args, **kwargs):
            return run_timed(others, stock_product, *args, **kwargs)

        with mock.patch.object(threads, "run_leading", run), mock.patch.object(linear, "product", product):
            return pass_seconds(*read, ids, width), sum(layers), sum(others)

    stock_run, stock_product = threads.run_leading, linear.product
    totals, shares, order = defaultdict(list), defaultdict(list), list(WIDTHS * REPEATS)
    random.Random(0).shuffle(order)  # on some CPUs a wide pass slows the next one down
    with fast_kernels([target]):
        read = target_after(target, ids, CONTEXTS[0])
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
        reads = {length: target_after(target, ids, length) for length in CONTEXTS}
        for length in CONTEXTS * REPEATS:
            for width in (1, 5):
                times[f"The target over {width}"][length].append(pass_seconds(*reads[length], ids, width))
    reads.clear()
    caches = {length: cache_of(target, ids, length) for length in CONTEXTS}
    for length in CONTEXTS * 3:
        times["The target over 1, in PyTorch"][length].append(torch_step_seconds(target, ids, caches[length]))
    for length in CONTEXTS:
        model, excerpt = draft_model(draft), excerpt_of(repeated(ids, 1, length))
        model.run(excerpt)
        reads[length] = model, excerpt
    for length in CONTEXTS * 10 * REPEATS:
        times["A draft step"][length].append(pass_seconds(*reads[length], ids, 1))
    rows = [[name, *(f"{1000 * median(taken):.1f}" for taken in own.values())] for name, own in times.items()]
    print(markdown([["Milliseconds, after", *map(str, CONTEXTS)], *rows]))


def prompt(target, draft, ids):
    def rates(name, model, reader):
        """`reader` gives a function that reads some ids, so that setting it up is not timed."""
        weights = sum(weight.numel() for weight in model.model.layers.parameters())
        reader(ids)()
        taken = [seconds(reader(repeated(ids, *shape))) for shape in PROMPTS]
        own = (rows * tokens * weights / part / 1e9 for (rows, tokens), part in zip(PROMPTS, taken, strict=True))
        return [name, *(f"{rate:.0f}" for rate in own)]

    def in_torch(text):
        return functools.partial(target, text, logits_to_keep=1)

    def as_in_a_call(text):
        if len(text) == 1 and torch_reads_faster(target, text.shape[1]):
            return in_torch(text)
        excerpt = excerpt_of(text)
        return functools.partial(target_reader(target, excerpt.texts).run, excerpt)

    def as_a_draft(text):
        return functools.partial(draft_model(draft, len(text)).run, excerpt_of(text))

    rows = [["Billions of multiply-adds a second", *(f"{rows} x {tokens}" for rows, tokens in PROMPTS)]]
    rows.append(rates("The target, in PyTorch", target, in_torch))
    with fast_kernels([target]):
        rows.append(rates("The target", target, as_in_a_call))
    rows.append(rates("The int8 draft", draft, as_a_draft))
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
    parser.add_argument("--window", type=int, help="give both models a sliding window, and a prompt of 16 of them")
    args = parser.parse_args(argv)
    ids = torch.tensor([Example.asking(QUESTION).encode(tf.AutoTokenizer.from_pretrained(args.target))])
    load = tf.AutoModelForCausalLM.from_pretrained
    if args.window:
        load = functools.partial(tf.MistralForCausalLM.from_pretrained, sliding_window=args.window)
        ids = repeated(ids, 1, 16 * args.window)
    target, draft = map(load, (args.target, args.draft))
    with torch.no_grad():
        for part in args.parts:
            parts[part](target, draft, ids)


if __name__ == "__main__":
    main()
