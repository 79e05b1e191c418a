"""A head is the same head in every publisher's layout."""

import pytest
import torch
import transformers as tf

from hf_specsample.heads import eagle3_layouts
from hf_specsample.heads.files import Saved

from . import toys

VARIANTS = {
    "plain": {},
    "qwen3": dict(kind="qwen3", taps=(1, 2, 4, 5), fc_norm=True, norm_output=True, own_embedding=True),
    "deep": dict(layer=dict(num_hidden_layers=2, attention_bias=True), norm_before_fc=True, norm_before_residual=True),
}


def outputs(head):
    generator = torch.Generator().manual_seed(0)
    embeddings, tapped = (torch.randn(2, 5, size, generator=generator) for size in (32, head.fc.in_features))
    normed, carried = head(embeddings, head.fuse(tapped), torch.arange(5)[None], None, tf.DynamicCache())
    return head.lm_head(normed), carried, head.target_ids()


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_saved_head_loads_as_it_was(tmp_path, variant):
    head = toys.eagle3(**VARIANTS[variant])
    loaded = eagle3_layouts.load(Saved(toys.save_eagle3(head, tmp_path)))
    assert loaded.settings == head.settings
    torch.testing.assert_close(outputs(loaded), outputs(head), atol=0, rtol=0)
