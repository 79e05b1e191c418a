"""An EAGLE-3 head on the cpu runner."""

from typing import Any

import torch
from torch import Tensor

from ...kernels.layers import Attention, Block, Branch, Given, Layer, Mlp, Rope
from ...kernels.stack import STATES, Stack
from ...kernels.workers.steps import SILU
from ...runners.base import Runner
from ...runners.cpu.description import angles, linear_of, norm_of
from ...runners.cpu.runner import CpuRunner, Fused
from ...runners.store import KVStore
from .base import CARRIED
from .eagle3 import Eagle3Network

_EMBEDDINGS = "embeddings"


def fused_runner(network: Eagle3Network, store: KVStore) -> Runner:
    return CpuRunner(_FusedEagle3(network), store)


class _FusedEagle3(Fused):
    def __init__(self, network: Eagle3Network) -> None:
        self._network = network
        self._head = head = network.head
        states = torch.empty((0, head.config.hidden_size), dtype=head.dtype, device="cpu")
        like = {STATES: states, _EMBEDDINGS: states} | _angles(head, torch.zeros(1, device="cpu"))
        rope = Rope(*(Given(name, like[name].shape[1]) for name in angles(None)))
        self.stack = Stack([_described(head, index, rope) for index in range(len(head.layers))], like)

    def begin(self, ids: Tensor, states: Tensor | None, positions: Tensor) -> dict[str, Tensor]:
        assert states is not None
        given = {STATES: states.contiguous(), _EMBEDDINGS: self._network.embeddings(ids)}
        return given | _angles(self._head, positions)

    def finish(self, last: Tensor) -> tuple[Tensor, dict[int, Tensor]]:
        normed, carried = self._head.finish(last)
        return self._network.logits(normed), {CARRIED: carried}


def _angles(head: Any, positions: Tensor) -> dict[str, Tensor]:
    return {name: turn[0, 0] for name, turn in zip(angles(None), head.turns(positions[None]), strict=True)}


def _described(head: Any, index: int, rope: Rope) -> Layer:
    layer = head.layers[index]
    own, mlp, size = layer.self_attn, layer.mlp, layer.size
    inputs = [linear_of(projection) for projection in (own.q_proj, own.k_proj, own.v_proj)]
    norms = [norm_of(getattr(own, name, None)) for name in ("q_norm", "k_norm")]
    kv_heads = inputs[1].matrix.width // size
    attention = Attention(
        inputs, linear_of(own.o_proj), index, kv_heads, size, size**-0.5, rope, layer.window or 0, *norms
    )
    if layer.hidden_norm is None:
        first = Block([Branch(attention, norm_of(layer.input_layernorm))])
    else:
        embedding = Given(_EMBEDDINGS, head.config.hidden_size), norm_of(layer.input_layernorm)
        branch = Branch(attention, norm_of(layer.hidden_norm))
        first = Block([branch], embedding=embedding, keeps_normed=head.settings.norm_before_residual)
    feed_forward = Mlp([linear_of(mlp.gate_proj), linear_of(mlp.up_proj)], linear_of(mlp.down_proj), SILU)
    return Layer([first, Block([Branch(feed_forward, norm_of(layer.post_attention_layernorm))])])
