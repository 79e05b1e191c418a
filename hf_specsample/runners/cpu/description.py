"""From a known family's modules to the description that the kernels read. Whatever is not stock raises `Unfit`."""

from typing import Any

import transformers as tf
from torch import Tensor, nn

from ...kernels.layers import Attention, Block, Branch, DeltaNet, Experts, Given, Layer, Linear, Mlp, Norm, Rope
from ...kernels.linear import Matrix
from ...kernels.workers import steps
from ...notices import Unfit
from .. import compat
from ..projections import plain_layer
from .rounded import RoundedExperts, RoundedLayer

PER_LAYER = "inputs for each layer"  # Gemma 4's, among the tensors that a pass is given

_REPLACED = "a part of a layer has been replaced, adapted or quantised"
_ATTENTION_INPUTS = ("qkv_proj", "q_proj", "k_proj", "v_proj")
_DELTA_NET_INPUTS = ("in_proj_qkvz", "in_proj_ba", "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")
_MLP_INPUTS = ("gate_up_proj", "gate_proj", "up_proj")


def angles(kind: str | None) -> tuple[str, str]:
    """The names of the cosines and sines for a type of layer, or with None for all."""
    return f"cosines for {kind}", f"sines for {kind}"


def linear_of(module: Any) -> Linear:
    if (inner := plain_layer(module)) is None or type(inner) is not nn.Linear:
        raise Unfit(_REPLACED)
    rounded, weights = vars(inner).get("forward"), compat.weights_by_name(inner)
    matrix = rounded.matrix if isinstance(rounded, RoundedLayer) else Matrix(weights["weight"].data, weights["bias"])
    updates = [(up.data, down.data, scale) for up, down, scale in compat.lora_updates(module) or ()]
    return Linear(matrix, weights["weight"].shape[1], updates)


def norm_of(module: Any, mode: int = steps.AFTER_ROUNDING) -> Any:
    if module is None:
        return None
    weight = compat.weights_by_name(module).get("weight")
    return Norm(None if weight is None else weight.data, compat.norm_epsilon(module), mode)


