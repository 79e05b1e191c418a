"""A new head: its sizes, and first weights that spare it most of what few prompts could not teach.

In EAGLE-3 the newest token reaches the residual stream only through attention, and copying from the prompt takes a
circuit that one layer is slow to find. So some attention heads start out wired for each.
"""

from collections.abc import Sequence
from typing import Any

import torch
import transformers as tf
from torch import Tensor, nn

from ...drafters.heads.eagle3_network import Eagle3Head, Eagle3Settings, default_taps
from ...runners import compat
from ..arguments import HeadTrainingArguments
from ..layers import merged_weight
from ..samples import Sample
from ..scoring import Scorer
from ..taps import states_of
from .vocabulary import likeliest_ids

_HEAD_SIZE = 128
_LEAST_HEADS = 6
_MLP_RATIO = 1.6
_SIZE_STEP = 32  # what the CPU kernels like
_ROPE_BASE = 1e6  # so high that half of a head's values hardly turn within a prompt, and can be matched anywhere
_EPSILON = 1e-6

_MEASURED_TOKENS = 5000  # for the statistics of the target's states
_TOKENS_PER_VALUE = 8  # for those of its embedding and output layer, against their width
_LOGIT_SPREAD = 1.5
_LEAST_VARIANCE = 0.01  # against the mean: whitening must not blow up directions that are hardly used
_RIDGE = 0.1
_COMMON_REMOVED = 0.9  # of the part that all states share; the rest serves as a bias
_COPYING_HEADS = 2
_COPY_SHARPNESS = 1.3
_UNWIRED = 0.2  # what is left of the random queries and keys in a copying head


