"""An EAGLE-3 head on the cpu runner."""

from typing import Any

from torch import Tensor

from ...kernels.stack import Layer, Stack
from ...runners.base import Runner
from ...runners.cpu.runner import CpuRunner, Fused, matrices_of, norm_of
from ...runners.store import KVStore
from .base import CARRIED
from .eagle3 import Eagle3Network


def fused_runner(network: Eagle3Network, store: KVStore) -> Runner:
    return CpuRunner(_FusedEagle3(network), store)


class _FusedEagle3(Fused):
    def __init__(self, network: Eagle3Network) -> None:
        self._network, self._head = network, network.head
        self.stack = Stack([self._described(layer) for layer in self._head.layers], self._head.dtype)

    def begin(self, ids: Tensor, states: Tensor | None, positions: Tensor) -> tuple[Tensor, ...]:
        assert states is not None
        cosines, sines = self._head.turns(positions[None])
        return states.contiguous(), cosines[0, 0], sines[0, 0], self._network.embeddings(ids)

    def finish(self, last: Tensor) -> tuple[Tensor, dict[int, Tensor]]:
        normed, carried = self._head.finish(last)
        return self._network.logits(normed), {CARRIED: carried}

    def _described(self, layer: Any) -> Layer:
        attention, dtype, is_first = layer.self_attn, self._head.dtype, layer.hidden_norm is not None
        return Layer(
            matrices_of(attention, layer.mlp, dtype),
            size=layer.size,
            scale=layer.size**-0.5,
            input_norm=norm_of(layer.hidden_norm if is_first else layer.input_layernorm, dtype),
            mlp_norm=norm_of(layer.post_attention_layernorm, dtype),
            query_norm=norm_of(getattr(attention, "q_norm", None), dtype),
            key_norm=norm_of(getattr(attention, "k_norm", None), dtype),
            embedding_norm=norm_of(layer.input_layernorm if is_first else None, dtype),
            keeps_normed=is_first and self._head.settings.norm_before_residual,
            window=layer.window or 0,
        )
