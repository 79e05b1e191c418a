"""Toy targets beyond the plain decoder: other caches, encoders, images and adapters."""

import copy

import peft
import torch
import transformers as tf

from . import toys

IMAGE = toys.VOCAB - 1
_TOKENS = dict(vocab_size=toys.VOCAB, pad_token_id=0, bos_token_id=1, decoder_start_token_id=1)
_LINEAR = dict(linear_key_head_dim=8, linear_value_head_dim=8, linear_num_key_heads=2, linear_num_value_heads=2)
DECODERS = {
    "llama": {},
    "gpt2": {},
    "mistral": dict(sliding_window=6),
    "gemma3_text": dict(head_dim=8, sliding_window=6, layer_types=["sliding_attention", "full_attention"]),
    "lfm2": dict(layer_types=["conv", "full_attention"], block_auto_adjust_ff_dim=False),
    "qwen3_5_text": dict(head_dim=16, layer_types=["linear_attention", "full_attention"], **_LINEAR),
    "mamba": dict(state_size=4),
}


def decoder(kind):
    model = toys.causal_lm(kind, **DECODERS[kind])
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data.fill_(-3.0)  # a long memory, so that a wrong rewind shows
    return model


def bart():
    sides = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in _SIDE.items()}
    config = tf.BartConfig(d_model=32, init_std=0.3, eos_token_id=None, forced_eos_token_id=None, **sides | _TOKENS)
    return toys.seeded(lambda: tf.BartForConditionalGeneration(config))


_SIDE = dict(layers=2, attention_heads=2, ffn_dim=48)


def t5():
    config = tf.T5Config(d_model=32, d_kv=16, d_ff=48, num_layers=2, num_heads=2, eos_token_id=None, **_TOKENS)
    model = toys.seeded(lambda: tf.T5ForConditionalGeneration(config))
    model.shared.weight.data *= 0.1  # or the tied head would only repeat its input
    return model


def whisper():
    sides = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in _SIDE.items()}
    sizes = dict(d_model=32, num_mel_bins=6, max_source_positions=12, max_target_positions=48, init_std=0.3)
    config = tf.WhisperConfig(eos_token_id=2, begin_suppress_tokens=None, **sizes | sides | _TOKENS)
    return toys.seeded(lambda: tf.WhisperForConditionalGeneration(config))


def audio(batch=1):
    features = torch.randn(batch, 6, 24, generator=torch.Generator().manual_seed(0))
    return dict(input_features=features, suppress_tokens=[2])


def llava():
    """A vision-language model, and its language model alone."""
    text = toys.causal_lm()
    sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2)
    vision = tf.CLIPVisionConfig(image_size=4, patch_size=2, **sizes)
    config = tf.LlavaConfig(vision_config=vision, text_config=copy.deepcopy(text.config), image_token_index=IMAGE)
    model = toys.seeded(lambda: tf.LlavaForConditionalGeneration(config))
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    return model, text


def picture():
    inputs = toys.prompts(12)
    inputs["input_ids"][:, :4] = IMAGE
    return inputs | dict(pixel_values=torch.randn(1, 3, 4, 4, generator=torch.Generator().manual_seed(0)))


def lora(rank=2, **settings):
    return peft.LoraConfig(r=rank, lora_alpha=1, target_modules="all-linear", init_lora_weights=False, **settings)


def adapted(model, config=None, seed=3, name="default"):
    config = config or lora()
    config.task_type = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    return toys.seeded(lambda: peft.get_peft_model(copy.deepcopy(model), config, name), seed)
