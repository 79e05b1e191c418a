"""Random models that cost what real ones of their shape cost, and agree as often as we choose.

The script is in the weights, so it holds in every loop, compiled or not. The layers do all their arithmetic but add
little to the embedding, and the output layer maps each token's embedding to the token that is to follow. The target
counts upwards. So does the draft, except after a chosen share of the tokens.
"""

import math
from typing import Any

import torch
import transformers as tf
from torch import Tensor

PERIOD = 100  # the draft's mistakes repeat, so short and long texts have the same share of them


def shape(width: int, inner: int, layers: int, heads: int, key_heads: int, vocab: int) -> dict[str, int]:
    return dict(
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        vocab_size=vocab,
    )


def scripted_pair(
    target_shape: dict[str, int],
    draft_shape: dict[str, int],
    agreement: float,
    *,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
) -> tuple[Any, Any]:
    """Under greedy decoding the draft's next token is right with probability `agreement`."""
    torch.manual_seed(0)
    vocab = target_shape["vocab_size"]
    right = (torch.arange(vocab) + 1) % vocab
    mistaken = (torch.randperm(PERIOD) >= round(agreement * PERIOD))[torch.arange(vocab) % PERIOD]
    guessed = right.clone()
    guessed[mistaken] = right[mistaken].roll(1)
    # The draft is as sure of its mistakes as of the rest, or a tuned length could tell them apart.
    confidence = min(max(agreement, 0.05), 0.99)
    return _model(target_shape, right, 0.99, device, dtype), _model(draft_shape, guessed, confidence, device, dtype)


def counting_prompts(batch_size: int, length: int, model: Any) -> dict[str, Tensor]:
    """No token occurs twice within a vocabulary's length, which leaves lookup nothing to copy."""
    ids = (torch.arange(length) + 37 * torch.arange(batch_size)[:, None]) % model.config.vocab_size
    return dict(input_ids=ids.to(model.device), attention_mask=torch.ones_like(ids, device=model.device))


@torch.no_grad()
def _model(
    sizes: dict[str, int], following: Tensor, confidence: float, device: torch.device | str, dtype: torch.dtype
) -> Any:
    config = tf.LlamaConfig(**sizes, max_position_embeddings=2**17, eos_token_id=None, tie_word_embeddings=False)
    with torch.device(device):
        model = tf.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.mul_(0.001)
        layer.mlp.down_proj.weight.mul_(0.001)
    embeddings = model.get_input_embeddings().weight.normal_()
    top_logit = math.log(config.vocab_size * confidence / (1 - confidence))
    rows = torch.nn.functional.normalize(embeddings, dim=1) * (top_logit / math.sqrt(config.hidden_size))
    model.get_output_embeddings().weight[following.to(device)] = rows
    return model
