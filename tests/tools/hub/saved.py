"""Small pairs of models, saved as `from_pretrained` expects them."""

import transformers as tf

from ... import toys


def chat_pair(folder):
    """The names of a target and a draft that often agree."""
    names = [str(folder / "target"), str(folder / "draft")]
    for model, name in zip(toys.pair(eos_token_id=2), names, strict=True):
        model.save_pretrained(name)
        toys.tokenizer(chat=True).save_pretrained(name)
    return names


def whisper_pair():
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in _WHISPER_SIZES.items()}
    tokens = dict(pad_token_id=0, bos_token_id=1, eos_token_id=2, decoder_start_token_id=1)
    config = tf.WhisperConfig(
        vocab_size=toys.VOCAB, d_model=32, max_source_positions=50, init_std=0.3, **sizes, **tokens
    )
    target = toys.seeded(lambda: tf.WhisperForConditionalGeneration(config))
    target.generation_config = tf.GenerationConfig(max_length=448, **tokens)
    return target, toys.perturbed(target)


_WHISPER_SIZES = dict(layers=1, attention_heads=2, ffn_dim=32)
