"""A text's logits from the cpu runner, and from the model's own modules."""

import contextlib
from array import array

import torch
import transformers as tf

from hf_specsample.runners import compat
from hf_specsample.runners.base import NO_TAPS
from hf_specsample.runners.choice import on_cpu
from hf_specsample.runners.cpu.swap import fast_kernels, scoring
from hf_specsample.runners.reader import Reader
from hf_specsample.runners.store import KVStore
from hf_specsample.runners.texts import Excerpt, Text, host_mask

from ... import toys
from ...oracle import CACHE

RECORDED = dict(return_dict_in_generate=True, output_logits=True)


class Batch:
    """Rows that move together on a runner, whose store is empty or has a row for each."""

    def __init__(self, runner, rows, mask=None):
        while len(runner.store.rows) < rows:
            runner.store.add()
        self.texts, self.length = [Text([], real) for real in host_mask(mask, rows)], 0
        self.reader = Reader.holding(runner, self.texts, 0)

    def run(self, ids, logits=1, taps=NO_TAPS, states=None):
        """A pass over what is unread of `ids`, the whole texts."""
        for text, row in zip(self.texts, ids.tolist(), strict=True):
            text.tokens = array("q", row)
        self.length = ids.shape[1]
        return self.reader.run(Excerpt.of(self.texts, [self.length] * len(ids), ids.device), logits, taps, states)


@torch.no_grad()
def cpu_runner(model, rows, back_end=on_cpu):
    """With so many empty rows."""
    store = KVStore([size for _, size in compat.attention_layers(model.config)], rows)
    for _ in range(rows):
        store.add()
    return back_end(model, store)


@torch.no_grad()
def logits_of(model, cuts, *, fast=True, lengths=(150, 141)):
    """Of the real tokens of a left-padded batch, in passes that end at `cuts`. The first is a prompt's."""
    ids, mask = toys.prompts(*lengths).values()
    spans, logits = zip([0, *cuts], cuts, strict=False), []
    if fast:
        batch = Batch(cpu_runner(model, len(ids)), len(ids), mask)
        with fast_kernels([model]):
            for start, end in spans:
                with scoring() if start else contextlib.nullcontext():
                    logits.append(batch.run(ids[:, :end], end - start).logits)
    else:
        cache, positions = tf.DynamicCache(config=model.config), (mask.cumsum(1) - 1).clamp(min=0)
        for start, end in spans:
            inputs = dict(attention_mask=mask[:, :end], position_ids=positions[:, start:end])
            logits.append(model(ids[:, start:end], **inputs, **{CACHE: cache}).logits)
    return torch.cat(logits, 1)[mask[:, : cuts[-1]].bool()].float()