class Describer:
    def __init__(self, model: tf.PreTrainedModel, given: dict[str, Tensor]) -> None:
        """`given` are like the tensors of a pass."""
        self._decoder, self._given = model.get_decoder(), given
        self._config, self._kinds = self._decoder.config, compat.attention_layers(model.config) or []
        self._family: Any = compat.family_of(self._decoder)
        self._writers: dict[str, int] = {}  # the latest layer of each type that has keys of its own

    def layers(self) -> list[Layer]:
        return [self._layer(layer, index) for index, layer in enumerate(self._decoder.layers[: len(self._kinds)])]

    def _layer(self, layer: Any, index: int) -> Layer:
        parts = self._parts(layer, "DecoderLayer", "TextDecoderLayer")
        before, after, before_mlp, after_mlp = (name and self.norm(parts[name]) for name in self._family.norms)
        is_attention = "self_attn" in parts
        mixer = self._attention(parts["self_attn"], index) if is_attention else self._delta(parts["linear_attn"], index)
        branches = [Branch(body, before_mlp) for body in self._feed_forward(parts["mlp"])]
        if "experts" in parts:  # Gemma 4's, beside its MLP
            norms = [self.norm(parts[name]) for name in ("pre_feedforward_layernorm_2", "post_feedforward_layernorm_2")]
            dense = branches[0]._replace(after=self.norm(parts["post_feedforward_layernorm_1"]))
            branches = [dense, Branch(self._gemma_experts(parts["experts"], parts["router"]), *norms)]
        scale = vars(layer).get("residual_multiplier", 1)
        blocks = [Block([Branch(mixer, before)], after, scale), Block(branches, after_mlp, scale)]
        if "per_layer_input_gate" in parts:
            gate, output = (linear_of(parts[name]) for name in ("per_layer_input_gate", "per_layer_projection"))
            values = Given(PER_LAYER, output.depth, index * output.depth)
            mlp = Mlp([gate], output, self._activation(parts), values)
            blocks.append(Block([Branch(mlp)], self.norm(parts["post_per_layer_input_norm"])))
        return Layer(blocks, float(getattr(layer, "layer_scalar", 1)))

    def _attention(self, module: Any, index: int) -> Attention:
        parts, (kind, window) = self._parts(module, "Attention", "TextAttention"), self._kinds[index]
        if not module.is_causal or kind == "chunked_attention":
            raise Unfit("the kernels know only causal attention, over all tokens or a sliding window")
        inputs, output = self._linears(parts, _ATTENTION_INPUTS), linear_of(parts["o_proj"])
        if not vars(module).get("is_kv_shared_layer"):
            self._writers[kind] = index
        names = angles(kind) if angles(kind)[0] in self._given else angles(None)
        is_eager = compat.attention_kind(self._config) == "eager"
        return Attention(
            inputs,
            output,
            cache=self._writers[kind],
            kv_heads=output.depth // module.head_dim // module.num_key_value_groups,
            size=module.head_dim,
            scale=module.scaling,
            rope=Rope(*(Given(name, self._given[name].shape[1]) for name in names))
            if vars(module).get("use_rope", True)
            else None,
            window=window,
            query_norm=self.norm(parts.get("q_norm")),
            key_norm=self.norm(parts.get("k_norm")),
            value_norm=self.norm(parts.get("v_norm")),
            clip=(self._family.clips and self._config.clip_qkv) or 0,
            is_gated=self._family.gates_attention,
            is_eager=is_eager,
            cap=(self._family.caps_scores and module.attn_logit_softcapping) or 0,
        )

    def _delta(self, module: Any, index: int) -> DeltaNet:
        parts = self._parts(module, "GatedDeltaNet")
        convolution, activations = parts["conv1d"], {module.activation, getattr(parts["norm"], "activation", "silu")}
        self._parts(parts["norm"], "RMSNormGated")
        if type(convolution) is not nn.Conv1d or convolution.bias is not None or activations != {"silu"}:
            raise Unfit(_REPLACED)
        return DeltaNet(
            self._linears(parts, _DELTA_NET_INPUTS),
            linear_of(parts["out_proj"]),
            cache=index,
            key_heads=module.num_k_heads,
            key_size=module.head_k_dim,
            value_size=module.head_v_dim,
            taps=convolution.weight.data[:, 0],
            rates=module.A_log.data.float().exp(),
            biases=module.dt_bias.data,
            norm=norm_of(parts["norm"]),
            is_interleaved="in_proj_ba" in parts,
        )

    def _feed_forward(self, module: Any) -> list[Mlp | Experts]:
        parts = self._parts(module, "MLP", "TextMLP", "SparseMoeBlock")
        if "experts" not in parts:
            return [Mlp(self._linears(parts, _MLP_INPUTS), linear_of(parts["down_proj"]), self._activation(parts))]
        router = parts["gate"]
        self._parts(router, "TopKRouter")
        matrix, normalises = Matrix(router.weight.data), getattr(router, "norm_topk_prob", True)
        experts = self._experts(parts["experts"], Linear(matrix, matrix.weight.shape[1]), router.top_k, normalises)
        if "shared_expert" not in parts:
            return [experts]
        shared: Any = self._feed_forward(parts["shared_expert"])[0]
        return [experts, shared._replace(gate=linear_of(parts["shared_expert_gate"]))]

    def _gemma_experts(self, module: Any, router: Any) -> Experts:
        parts = self._parts(router, "TextRouter")
        norm = self.norm(parts["norm"])._replace(weight=router.scale.data, mode=steps.AFTER_ROUNDING)
        experts = self._experts(module, linear_of(parts["proj"]), self._config.top_k_experts, True)
        return experts._replace(router_norm=norm, scales=router.per_expert_scale.data)

    def _experts(self, module: Any, router: Linear, chosen: int, normalises: bool) -> Experts:
        parts, rounded = self._parts(module, "Experts", "TextExperts"), vars(module).get("forward")
        if not compat.is_plain_experts(module):
            raise Unfit(_REPLACED)
        weights = module.gate_up_proj.data, module.down_proj.data
        inputs, output = rounded.matrices if isinstance(rounded, RoundedExperts) else map(Matrix, weights)
        linears = Linear(inputs, weights[0].shape[2]), Linear(output, weights[1].shape[2])
        return Experts(router, *linears, self._activation(parts), chosen, normalises)

    def _parts(self, module: Any, *kinds: str) -> dict[str, Any]:
        """The children of a module that is of one of those stock classes."""
        if not compat.is_stock(module, self._decoder, *kinds):
            raise Unfit(_REPLACED)
        return compat.children(module)

    def norm(self, module: Any) -> Any:
        if module is not None:
            self._parts(module, "RMSNorm", "LayerNorm")
        return norm_of(module, getattr(steps, self._family.norm))

    def _linears(self, parts: dict[str, Any], names: tuple[str, ...]) -> list[Linear]:
        return [linear_of(parts[name]) for name in names if parts.get(name) is not None]

    def _activation(self, parts: dict[str, Any]) -> int:
        if (name := compat.ACTIVATIONS.get(type(parts.get("act_fn", parts.get("activation_fn"))))) is None:
            raise Unfit("the kernels know only SiLU and GELU by tanh")
        return getattr(steps, name)
