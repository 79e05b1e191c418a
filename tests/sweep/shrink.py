"""A tiny random model of any architecture, from its default config with the sizes replaced."""

import contextlib
import dataclasses

import torch
import transformers as tf

from .. import toys

MOST_WEIGHTS = 30_000_000
LAYERS = 4
SIZES = {
    "vocab_size vocab_size_per_layer_input": toys.VOCAB,
    "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size word_embed_proj_dim attention_hidden_size": 64,
    "lru_width embedding_dim input_embedding_size output_embedding_size d_embed true_hidden_size block_dim": 64,
    "intermediate_size ffn_dim d_ff n_inner dff d_inner ffn_hidden_size decoder_ffn_dim encoder_ffn_dim": 64,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp": 32,
    "dense_intermediate_size expert_ffn_hidden_size moe_shared_expert_intermediate_size expert_intermediate_size": 32,
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers num_blocks": LAYERS,
    "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads attention_heads": 4,
    "num_decoder_attention_heads num_encoder_attention_heads linear_num_value_heads linear_num_heads": 4,
    "num_key_value_heads num_kv_heads multi_query_group_num linear_num_key_heads num_global_key_value_heads": 2,
    "head_dim d_kv kv_channels d_head v_head_dim linear_key_head_dim linear_value_head_dim global_head_dim": 16,
    "linear_head_dim index_head_dim kv_lora_rank q_lora_rank o_lora_rank hidden_size_per_layer_input": 16,
    "qk_rope_head_dim qk_nope_head_dim rotary_dim state_size mamba_d_state ssm_state_size": 8,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 4,
    "num_experts_per_tok moe_topk moe_k top_k_experts index_n_heads o_groups": 2,
    "n_group topk_group n_groups mamba_n_groups first_k_dense_replace": 1,
    "num_kv_shared_layers num_nextn_predict_layers": 0,
    # Short, so that the text outgrows them.
    "sliding_window window_size attention_window_size attention_chunk_size sliding_window_size index_topk": 8,
    "chunk_size mamba_chunk_size": 8,
    "mamba_n_heads mamba_num_heads": 8,
    "mamba_d_head mamba_head_dim": 16,
    "mamba_d_ssm": 128,
    "max_position_embeddings n_positions max_seq_len max_target_positions": 256,
}
SIZES = {name: size for names, size in SIZES.items() for name in names.split()}
TOKENS = dict(pad_token_id=0, bos_token_id=1, eos_token_id=2, decoder_start_token_id=1)
# Architectures tie their sizes together in different ways. The first of these that generates is used.
VARIANTS = [
    {},
    dict(num_key_value_heads=4, head_dim=None),
    dict(num_key_value_heads=4, num_kv_heads=4, num_global_key_value_heads=4),
    dict(num_key_value_heads=4, head_dim=8),
    dict(num_heads=8),
    dict(num_experts_per_tok=1),
    dict(num_hidden_layers=None, hidden_size=64, attention_hidden_size=128, attention_head_dim=32),
    dict(num_hidden_layers=None, num_layers=None, n_layer=None),
    dict(num_hidden_layers=None, num_key_value_heads=4),
    dict(head_dim=None, num_key_value_heads=1),
    dict(head_dim=None, hidden_size=512, intermediate_size=64),
]


# What the default config leaves unset, or sets so that a short model would lack a kind of layer.
REQUIRED = {
    "bamba": dict(attn_layer_indices=[1, 3]),
    "dots1": dict(n_routed_experts=4, num_experts_per_tok=2, n_shared_experts=1),
    "deepseek_v2": dict(num_experts_per_tok=2),
    "gpt_neo": dict(attention_types=[[["global", "local"], LAYERS // 2]]),
    "granitemoehybrid": dict(layer_types=["linear_attention", "full_attention"] * 2),
    "lfm2_moe": dict(layer_types=["conv", "full_attention"] * 2),
    "reformer": dict(axial_pos_embds=False, attn_layers=["local"] * 2),
    "xmod": dict(default_language="en_XX"),
}


def candidates(kind):
    """Models of `kind`, smallest changes first. Those that cannot be built are left out."""
    with contextlib.suppress(Exception):
        default = tf.AutoConfig.for_model(kind)
        for variant in VARIANTS:
            try:
                model = _build(
                    tf.AutoConfig.for_model(kind, **_small(default, SIZES | variant) | REQUIRED.get(kind, {}))
                )
            except Exception:
                continue
            yield model


def _small(config, sizes):
    """Arguments for a small version of `config`. A size of None keeps the default."""
    declared = {field.name: field.default for field in dataclasses.fields(config)}
    values, layers = vars(config), getattr(config, "num_hidden_layers", None)
    settings = {}
    for name, value in values.items():
        if isinstance(value, tf.PreTrainedConfig):
            settings[name] = _small(value, sizes) | ({"model_type": value.model_type} if value.model_type else {})
        elif name in TOKENS or name == "is_decoder":
            settings[name] = TOKENS.get(name, True)
        elif name.endswith(("_token_id", "_token_index")) and isinstance(value, int) and value >= toys.VOCAB:
            settings[name] = toys.VOCAB - 1
        elif sizes.get(name) is not None and name in declared and (type(value) is int or "head" in name):
            settings[name] = sizes[name] if value != 0 else 0
        elif (
            isinstance(value, list | tuple) and len(value) == layers and sizes["num_hidden_layers"] and name in declared
        ):
            kinds = list(dict.fromkeys(map(repr, value)))
            examples = {repr(item): item for item in value}
            settings[name] = [examples[kinds[index % len(kinds)]] for index in range(LAYERS)]
    return settings


def _build(config):
    with torch.device("meta"):
        if tf.AutoModelForCausalLM.from_config(config).num_parameters() > MOST_WEIGHTS:
            raise MemoryError
    model = toys.seeded(lambda: tf.AutoModelForCausalLM.from_config(config, dtype=torch.float32))
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data.fill_(-3.0)  # a long memory, so that a wrong rewind shows
        elif weight.ndim >= 2 and weight.is_floating_point():
            # The default is so small that the context hardly matters.
            weight.data = torch.randn(weight.shape, generator=generator) * min(1.2 * weight.shape[-1] ** -0.5, 0.5)
    model.generation_config = tf.GenerationConfig(pad_token_id=0, bos_token_id=1)
    return model
