"""Small random heads, and targets for them."""

import contextlib
import copy
import dataclasses
import functools
import tempfile
from pathlib import Path

import safetensors.torch
import torch
import transformers as tf
from transformers.modeling_layers import MtpModel

from hf_specsample.drafters.heads import eagle3_layouts
from hf_specsample.drafters.heads.eagle3_network import Eagle3Head, Eagle3Settings
from hf_specsample.runners import compat

from ... import families, toys

LAYERS = 4
LAYER = dict(toys.SIZES, num_hidden_layers=1, head_dim=8)
TAPS = (1, 2, 3)
_FOLDERS = contextlib.ExitStack()  # they are removed when the process ends


@dataclasses.dataclass
class Pair:
    target: tf.PreTrainedModel
    head: torch.nn.Module | None  # None for the target's own prediction layers
    stock: dict = dataclasses.field(default_factory=dict)  # what transformers needs besides

    @property
    def arguments(self):
        return dict(use_mtp=True) if self.head is None else dict(assistant_model=self.head)


def randomised(module, seed=0, spread=0.2):
    """Norms too, or a missing or misplaced one would not show."""
    generator = torch.Generator().manual_seed(seed)
    for weight in module.parameters():
        noise = spread * torch.randn(weight.shape, generator=generator)
        weight.data = (noise + (weight.ndim == 1)).to(weight.dtype)
    return module.eval()


def llama(**settings):
    return randomised(
        toys.causal_lm(**dict(num_hidden_layers=LAYERS) | settings), spread=settings.get("initializer_range", 0.2)
    )