def new_head(target: Scorer, args: HeadTrainingArguments) -> Eagle3Head:
    """It has its own copy of the target's embedding. Its other weights are for `set_first_weights`."""
    base = compat.base_model(target.model)
    text = base.config.get_text_config(decoder=True)
    embedding = merged_weight(base.get_input_embeddings()).to(base.dtype, copy=True)
    vocab_size, hidden = embedding.shape
    size = min(_HEAD_SIZE, max(hidden // _LEAST_HEADS // 4, 1) * 4)
    heads = max(count for count in range(1, hidden // size + 1) if not hidden % count)
    config = tf.LlamaConfig(
        vocab_size=vocab_size,
        hidden_size=hidden,
        intermediate_size=max(round(_MLP_RATIO * hidden / _SIZE_STEP), 1) * _SIZE_STEP,
        num_hidden_layers=1,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        head_dim=size,
        rms_norm_eps=_EPSILON,
        rope_parameters=dict(rope_type="default", rope_theta=_ROPE_BASE),
        max_position_embeddings=compat.context_size(base) or args.max_prompt_length + args.max_new_tokens,
        bos_token_id=None,
        eos_token_id=None,
    )
    settings = Eagle3Settings(
        draft_vocab_size=min(args.draft_vocab_size, vocab_size, target.vocab_size),
        target_hidden_size=text.hidden_size,
        taps=_taps(text.num_hidden_layers),
        norm_before_residual=True,
        fc_norm=True,
        norm_output=True,
        own_embedding=True,
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(args.seed)
        head = Eagle3Head(config, settings)
    head.embed_tokens = nn.Embedding.from_pretrained(embedding)
    head.get_submodule("lm_head").requires_grad_(False)  # so it can guess tokens that training never saw
    return head


@torch.no_grad()
def set_first_weights(head: Eagle3Head, target: Scorer, samples: Sequence[Sample], seed: int) -> None:
    """From the target's embedding and output layer, and from its answers and states on `samples`."""
    parts: Any = head
    generator = torch.Generator().manual_seed(seed)
    vocab_size, hidden = min(head.config.vocab_size, target.vocab_size), head.config.hidden_size
    ids = likeliest_ids(samples, vocab_size, head.settings.draft_vocab_size)
    head.set_target_ids(ids.to(head.device))
    common = likeliest_ids(samples, vocab_size, _TOKENS_PER_VALUE * hidden)

    # Whitened, the target's output layer can express the same distributions, and is far easier to learn through.
    outputs = merged_weight(compat.base_model(target.model).get_output_embeddings())
    centre = outputs[common].mean(0)
    whitening = _whitening(outputs[common] - centre)
    parts.lm_head.weight.copy_((outputs[ids] - centre) @ whitening.T * _LOGIT_SPREAD / hidden**0.5)

    def embed(tokens: Tensor) -> Tensor:
        return _normed(parts.embed_tokens.weight[tokens.to(head.device)].cpu())

    # Three matrices that read a token's embedding. They give it whitened, a short code for it, and a state that
    # predicts it.
    white = _whitening(embed(common))
    code = _orthogonal(head.config.head_dim // 2, hidden, generator) @ white
    echo = _regression(embed(common) @ white.T, (outputs[common] - centre) @ whitening.T) @ white

    states, tokens = _measure(samples, target, head.settings.taps or ())
    _wire_fusion(parts, states, embed(tokens) @ code.T, generator)
    _wire_attention(parts.layers[0], white, code, echo, generator)


def _taps(layers: int) -> tuple[int, ...]:
    """The usual three. In a shallow target those would repeat or cross, and engines refuse that."""
    low, middle, high = default_taps(layers)
    return (low, middle, high) if low < middle < high else tuple(sorted({0, middle, layers - 1}))


def _wire_fusion(head: Any, states: Tensor, codes: Tensor, generator: torch.Generator) -> None:
    """The fused state is a random mix of the taps. Its last values are the code of the token that was read."""
    states = _normed(states.unflatten(1, (len(head.fc_norm), -1)))
    scales = (states.square().mean(0) + _EPSILON).rsqrt()  # a few of a target's values dwarf all the others
    for norm, scale in zip(head.fc_norm, scales, strict=True):
        norm.weight.copy_(scale)
    states = states * scales
    joined = states.flatten(1)
    common = nn.functional.normalize(joined.mean(0), dim=0)
    weight = _orthogonal(head.fc.out_features, head.fc.in_features, generator)
    weight -= _COMMON_REMOVED * torch.outer(weight @ common, common)
    weight /= (joined @ weight.T).std()
    width = codes.shape[1]
    weight[-width:] = 0
    weight[-width:, : states.shape[2]] = _regression(states[:, 0], codes)
    head.fc.weight.copy_(weight)


def _wire_attention(layer: Any, white: Tensor, code: Tensor, echo: Tensor, generator: torch.Generator) -> None:
    projections = [layer.self_attn[f"{letter}_proj"].weight for letter in "qkvo"]
    hidden, size = len(white), layer.size
    queries, keys, values = (weight.cpu().clone().unflatten(0, (-1, size)) for weight in projections[:3])
    output = projections[3].cpu().clone().unflatten(1, (-1, size))
    reading = len(queries) // 2
    copying = min(_COPYING_HEADS, len(queries) - reading)

    def read_embedding(weight: Tensor) -> Tensor:
        return nn.functional.pad(weight, (0, hidden))  # the embedding comes first, then the fused state

    # Equal queries and keys: each pair attends to itself, and so brings its token into the residual stream.
    for index in range(reading):
        queries[index] = keys[index] = read_embedding(_orthogonal(size, hidden, generator) @ white)
        values[index] = read_embedding(white[index * size : (index + 1) * size])
    output[:, :reading] = _orthogonal(hidden, reading * size, generator).unflatten(1, (reading, size))

    # Each pair attends to where the target read its token before, and predicts the token that followed there.
    slow = torch.arange(size).view(2, 2, -1)[:, 1].flatten()  # of the rotary frequencies
    channels = _orthogonal(copying * size, hidden, generator).unflatten(0, (copying, size))
    for index, channel in enumerate(channels, reading):
        queries[index] *= _UNWIRED
        keys[index] *= _UNWIRED
        queries[index, slow] = _COPY_SHARPNESS * read_embedding(code)
        keys[index, slow] = _COPY_SHARPNESS * nn.functional.pad(torch.eye(len(code)), (2 * hidden - len(code), 0))
        values[index] = read_embedding(channel @ echo)
        output[:, index] = channel.T

    for weight, wired in zip(projections, (queries, keys, values, output), strict=True):
        weight.copy_(wired.reshape(weight.shape))


def _measure(samples: Sequence[Sample], target: Scorer, taps: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Some of the target's states, and the token that it read at each. A text's first state is unlike any other."""
    chosen = samples[:: max(sum(sample.length for sample in samples) // _MEASURED_TOKENS, 1)]
    states = [row[1:] for sample in chosen for row in states_of([sample], target, taps)]
    return torch.cat(states), torch.tensor([token for sample in chosen for token in sample.tokens[1:-1]])


def _normed(rows: Tensor) -> Tensor:
    return torch.rms_norm(rows.float(), rows.shape[-1:], None, _EPSILON)


def _whitening(rows: Tensor) -> Tensor:
    """The weight that gives `rows` a variance near 1 in every direction, their main directions first."""
    variances, directions = torch.linalg.eigh(rows.T @ rows / len(rows))
    return (directions * (variances + _LEAST_VARIANCE * variances.mean() + _EPSILON**2).rsqrt()).flip(1).T


def _regression(inputs: Tensor, wanted: Tensor) -> Tensor:
    """The weight of the linear layer that best gives `wanted` from `inputs`, whose values are of size 1."""
    products = inputs.T @ inputs / len(inputs) + _RIDGE * torch.eye(inputs.shape[1])
    return torch.linalg.solve(products, inputs.T @ wanted / len(inputs)).T


def _orthogonal(rows: int, columns: int, generator: torch.Generator) -> Tensor:
    return nn.init.orthogonal_(torch.empty(rows, columns), generator=generator)
