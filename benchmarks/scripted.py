"""Random models that cost what real ones of their shape cost, and agree as often as we choose.

The script is in the weights, so it holds in every loop, compiled or not. The layers do all their arithmetic but add
little to the embedding, and the output layer maps each token's embedding to the token that is to follow. The target
counts upwards. So does the draft, except after a chosen share of the tokens.
"""

import copy
import math
from typing import Any

import torch
import transformers as tf
from torch import Tensor

from hf_specsample.drafters.heads.eagle3_network import Eagle3Head, Eagle3Settings

PERIOD = 100  # the draft's mistakes repeat, so short and long texts have the same share of them
_SHARPNESS = 4.0  # of a head's attention
_LOUDNESS = 100.0  # of its output, against the rest of the residual stream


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
    guessed, right = _guesses(vocab, agreement), _guesses(vocab, 1.0)
    return _model(target_shape, right, 1.0, device, dtype), _model(draft_shape, guessed, agreement, device, dtype)


@torch.no_grad()
def scripted_head(target: Any, agreement: float, vocab: int) -> Eagle3Head:
    """An EAGLE-3 head with one layer of the target's shape, which writes the first `vocab` tokens.

    Each token attends to itself alone, and so brings the start of its embedding into the residual stream.
    """
    config = copy.deepcopy(target.config)
    config.num_hidden_layers = 1
    hidden, layers = config.hidden_size, target.config.num_hidden_layers
    settings = Eagle3Settings(vocab, hidden, taps=(0, layers // 2, layers - 1), norm_before_residual=True)
    with torch.device(target.device):
        head = Eagle3Head(config, settings).to(target.device, target.dtype).eval()
    attention, group = head.layers[0].self_attn, config.num_attention_heads // config.num_key_value_heads
    copied = config.num_key_value_heads * config.head_dim
    start = torch.eye(copied, 2 * hidden, device=target.device)
    for_each_query = start.view(-1, config.head_dim, 2 * hidden).repeat_interleave(group, 0).flatten(0, 1)
    attention["k_proj"].weight.copy_(_SHARPNESS * start)
    attention["v_proj"].weight.copy_(start)
    attention["q_proj"].weight.copy_(for_each_query)
    attention["o_proj"].weight.copy_(_LOUDNESS * for_each_query[:, :hidden].T)
    embeddings = target.get_input_embeddings().weight[:vocab].clone()
    embeddings[:, copied:] = 0
    _point(head.lm_head, embeddings, _guesses(vocab, agreement), agreement)
    return head


def counting_prompts(batch_size: int, length: int, model: Any) -> dict[str, Tensor]:
    """No token occurs twice within a vocabulary's length, which leaves lookup nothing to copy."""
    ids = (torch.arange(length) + 37 * torch.arange(batch_size)[:, None]) % model.config.vocab_size
    return dict(input_ids=ids.to(model.device), attention_mask=torch.ones_like(ids, device=model.device))


def _guesses(vocab: int, agreement: float) -> Tensor:
    """The token that a model writes after each token."""
    right = (torch.arange(vocab) + 1) % vocab
    order = torch.randperm(PERIOD, generator=torch.Generator().manual_seed(0))
    mistaken = (order >= round(agreement * PERIOD))[torch.arange(vocab) % PERIOD]
    return right.masked_scatter(mistaken, right[mistaken].roll(1))


@torch.no_grad()
def _model(
    sizes: dict[str, int], following: Tensor, agreement: float, device: torch.device | str, dtype: torch.dtype
) -> Any:
    config = tf.LlamaConfig(**sizes, max_position_embeddings=2**17, eos_token_id=None, tie_word_embeddings=False)
    with torch.device(device):
        model = tf.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.mul_(0.001)
        layer.mlp.down_proj.weight.mul_(0.001)
    _point(model.get_output_embeddings(), model.get_input_embeddings().weight.normal_(), following, agreement)
    return model


def _point(output: Any, embeddings: Tensor, following: Tensor, agreement: float) -> None:
    """Make the `output` layer map each of `embeddings` to the token that is to follow it."""
    # A draft is as sure of its mistakes as of the rest, or a tuned length could tell them apart.
    confidence = min(max(agreement, 0.05), 0.99)
    vocab, hidden = embeddings.shape
    top_logit = math.log(vocab * confidence / (1 - confidence))
    rows = torch.nn.functional.normalize(embeddings, dim=1) * (top_logit / math.sqrt(hidden))
    output.weight[following.to(rows.device)] = rows