def eagle3(kind="llama", layer=None, **settings):
    config = tf.AutoConfig.for_model(kind, **LAYER | (layer or {}))
    defaults = dict(draft_vocab_size=config.vocab_size * 2 // 3, target_hidden_size=config.hidden_size, taps=TAPS)
    head = toys.seeded(lambda: Eagle3Head(config, Eagle3Settings(**defaults | settings)))
    ids = torch.randperm(config.vocab_size, generator=torch.Generator().manual_seed(0))
    head.set_target_ids(ids[: head.settings.draft_vocab_size].sort().values)
    return randomised(head, spread=config.initializer_range)


def save_eagle3(head, folder, target_name=None, **options):
    folder.mkdir(exist_ok=True)
    for name, content in eagle3_layouts.files(head, target_name, ["LlamaForCausalLM"], **options).items():
        (folder / name).write_bytes(content)
    return str(folder)


def dflash(**settings):
    own = dict(block_size=4, mask_token_id=2, target_layer_ids=[0, 2], num_hidden_layers=2, sliding_window=6)
    own |= dict(layer_types=["sliding_attention", "full_attention"])
    config = tf.MuseGlimmerAssistantConfig(**LAYER | own | settings)
    return randomised(toys.seeded(lambda: tf.MuseGlimmerAssistantModel(config)), spread=config.initializer_range)


def gemma4(family="gemma4", shared=2, **settings):
    """A target and its assistant."""
    kinds = ["sliding_attention", "full_attention"]
    text = dict(head_dim=8, global_head_dim=16, sliding_window=6, vocab_size_per_layer_input=0)
    text |= dict(hidden_size_per_layer_input=0) | settings
    target = toys.causal_lm(
        f"{family}_text", **text, num_hidden_layers=4, layer_types=kinds * 2, num_kv_shared_layers=shared
    )
    small = toys.SIZES | text | dict(hidden_size=16, layer_types=kinds, num_kv_shared_layers=2)
    config = tf.AutoConfig.for_model(
        f"{family}_assistant",
        text_config=tf.AutoConfig.for_model(f"{family}_text", **small),
        backbone_hidden_size=target.config.hidden_size,
    )
    head = toys.seeded(lambda: tf.AutoModelForCausalLM.from_config(config))
    return randomised(target, spread=0.1), randomised(head, 1)


_EXPERTS = dict(moe_intermediate_size=16, num_experts_per_tok=2)
_ROUTED = dict(_EXPERTS, n_routed_experts=4, n_group=1, topk_group=1, first_k_dense_replace=1)
_LATENT = dict(kv_lora_rank=8, q_lora_rank=8, qk_rope_head_dim=4, qk_nope_head_dim=4, v_head_dim=8)
_HYBRID = families.DECODERS["qwen3_5_text"]
MTP_TARGETS = {
    "glm4_moe": dict(_ROUTED, head_dim=8),
    "deepseek_v3": dict(_ROUTED, **_LATENT, num_key_value_heads=4),
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": dict(_HYBRID, **_EXPERTS, num_experts=4, shared_expert_intermediate_size=16),
    "qwen3_next": dict(_HYBRID, **_EXPERTS, num_experts=4, shared_expert_intermediate_size=16),
}
_QWEN_NAMES = {
    "layers.0.mtp_block.": "layers.0.",
    "layers.0.eh_proj.": "fc.",
    "layers.0.enorm.": "pre_fc_norm_embedding.",
    "layers.0.hnorm.": "pre_fc_norm_hidden.",
    "layers.0.post_norm.": "norm.",
}


def declared(target, layers=1):
    """A copy of `target` whose config has what transformers needs to build its prediction layers."""
    target = copy.deepcopy(target)
    text = target.config.get_text_config()
    text.num_mtp_layers = layers
    if getattr(text, "layer_types", None):
        text.mtp_layer_types = ["full_attention"] * layers
    return target


def save_with_mtp(target, folder, layers=1):
    """Save `target` with random prediction layers, named as its publisher names them. Returns those layers."""
    head = toys.seeded(lambda: MtpModel(declared(target, layers), layers))
    randomised(head.layers, 1)
    target.save_pretrained(folder)
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    for name, tensor in _by_expert(head.layers.state_dict(prefix="layers.")):
        if target.config.model_type.startswith("qwen"):
            name = "mtp." + functools.reduce(lambda name, pair: name.replace(*pair), _QWEN_NAMES.items(), name)
        else:
            _, depth, rest = name.split(".", 2)
            rest = rest.removeprefix("mtp_block.").replace("post_norm", "shared_head.norm")
            name = f"model.layers.{target.config.num_hidden_layers + int(depth)}.{rest}"
        tensors[name] = tensor.clone().contiguous()
    safetensors.torch.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return head.eval()


def _by_expert(tensors):
    for name, tensor in tensors.items():
        stem, _, part = name.rpartition(".")
        if not stem.endswith(".experts"):
            yield name, tensor
            continue
        names = ["gate_proj", "up_proj"] if part == "gate_up_proj" else [part]
        for index, matrices in enumerate(tensor):
            for own, matrix in zip(names, matrices.chunk(len(names)), strict=True):
                yield f"{stem}.{index}.{own}.weight", matrix


def with_mtp(kind="glm4_moe", layers=1, dtype=torch.float32, **settings):
    """A target that was loaded from a checkpoint with prediction layers, and those layers as they were made."""
    settings = MTP_TARGETS[kind] | ({} if kind.startswith("qwen") else dict(num_nextn_predict_layers=layers)) | settings
    folder = Path(_FOLDERS.enter_context(tempfile.TemporaryDirectory()))
    made = save_with_mtp(toys.causal_lm(kind, **settings), folder, layers)
    toys.tokenizer().save_pretrained(folder)
    return tf.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype), made


_DEEP = dict(
    num_hidden_layers=2, layer_types=["sliding_attention", "full_attention"], sliding_window=6, use_sliding_window=True
)
PAIRS = {
    "eagle3": lambda: Pair(llama(), eagle3()),
    "eagle3-deep": lambda: Pair(llama(), eagle3("qwen3", _DEEP, own_output=False, norm_output=True)),
    "mtp": lambda: Pair(with_mtp()[0], None),
    "mtp-deep": lambda: Pair(with_mtp("deepseek_v3", layers=2)[0], None),
    "gemma4": lambda: Pair(*gemma4(sliding_window=64)),
    "dflash": lambda: Pair(llama(), dflash(), dict(speculation_type="dflash")),
}
if compat.READS_DROPPED_MTP:
    PAIRS["mtp-qwen"] = lambda: Pair(with_mtp("qwen3_5_text")[0], None)


@functools.cache
def pair(kind):
    """Shared among tests, which must leave it as it is."""
    return PAIRS[kind]()
