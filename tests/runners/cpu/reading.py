"""A text's logits from the cpu runner, and from the model's own modules."""

import torch
import transformers as tf
from hf_specsample.runners.batch import Batch, host_mask

from hf_specsample.runners import compat
from hf_specsample.runners.choice import on_cpu
from hf_specsample.runners.cpu.swap import fast_kernels
from hf_specsample.runners.store import KVStore

from ... import toys
from ...oracle import CACHE

RECORDED = dict(return_dict_in_generate=True, output_logits=True)


def cpu_runner(model, rows):
    return on_cpu(model, KVStore([size for _, size in compat.attention_layers(model.config)], rows))


@torch.no_grad()
def logits_of(model, cuts, *, fast=True, lengths=(150, 141)):
    """Of the real tokens of a left-padded batch, read in passes that end at `cuts`."""
    ids, mask = toys.prompts(*lengths).values()
    spans, logits = zip([0, *cuts], cuts, strict=False), []
    if fast:
        batch = Batch(cpu_runner(model, len(ids)), 0, host_mask(mask, len(ids)))
        with fast_kernels([model]):
            logits = [batch.run(ids[:, :end], end - start).logits for start, end in spans]
    else:
        cache, positions = tf.DynamicCache(config=model.config), (mask.cumsum(1) - 1).clamp(min=0)
        for start, end in spans:
            inputs = dict(attention_mask=mask[:, :end], position_ids=positions[:, start:end])
            logits.append(model(ids[:, start:end], **inputs, **{CACHE: cache}).logits)
    return torch.cat(logits, 1)[mask[:, : cuts[-1]].bool()].float()
