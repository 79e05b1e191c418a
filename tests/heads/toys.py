"""Small random heads, and targets for them."""

import torch
import transformers as tf

from hf_specsample.heads import eagle3_layouts
from hf_specsample.heads.eagle3_network import Eagle3Head, Eagle3Settings

from .. import toys

LAYERS = 6
LAYER = dict(toys.SIZES, num_hidden_layers=1, head_dim=8)


def randomised(module, seed=0, spread=0.2):
    """Norms too, or a missing or misplaced one would not show."""
    generator = torch.Generator().manual_seed(seed)
    for weight in module.parameters():
        noise = spread * torch.randn(weight.shape, generator=generator)
        weight.data = (noise + weight.data * (weight.ndim == 1)).to(weight.dtype)
    return module.eval()


def eagle3(kind="llama", layer=None, **settings):
    config = tf.AutoConfig.for_model(kind, **LAYER | (layer or {}))
    defaults = dict(draft_vocab_size=config.vocab_size * 2 // 3, target_hidden_size=config.hidden_size)
    head = toys.seeded(lambda: Eagle3Head(config, Eagle3Settings(**defaults | settings)))
    ids = torch.randperm(config.vocab_size, generator=torch.Generator().manual_seed(0))
    head.set_target_ids(ids[: head.settings.draft_vocab_size].sort().values)
    return randomised(head)


def save_eagle3(head, folder, target_name=None):
    folder.mkdir(exist_ok=True)
    for name, content in eagle3_layouts.files(head, target_name, ["LlamaForCausalLM"]).items():
        (folder / name).write_bytes(content)
    return str(folder)
