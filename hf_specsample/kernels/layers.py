"""A decoder layer as the kernels read it. A model family is a way to fill these fields."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from .linear import Matrix
from .workers import steps


class Given(NamedTuple):
    """Some columns of a tensor, [tokens, any], that each pass is given by name."""

    name: str
    size: int
    start: int = 0


class Norm(NamedTuple):
    weight: Tensor | None
    epsilon: float
    mode: int = steps.AFTER_ROUNDING


class Linear(NamedTuple):
    matrix: Matrix
    depth: int
    updates: Sequence[tuple[Tensor, Tensor, float]] = ()  # of a LoRA: up, down and scale, applied unmerged


class Rope(NamedTuple):
    cosines: Given  # their size is that of the first part of a head, which is turned
    sines: Given


class Attention(NamedTuple):
    # Side by side they give queries, keys and values. Without values, the keys serve as those too.
    # With queries alone, the layer reads the keys and values of an earlier one.
    inputs: Sequence[Linear]
    output: Linear
    cache: int  # the layer whose keys and values it reads
    kv_heads: int
    size: int  # of a head
    scale: float
    rope: Rope | None
    window: int = 0  # 0 for none
    query_norm: Norm | None = None  # over each head, or over all of them if its weight is as long
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    clip: float = 0  # of queries, keys and values, after their norms
    is_gated: bool = False  # each head's query is followed by a gate for its output
    is_eager: bool = False  # it rounds as transformers' eager attention does
    cap: float = 0  # a soft one, on the scores of eager attention


class DeltaNet(NamedTuple):
    inputs: Sequence[Linear]  # they give queries, keys, values and output gates; then betas and decays
    output: Linear
    cache: int
    key_heads: int
    key_size: int
    value_size: int
    taps: Tensor  # [channels, n], of the convolution
    rates: Tensor  # [heads]; a decay is exp(-rate * softplus(input + bias))
    biases: Tensor
    norm: Norm
    is_interleaved: bool = False  # there are two inputs, and each gives its parts key head by key head


class Mlp(NamedTuple):
    inputs: Sequence[Linear]  # side by side they give the gates and the values
    output: Linear
    activation: int
    values: Given | None = None  # in place of those
    gate: Linear | None = None  # one number, whose sigmoid multiplies the output


class Experts(NamedTuple):
    router: Linear
    inputs: Linear  # as an `Mlp`'s, with a stack of matrices
    output: Linear
    activation: int
    chosen: int  # for each token
    normalises: bool  # the shares of the chosen add up to 1
    # Gemma 4's router has a norm of its own, divides by the root of its depth, and scales each expert's share.
    router_norm: Norm | None = None
    scales: Tensor | None = None


class Branch(NamedTuple):
    body: Attention | DeltaNet | Mlp | Experts
    before: Norm | None = None
    after: Norm | None = None


class Block(NamedTuple):
    """state += scale * after(the sum of its branches)"""

    branches: Sequence[Branch]
    after: Norm | None = None
    scale: float = 1
    # EAGLE-3's branch reads a normed embedding, and then the normed state. That may also replace the state.
    embedding: tuple[Given, Norm] | None = None
    keeps_normed: bool = False


class Layer(NamedTuple):
    blocks: Sequence[Block]
    scale: float = 1  # of the state, at the end

    @property
    def mixer(self) -> Attention | DeltaNet:
        """The part that has a cache."""
        body = self.blocks[0].branches[0].body
        assert isinstance(body, Attention | DeltaNet)
        return body
